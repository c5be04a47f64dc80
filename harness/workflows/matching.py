"""Telling whether two calls have the same arguments, though their classes have changed.

A call's identity depends on its arguments' data. A class may be renamed, and may gain or lose a
field that has its default, and the call is still the one that the log holds. So it is if the log
holds plain data where the code now has an object, as after an annotation was added.
"""

from collections.abc import Sequence

from harness.log.codec import Packed
from harness.log.packing import AT_DEFAULT, UNSET


def is_same_data(old: Packed, new: Packed) -> bool:
    """Compare two trees that `pack_call` made."""
    if _tag_of(new) in ("$object", "$enum", "$namedtuple") and _tag_of(old) != new[0]:
        return is_same_data(old, _as_plain_data(new))
    if type(old) is not type(new):
        return False
    if type(old) is dict:
        return old.keys() == new.keys() and all(is_same_data(old[key], new[key]) for key in old)
    if type(old) is not list:
        return bool(old == new)
    tag = old[:1]
    if tag != new[:1] or not tag or not isinstance(tag[0], str):
        return _in_order(old, new)
    if tag == ["$object"]:
        return _same_fields(old[2:], new[2:])
    if tag == ["$enum"]:
        return _in_order(old[2:], new[2:])
    if tag == ["$namedtuple"]:
        return _same_items(old[2:], new[2:])
    if tag in (["$set"], ["$frozenset"]):
        return _in_any_order(old[1:], new[1:])
    if tag == ["$dict"]:
        return _in_any_order(_pairs(old[1:]), _pairs(new[1:]))
    return _in_order(old, new)


def _tag_of(tree: Packed) -> object:
    if type(tree) is list and tree:
        return tree[0]
    return None


def _as_plain_data(tree: list[Packed]) -> Packed:
    """Return an object as a dict, an enum's member as its value, and a named tuple as a tuple."""
    if tree[0] == "$object":
        return _fields(tree[2:])[0]
    if tree[0] == "$enum":
        return tree[2]
    return ["$tuple", *_items(tree[2:])[0]]


def _in_order(old: Sequence[Packed], new: Sequence[Packed]) -> bool:
    return len(old) == len(new) and all(map(is_same_data, old, new))


def _in_any_order(old: Sequence[Packed], new: Sequence[Packed]) -> bool:
    unmatched = list(new)
    for item in old:
        for index, other in enumerate(unmatched):
            if is_same_data(item, other):
                del unmatched[index]
                break
        else:
            return False
    return not unmatched


def _pairs(flat: Sequence[Packed]) -> list[Packed]:
    return [{"key": key, "value": value} for key, value in zip(flat[::2], flat[1::2], strict=False)]


def _same_fields(old_flat: Sequence[Packed], new_flat: Sequence[Packed]) -> bool:
    old, old_optional = _fields(old_flat)
    new, new_optional = _fields(new_flat)
    if not (old.keys() - new.keys() <= old_optional and new.keys() - old.keys() <= new_optional):
        return False
    return all(is_same_data(old[name], new[name]) for name in old.keys() & new.keys())


def _fields(flat: Sequence[Packed]) -> tuple[dict[str, Packed], set[str]]:
    """Return an object's fields, and the names of those that have their defaults."""
    fields = dict(zip(map(str, flat[::2]), flat[1::2], strict=False))
    optional = {*fields.pop(UNSET, ()), *fields.pop(AT_DEFAULT, ())}
    return fields, optional


def _same_items(old_flat: Sequence[Packed], new_flat: Sequence[Packed]) -> bool:
    old, old_required = _items(old_flat)
    new, new_required = _items(new_flat)
    shared = min(len(old), len(new))
    return max(old_required, new_required) <= shared and _in_order(old[:shared], new[:shared])


def _items(flat: Sequence[Packed]) -> tuple[Sequence[Packed], int]:
    """Return a named tuple's items, and how many come before those that have their defaults."""
    if flat and type(flat[-1]) is list and flat[-1][:1] == [AT_DEFAULT]:
        return flat[:-1], len(flat) - 1 - flat[-1][1]
    return flat, len(flat)
