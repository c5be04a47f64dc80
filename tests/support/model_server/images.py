"""Images: small real files, and the checks that the APIs make of one."""

import base64
import re
import struct
import zlib

from tests.support.model_server.rules import require

_STARTS = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
}


def png(width=1):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, 1, 8, 0, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + chunk(b"IDAT", zlib.compress(bytes(width + 1)))
        + chunk(b"IEND", b"")
    )


def check_image(media_type, encoded, where):
    """Returns its longer side, which is known for a PNG only."""
    start = _STARTS.get(media_type.removeprefix("image/"))
    require(start, f"{where}: The image's media type should be one of {list(_STARTS)}", param=where)
    try:
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        data = b""
    require(
        re.match(start, data, re.S),
        f"{where}: Image does not match the media type {media_type}",
        param=where,
    )
    return max(struct.unpack(">II", data[16:24])) if media_type == "image/png" else 0


def check_image_url(url, where):
    match = re.fullmatch("data:([^;]+);base64,(.*)", url)
    require(
        match,
        f"Invalid '{where}': expected a base64-encoded data URL with an image MIME type.",
        param=where,
    )
    check_image(*match.groups(), where)
