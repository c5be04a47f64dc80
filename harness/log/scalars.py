"""The stored form of the standard library's single values, and of numpy's scalars and arrays."""

import base64
import io
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from harness.errors import Unencodable


def to_base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def parts_of(value: object) -> list[Any] | None:
    """Return a tag and the arguments from which `BUILDERS` rebuilds the value, if it can."""
    match value:
        case bytes():
            return ["$bytes", to_base64(value)]
        case bytearray():
            return ["$bytearray", to_base64(value)]
        case Decimal():
            return ["$decimal", Decimal.__str__(value)]
        case UUID():
            return ["$uuid", str(value)]
        case PurePath():
            return ["$path", str(value)]
        case datetime():
            return ["$datetime", *_clock_parts(value)]
        case time():
            return ["$time", *_clock_parts(value)]
        case date():
            return ["$date", value.isoformat()]
        case timedelta():
            return ["$timedelta", value.days, value.seconds, value.microseconds]
        case ZoneInfo(key=str(key)):
            return ["$zone", key]
        case timezone():
            return _offset_parts(value)
    return None


def newer_parts_of(value: object) -> list[Any] | None:
    """Return the same as `parts_of`, for the types that 0.1.0 could not store.

    They are kept apart because the plain form of a value must stay what 0.1.0 made of it.
    """
    if type(value) is complex:
        return ["$complex", value.real, value.imag]
    if type(value) is Fraction:
        return ["$fraction", value.numerator, value.denominator]
    if type(value) is range:
        return ["$range", value.start, value.stop, value.step]
    if type(value) is PurePosixPath:
        return ["$posixpath", str(value)]
    if type(value) is PureWindowsPath:
        return ["$windowspath", str(value)]
    return _numpy_parts(value)


def _clock_parts(value: datetime | time) -> list[Any]:
    return [value.replace(tzinfo=None).isoformat(), value.fold, _zone_of(value)]


def _zone_of(value: datetime | time) -> tzinfo | None:
    zone = value.tzinfo
    if isinstance(zone, timezone) or (isinstance(zone, ZoneInfo) and zone.key):
        return zone
    # Another library's zone cannot be rebuilt, but its offset keeps the instant.
    offset = value.utcoffset()
    if offset is None:
        return None
    return timezone(offset)


def _offset_parts(zone: timezone) -> list[Any]:
    offset = zone.utcoffset(None)
    name = zone.tzname(None)
    if name == timezone(offset).tzname(None):
        return ["$offset", offset]
    return ["$offset", offset, name]


def _numpy_parts(value: Any) -> list[Any] | None:
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return None
    is_scalar = isinstance(value, numpy.generic)
    if not is_scalar and type(value) is not numpy.ndarray:
        return None
    if value.dtype.hasobject:
        raise Unencodable("A numpy array of objects cannot be stored. Convert it with tolist().")
    if is_scalar and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
        return ["$numpy", value.dtype.name, value.item()]
    file = io.BytesIO()
    numpy.lib.format.write_array(file, numpy.asarray(value), allow_pickle=False)
    return ["$npy", to_base64(file.getvalue()), is_scalar]


def _numpy_number(dtype: str, number: object) -> Any:
    import numpy

    return numpy.dtype(dtype).type(number)


def _numpy_array(text: str, is_scalar: bool) -> Any:
    import numpy

    array = numpy.lib.format.read_array(io.BytesIO(from_base64(text)), allow_pickle=False)
    if is_scalar:
        return array[()]
    return array


def _datetime(text: str, fold: int, zone: tzinfo | None) -> datetime:
    return datetime.fromisoformat(text).replace(fold=fold, tzinfo=zone)


def _time(text: str, fold: int, zone: tzinfo | None) -> time:
    return time.fromisoformat(text).replace(fold=fold, tzinfo=zone)


BUILDERS: dict[str, Callable[..., object]] = {
    "$str": lambda text: from_base64(text).decode(errors="surrogatepass"),
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$bytes": from_base64,
    "$bytearray": lambda text: bytearray(from_base64(text)),
    "$decimal": Decimal,
    "$uuid": UUID,
    "$path": Path,
    "$posixpath": PurePosixPath,
    "$windowspath": PureWindowsPath,
    "$date": date.fromisoformat,
    "$datetime": _datetime,
    "$time": _time,
    "$timedelta": timedelta,
    "$zone": ZoneInfo,
    "$offset": timezone,
    "$complex": complex,
    "$fraction": Fraction,
    "$range": range,
    "$numpy": _numpy_number,
    "$npy": _numpy_array,
}
"""For each tag, the function that rebuilds a value from the items after the tag."""
