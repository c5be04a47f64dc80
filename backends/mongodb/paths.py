"""The `_id`s of a run's pieces.

What is freed together shares a prefix, and so is one range of the index.
"""


def log(key: str) -> str:
    return f"{key}/log"


def stream(key: str, stream_key: str) -> str:
    return f"{key}/stream/{stream_key}"


def shelved(key: str, stream_key: str) -> str:
    """Outside the stream's prefix, as it outlives a drop."""
    return f"{key}/shelf/{stream_key}"


def inbox(key: str) -> str:
    return f"{key}/inbox"


def messages(key: str) -> str:
    return f"{key}/inbox/message"


def receipt(key: str, message_key: str) -> str:
    return f"{key}/inbox/key/{message_key}"


def pages(prefix: str) -> str:
    """Of a log or a stream. Each is numbered by the position before its first."""
    return f"{prefix}/page"


def blob(prefix: str, mark: str) -> str:
    """Of a log, a stream or an inbox."""
    return f"{prefix}/blob/{mark}"
