"""Turns values into JSON trees.

What JSON holds exactly stays as it is. All else becomes a list that starts with a tag, such as
`["$tuple", 1, 2]`. A real list that starts with a `$` string gets the tag `$list`.

A value has two forms. The *plain* form keeps its data, and names each class without saying where
it is. It identifies calls and messages, so it never changes between releases. The *exact* form
has a reference to each class, and is what gets rebuilt.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any, TypeAlias

import orjson

from harness.errors import Unencodable
from harness.log import objects, scalars
from harness.log.annotations import BASES, is_model, kind_of
from harness.log.classes import (
    ANYWHERE,
    NO_CLASSES,
    UNCHECKED,
    Classes,
    Place,
    Reference,
    UnknownClass,
    stored_type,
)

Packed: TypeAlias = Any
"""A JSON tree that `pack` made."""

MAX_DEPTH = 200

UNSET = "$unset"
"""This key lists the fields of a pydantic model that were not given."""
ATTRIBUTES = "$attributes"
"""This key holds the attributes that an object has beside its fields."""
AT_DEFAULT = "$default"
"""This key lists the fields of a call's argument that have their default."""
RESERVED = (UNSET, ATTRIBUTES, AT_DEFAULT)


class Packer:
    """Packs one value: in plain form if `classes` is `NO_CLASSES`, and otherwise in exact form."""

    __slots__ = ("_classes", "_has_newer_type", "_is_exact", "_notes_defaults", "_references")

    def __init__(self, classes: Classes, notes_defaults: bool = False) -> None:
        self._classes = classes
        self._is_exact = classes is not NO_CLASSES
        self._notes_defaults = notes_defaults
        self._has_newer_type = False
        self._references: dict[tuple[type, Place], Reference] = {}

    def pack(self, value: Any, place: Place, depth: int) -> Packed:
        """Return the tree for a value that is at `place`, inside `depth` containers."""
        cls = type(value)
        if cls is str:
            if value.isascii() or _is_unicode(value):
                return value
            return ["$str", scalars.to_base64(value.encode(errors="surrogatepass"))]
        if value is None or cls is bool:
            return value
        if cls is int:
            if -(2**63) <= value < 2**63:
                return value
            return ["$int", hex(value)]
        if cls is float:
            if math.isfinite(value):
                return value
            return ["$float", repr(value)]
        if cls is dict:
            return self._mapping(value, place, _deeper(depth))
        if cls is list:
            return self._list(value, place, _deeper(depth))
        return self._other(value, place, depth)

    def _other(self, value: Any, place: Place, depth: int) -> Packed:
        """Pack a value whose class is not one of JSON's own."""
        cls = type(value)
        kind = kind_of(cls)
        if kind == "object":
            return self._object(value, place, _deeper(depth))
        if kind == "enum":
            head = self._head("$enum", "$member", cls, place)
            return [*head, self.pack(value.value, ANYWHERE, depth + 1)]
        if kind == "namedtuple":
            return self._named_tuple(value, place, _deeper(depth))
        if not self._is_exact:
            return self._as_base_type(value, place, depth)
        parts = scalars.newer_parts_of(value)
        if parts is not None:
            return self._parts(parts, depth)
        if kind == "subclass":
            return self._subclass(value, place, _deeper(depth))
        if cls in (Counter, OrderedDict, defaultdict, MappingProxyType):
            return self._standard_mapping(value, place, _deeper(depth))
        if isinstance(value, Mapping):
            raise Unencodable(f"A {cls.__name__} cannot be rebuilt. Convert it with dict().")
        return self._as_base_type(value, place, depth)

    def _as_base_type(self, value: Any, place: Place, depth: int) -> Packed:
        """Pack a value as the standard type that it is an instance of."""
        if isinstance(value, str):
            return self.pack(str.__str__(value), place, depth)
        if isinstance(value, int):
            return self.pack(int(value), place, depth)
        if isinstance(value, float):
            return self.pack(float(value), place, depth)
        parts = scalars.parts_of(value)
        if parts is not None:
            self._check_base_is_equal(value, parts)
            return self._parts(parts, depth)
        if isinstance(value, list):
            return self._list(value, place, _deeper(depth))
        if isinstance(value, Mapping):
            return self._mapping(value, place, _deeper(depth))
        if isinstance(value, tuple):
            return ["$tuple", *self._items(value, place, _deeper(depth))]
        if isinstance(value, set | frozenset):
            members = sorted(self._items(value, place, _deeper(depth)), key=sorted_json)
            if isinstance(value, set):
                return ["$set", *members]
            return ["$frozenset", *members]
        return self._newer_type(value, place, depth)

    def _newer_type(self, value: Any, place: Place, depth: int) -> Packed:
        """Pack a type that 0.1.0 could not store."""
        self._has_newer_type = True
        if type(value) is deque:
            return ["$deque", value.maxlen, *self._items(value, place, _deeper(depth))]
        if type(value) is SimpleNamespace:
            return ["$namespace", *self._pairs(vars(value).items(), place, _deeper(depth))]
        parts = scalars.newer_parts_of(value)
        if parts is not None:
            return self._parts(parts, depth)
        raise Unencodable(
            f"A {type(value).__name__} cannot be stored. Use plain data, a dataclass, an enum or "
            "a pydantic model, and reach clients and pools through deps=."
        )

    def _check_base_is_equal(self, value: Any, parts: list[Any]) -> None:
        """Refuse a subclass of UUID, date or the like, unless the standard type can stand in.

        It can for a library's own subclass, such as a database driver returns, if nothing is lost.
        """
        if not self._is_exact:
            return
        plain = scalars.BUILDERS[parts[0]](*parts[1:])
        cls, base = type(value), type(plain)
        if cls is base:
            return
        if self._classes.is_meant(cls) or plain != value:
            raise Unencodable(
                f"A {cls.__name__} would come back as a {base.__name__}. Convert it to one, or "
                "put its data in a dataclass."
            )

    def _parts(self, parts: list[Any], depth: int) -> Packed:
        tag, *items = parts
        if tag in ("$bytes", "$bytearray"):
            return parts
        return [tag, *self._items(items, ANYWHERE, depth)]

    def _items(self, items: Iterable[Any], place: Place, depth: int) -> list[Packed]:
        packed = []
        for item in items:
            packed.append(self.pack(item, place, depth))
        return packed

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], place: Place, depth: int) -> list[Packed]:
        flat: list[Packed] = []
        for key, item in pairs:
            flat += self.pack(key, place, depth), self.pack(item, place, depth)
        return flat

    def _list(self, value: list[Any], place: Place, depth: int) -> Packed:
        items = self._items(value, place, depth)
        if starts_with_tag(items):
            return ["$list", *items]
        return items

    def _mapping(self, value: Mapping[Any, Any], place: Place, depth: int) -> Packed:
        for key in value:
            if type(key) is not str or not (key.isascii() or _is_unicode(key)):
                return ["$dict", *self._pairs(value.items(), place, depth)]
        tree = {}
        for key, item in value.items():
            tree[key] = self.pack(item, place, depth)
        return tree

    def _standard_mapping(self, value: Any, place: Place, depth: int) -> Packed:
        pairs = self._pairs(value.items(), place, depth)
        if isinstance(value, defaultdict):
            return ["$defaultdict", self._factory(value.default_factory, place), *pairs]
        if isinstance(value, Counter):
            return ["$counter", *pairs]
        if isinstance(value, OrderedDict):
            return ["$ordereddict", *pairs]
        return ["$mappingproxy", *pairs]

    def _factory(self, factory: Any, place: Place) -> Packed:
        if factory is None:
            return None
        stored = stored_type(factory)
        try:
            if self._classes.find_type(stored, place) == factory:
                return stored
        except LookupError:
            if self._classes is UNCHECKED and isinstance(factory, type):
                return stored
        raise Unencodable(
            f"The factory of a defaultdict, {factory!r}, cannot be stored. Use a class such as "
            "list or int, or convert it with dict()."
        )

    def _head(self, plain_tag: str, exact_tag: str, cls: type, place: Place) -> list[Packed]:
        """Return the start of an instance's tree: a tag and the identity of its class."""
        if not self._is_exact:
            return [plain_tag, cls.__name__]
        if (cls, place) not in self._references:
            self._references[cls, place] = self._classes.reference_to(cls, place)
        return [exact_tag, cls.__name__, self._references[cls, place]]

    def _place_of(self, cls: type, field: str, parent: Place) -> Place:
        if not self._is_exact or self._classes is UNCHECKED:
            return ANYWHERE
        return self._classes.field(cls, field, parent)

    def _named_tuple(self, value: Any, place: Place, depth: int) -> Packed:
        cls = type(value)
        tree = self._head("$namedtuple", "$record", cls, place)
        for name, item in zip(cls._fields, value, strict=False):
            tree.append(self.pack(item, self._place_of(cls, name, place), depth))
        if self._notes_defaults:
            count = objects.trailing_defaults(value)
            if count:
                tree.append([AT_DEFAULT, count])
        return tree

    def _subclass(self, value: Any, place: Place, depth: int) -> Packed:
        head = self._head("", "$subclass", type(value), place)
        base = next(each for each in BASES if isinstance(value, each))
        if base in (Counter, OrderedDict, defaultdict):
            plain = self._standard_mapping(value, place, depth)
        else:
            plain = self._as_base_type(value, place, depth)
        return [*head, plain, self._attributes(value, objects.attributes_of(value), place, depth)]

    def _object(self, value: Any, place: Place, depth: int) -> Packed:
        cls = type(value)
        tree = self._head("$object", "$instance", cls, place)
        fields = objects.fields_of(value, fill=not self._is_exact)
        if is_model(cls):
            for name in fields:
                tree += name, self._model_field(value, name, place, depth)
            tree += self._model_extras(value, depth)
        else:
            for name, item in fields.items():
                tree += name, self.pack(item, self._place_of(cls, name, place), depth)
        if self._is_exact:
            attributes = objects.attributes_of(value, fields)
            if attributes or objects.has_init_hook(cls):
                tree += ATTRIBUTES, self._attributes(value, attributes, place, _deeper(depth))
        elif self._notes_defaults:
            at_default = objects.fields_at_default(value, fields)
            if at_default:
                tree += AT_DEFAULT, at_default
        return tree

    def _model_field(self, model: Any, name: str, parent: Place, depth: int) -> Packed:
        """Pack a model's field, in pydantic's JSON form if its type has no form of its own."""
        place = self._place_of(type(model), name, parent)
        self._has_newer_type = False
        try:
            tree = self.pack(getattr(model, name), place, depth)
        except UnknownClass:
            raise
        except Unencodable:
            foreign = objects.dump_foreign(model, name)
            if foreign is None:
                raise
            return ["$foreign", self.pack(foreign.data, ANYWHERE, depth)]
        if self._has_newer_type and not self._is_exact:
            # The plain form must stay what 0.1.0 made of it.
            self._has_newer_type = False
            foreign = objects.dump_foreign(model, name)
            if foreign is not None:
                return ["$foreign", self.pack(foreign.data, ANYWHERE, depth)]
        return tree

    def _model_extras(self, model: Any, depth: int) -> list[Packed]:
        extras = model.model_extra or {}
        for name in RESERVED:
            if name in extras:
                raise Unencodable(f"A model cannot be stored with an extra field named {name}.")
        flat = self._pairs(extras.items(), ANYWHERE, depth)
        unset = sorted(type(model).model_fields.keys() - model.model_fields_set)
        if unset:
            flat += UNSET, unset
        return flat

    def _attributes(self, value: Any, found: dict[str, Any], place: Place, depth: int) -> Packed:
        tree = {}
        for name, item in found.items():
            try:
                tree[name] = self.pack(item, ANYWHERE, depth)
            except Unencodable as error:
                where = f"{type(value).__name__}.{name}"
                raise type(error)(
                    f"{error} It is in {where}, which a functools.cached_property would leave out."
                ) from None
        return tree


def sorted_json(tree: Packed) -> bytes:
    return orjson.dumps(tree, option=orjson.OPT_SORT_KEYS)


def starts_with_tag(items: list[Packed]) -> bool:
    return bool(items) and type(items[0]) is str and items[0].startswith("$")


def _deeper(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise Unencodable(f"It is nested over the limit of {MAX_DEPTH} deep, or contains itself.")
    return depth + 1


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
