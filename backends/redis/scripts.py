"""The scripts: each is lua/common.lua, one more file of lua/, and a call of one of that file's
functions.
"""

import functools
import hashlib
from importlib.resources import files

FORMAT = 1

# The server checks a script's flags before it starts, so a full server refuses it whole or lets it
# finish.
_WRITES = "#!lua"
_READS = "#!lua flags=no-writes"
_EVEN_IF_FULL = "#!lua flags=allow-oom"


@functools.cache
def _read(name: str) -> str:
    return files("backends.redis").joinpath("lua", f"{name}.lua").read_text("utf-8")


class Script:
    def __init__(self, file: str, function: str, shebang: str) -> None:
        lines = (
            shebang,
            f"local FORMAT = {FORMAT}",
            _read("common"),
            _read(file),
            f"return main({function})",
        )
        self.source = "\n".join(lines).encode()
        self.digest = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()


# On a full server, an operator can still open the World and make room, and workers keep or give up
# their runs.
OPEN = Script("namespace", "open", _EVEN_IF_FULL)
CONDEMN = Script("namespace", "condemn", _EVEN_IF_FULL)
SWEEP = Script("namespace", "sweep", _EVEN_IF_FULL)
DELETE = Script("deletion", "delete", _EVEN_IF_FULL)
DROP_STREAM = Script("streams", "drop_stream", _EVEN_IF_FULL)
RENEW = Script("queue", "renew", _EVEN_IF_FULL)
RELEASE = Script("queue", "release", _EVEN_IF_FULL)

CREATE = Script("runs", "create", _WRITES)
APPEND = Script("events", "append", _WRITES)
WRITE = Script("streams", "write", _WRITES)
CLOSE_STREAM = Script("streams", "close_stream", _WRITES)
SEND = Script("inbox", "send", _WRITES)
CLAIM = Script("queue", "claim", _WRITES)
CLAIM_RUN = Script("queue", "claim_run", _WRITES)

GET = Script("runs", "get", _READS)
LIST = Script("listing", "list", _READS)
READ_EVENTS = Script("events", "read_events", _READS)
READ_STREAM = Script("streams", "read_stream", _READS)
READ_INBOX = Script("inbox", "read_inbox", _READS)
