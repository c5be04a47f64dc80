"""Searching a store's files for text that should, or should not, be there."""

from backends.local import disk, frames, packing


def bytes_under(folder):
    """Return the bytes of every file, and of the local backend's commits once decompressed."""
    parts = []
    for path in folder.rglob("*"):
        if path.is_file():
            parts.append(path.read_bytes())
            if path.name == "log":
                parts += _commits(path)
    return b"".join(parts)


def _commits(log):
    with disk.opened(log) as fd:
        reader = frames.Reader(fd, log.stat().st_size)
        for frame in reader.frames(reader.read(0, frames.MARKER_SIZE), 0, 1):
            yield repr(packing.commit_of(frame)).encode() + packing.payloads_of(frame)
