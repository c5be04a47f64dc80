"""The entry points for storing values.

`pack` turns a value into a JSON tree, `unpack` rebuilds the value, and `digest` identifies a tree.
`packing` describes the trees, and `classes` explains how a stored object finds its class again.
"""

import hashlib
import re
from typing import Any

import orjson

from harness.errors import Unencodable, summarise
from harness.log.classes import NO_CLASSES, Classes
from harness.log.packing import AT_DEFAULT, Packed, Packer, sorted_json
from harness.log.unpacking import Unpacker
from world import Corrupt

__all__ = ["MAX_VALUE", "Packed", "digest", "pack", "pack_call", "unpack", "unpack_with"]

MAX_VALUE = 64 * 2**20
_SURELY_FITS = MAX_VALUE // 7
"""A string with fewer characters is within the limit, as JSON takes at most six bytes for one."""

_has_pairs_or_notes = re.compile(rb'"\$(?:dict|default)"').search
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError, EOFError)


def pack(value: object, classes: Classes = NO_CLASSES) -> Packed:
    """Return the tree from which `unpack`, with the same `classes`, rebuilds the value.

    Raises `Unencodable` for an unsupported type, for a class that `classes` could not find again,
    and past a limit.
    """
    if value is None or (type(value) is str and len(value) < _SURELY_FITS and value.isascii()):
        return value
    return _checked(Packer(classes), value, classes)


def pack_call(arguments: object) -> Packed:
    """Return a call's arguments in plain form, noting which fields have their defaults.

    The notes let a replay match the call after a class has gained or lost such a field.
    """
    return _checked(Packer(NO_CLASSES, notes_defaults=True), arguments, NO_CLASSES)


def _checked(packer: Packer, value: object, classes: Classes) -> Packed:
    try:
        tree = packer.pack(value, classes.top, 0)
        size = len(orjson.dumps(tree))
    except (RecursionError, orjson.JSONEncodeError):
        raise Unencodable("It is nested too deep, or contains itself.") from None
    if size > MAX_VALUE:
        raise Unencodable(f"It takes {size} bytes, over the limit of 64 MiB for a value.")
    return tree


def unpack(tree: Packed, classes: Classes = NO_CLASSES) -> Any:
    """Return a fresh copy of the value that was packed.

    Raises `Diverged` if its classes no longer fit it, and `Corrupt` if the tree is damaged.
    """
    if type(tree) is not dict and type(tree) is not list:
        return tree
    return unpack_with(Unpacker(classes), tree, classes)


def unpack_with(unpacker: Unpacker, tree: Packed, classes: Classes) -> Any:
    """Do the same as `unpack`, with an unpacker whose flags the caller can read afterwards."""
    try:
        return unpacker.unpack(tree, classes.top)
    except (*_DAMAGE, ImportError, RecursionError) as error:
        raise Corrupt(
            f"A stored value is damaged, or cannot be rebuilt here. {summarise(error)}"
        ) from None


def digest(tree: Packed) -> str:
    """Return a hash that equal values share in any process, in any order of dicts and sets."""
    data = sorted_json(tree)
    if _has_pairs_or_notes(data):
        data = sorted_json(_normalised(tree))
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _normalised(tree: Packed) -> Packed:
    """Return the tree with its pairs in order, and without the notes that `pack_call` added."""
    if type(tree) is dict:
        return {key: _normalised(item) for key, item in tree.items()}
    if type(tree) is not list or not tree:
        return tree
    items = [_normalised(item) for item in tree]
    tag = items[0]
    if tag == "$object" and len(items) > 3 and items[-2] == AT_DEFAULT:
        return items[:-2]
    if tag == "$namedtuple" and type(items[-1]) is list and items[-1][:1] == [AT_DEFAULT]:
        return items[:-1]
    if tag in ("$set", "$frozenset") and any(type(item) is list for item in items):
        return [tag, *sorted(items[1:], key=sorted_json)]
    if tag == "$dict" and len(items) % 2:
        pairs = list(zip(items[1::2], items[2::2], strict=True))
        pairs.sort(key=lambda pair: sorted_json(pair[0]))
        return [tag, *(item for pair in pairs for item in pair)]
    return items
