"""Turns JSON trees back into values. `packing` describes the trees."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import MappingProxyType, SimpleNamespace
from typing import Any

from harness.errors import Diverged
from harness.log import objects, scalars
from harness.log.annotations import Kind, field_names, kind_of, reachable
from harness.log.classes import ANYWHERE, NO_CLASSES, Classes, Place, by_bare_name
from harness.log.packing import AT_DEFAULT, ATTRIBUTES, RESERVED, UNSET, Packed, starts_with_tag
from world import Corrupt

_EXACT_TAGS: dict[str, Kind] = {
    "$instance": "object",
    "$member": "enum",
    "$record": "namedtuple",
    "$subclass": "subclass",
}
_PLAIN_TAGS: dict[str, Kind] = {"$object": "object", "$enum": "enum", "$namedtuple": "namedtuple"}


class Unpacker:
    """Unpacks one value. With `NO_CLASSES`, objects come back as plain data.

    0.1.0 stored every value in plain form, and guessed its classes from their names and shapes.
    Code that was handed such a guess must get it again, which is what `repeats_guesses` asks for.
    """

    __slots__ = ("_classes", "_found", "_guessable", "_repeats_guesses", "has_drawn", "has_exact")

    def __init__(self, classes: Classes, repeats_guesses: bool = False) -> None:
        self._classes = classes
        self._repeats_guesses = repeats_guesses
        self._found: dict[tuple[str, object, Place], type] = {}
        self._guessable: list[type] | None = None
        self.has_drawn = False
        """Whether a new field's default factory was called, which may give another value later."""
        self.has_exact = False
        """Whether the value holds an object in exact form."""

    def unpack(self, tree: Packed, place: Place) -> Any:
        if type(tree) is dict:
            return {key: self.unpack(item, place) for key, item in tree.items()}
        if type(tree) is not list:
            return tree
        if not starts_with_tag(tree):
            return [self.unpack(item, place) for item in tree]
        tag = tree[0]
        if tag in _BUILDERS:
            return _BUILDERS[tag](*[self.unpack(item, place) for item in tree[1:]])
        if tag in _EXACT_TAGS:
            kind = _EXACT_TAGS[tag]
            cls = self._exact_class(kind, tree[1], tree[2], place)
            return self._build(kind, cls, tree[3:], place)
        if tag in _PLAIN_TAGS:
            kind = _PLAIN_TAGS[tag]
            return self._build(kind, self._named_class(kind, tree, place), tree[2:], place)
        if tag == "$defaultdict":
            return self._default_dict(tree[1], tree[2:], place)
        raise Corrupt(f"A stored value has the unknown tag {tag!r}. Upgrade durable-world.")

    def _build(self, kind: Kind, cls: Any, rest: list[Packed], place: Place) -> Any:
        if kind == "object":
            return self._object(cls, rest, place)
        if kind == "namedtuple":
            return self._named_tuple(cls, rest, place)
        if kind == "enum":
            [tree] = rest
            value = self.unpack(tree, ANYWHERE)
            if cls is None:
                return value
            return objects.build_member(cls, value)
        plain_tree, attributes = rest
        plain = self.unpack(plain_tree, place)
        if cls is None:
            return plain
        return objects.build_subclass(cls, plain, dict(self.unpack(attributes, ANYWHERE)))

    def _object(self, cls: Any, flat: list[Packed], place: Place) -> Any:
        stored = dict(zip(map(self._key, flat[::2]), flat[1::2], strict=True))
        unset = stored.pop(UNSET, ())
        attributes = stored.pop(ATTRIBUTES, None)
        stored.pop(AT_DEFAULT, None)
        if cls is None:
            return {name: self._plain_field(tree, place) for name, tree in stored.items()}
        keeps_extras = getattr(cls, "model_config", {}).get("extra") == "allow"
        known = field_names(cls)
        fields = {}
        for name, tree in stored.items():
            if name in known or keeps_extras:
                fields[name] = self.unpack(tree, self._classes.field(cls, name, place))
        if attributes is not None:
            attributes = dict(self.unpack(attributes, ANYWHERE))
        built, used_factory = objects.build_object(cls, fields, unset, attributes)
        self.has_drawn |= used_factory
        return built

    def _key(self, tree: Packed) -> Any:
        return self.unpack(tree, ANYWHERE)

    def _plain_field(self, tree: Packed, place: Place) -> Any:
        value = self.unpack(tree, place)
        if isinstance(value, objects.Foreign):
            return value.data
        return value

    def _named_tuple(self, cls: Any, trees: list[Packed], place: Place) -> Any:
        if trees and type(trees[-1]) is list and trees[-1][:1] == [AT_DEFAULT]:
            trees = trees[:-1]
        if cls is None:
            return tuple(self.unpack(tree, place) for tree in trees)
        places = [self._classes.field(cls, name, place) for name in cls._fields]
        places += [ANYWHERE] * len(trees)
        return objects.build_named_tuple(cls, list(map(self.unpack, trees, places)))

    def _default_dict(self, factory: Packed, flat: list[Packed], place: Place) -> Any:
        items = _dict(*[self.unpack(item, place) for item in flat])
        if factory is None:
            return defaultdict(None, items)
        try:
            return defaultdict(self._classes.find_type(factory, place), items)
        except LookupError:
            if self._classes is NO_CLASSES:
                return items
            raise Diverged(f"The factory of a stored defaultdict is gone: {factory}.") from None

    def _exact_class(self, kind: Kind, name: str, reference: Any, place: Place) -> type | None:
        """Find the class of an object in exact form. Raises `Diverged` if the code lacks it."""
        if self._classes is NO_CLASSES:
            return None
        self.has_exact = True
        key = name, str(reference), place
        if key in self._found:
            return self._found[key]
        cls = self._classes.find(name, reference, place)
        if isinstance(reference, int) and (cls is None or kind_of(cls) != kind):
            cls = self._classes.renamed(reference, kind, place)
        if cls is None or kind_of(cls) != kind:
            raise Diverged(
                f"The value holds a {name}, which this code does not know. Name the class in the "
                f"annotation. If it was renamed, keep its old name too: `{name} = NewName`."
            )
        self._found[key] = cls
        return cls

    def _named_class(self, kind: Kind, tree: list[Packed], place: Place) -> type | None:
        """Find the class of an object in plain form. With none, it comes back as plain data."""
        if self._classes is NO_CLASSES:
            return None
        name = tree[1]
        if not self._repeats_guesses and len(place.named(name, kind)) == 1:
            return place.named(name, kind)[0]
        if self._guessable is None:
            self._guessable = list(self._classes.reachable)
        candidates = [cls for cls in self._guessable if kind_of(cls) == kind]

        def fits(cls: Any) -> bool:
            if kind == "object":
                return field_names(cls) == set(tree[2::2]).difference(RESERVED)
            if kind == "namedtuple":
                return len(cls._fields) == len(tree) - 2
            return any(member.value == self.unpack(tree[2], ANYWHERE) for member in cls)

        found = by_bare_name(name, candidates, fits)
        if found is not None:
            if found not in self._guessable:
                self._guessable += reachable(found)
            return found
        aliased = self._classes.known_as(name, place)
        if aliased in candidates:
            return aliased
        if not self._repeats_guesses:
            # Only the one class that the annotation allows here can be this one, renamed.
            candidates = [cls for cls in place.classes if kind_of(cls) == kind]
            if place.takes_any:
                return None
        alike = [cls for cls in candidates if fits(cls)]
        if len(alike) == 1 and (self._repeats_guesses or len(candidates) == 1):
            return alike[0]
        return None


class _Fields(dict[Any, Any]):
    """A hashable dict, for an object that is read as plain data but is a key or in a set.

    If such a value is stored again, the log holds the name of this class and of its module.
    """

    def __hash__(self) -> int:  # type: ignore[override]
        simple = [pair for pair in self.items() if isinstance(pair[1], str | int | float)]
        return hash(frozenset(simple))


def _hashable(value: Any) -> Any:
    if type(value) is dict:
        return _Fields(value)
    if type(value) is tuple:
        return tuple(map(_hashable, value))
    return value


def _dict(*flat: Any) -> dict[Any, Any]:
    return dict(zip(map(_hashable, flat[::2]), flat[1::2], strict=True))


_BUILDERS: dict[str, Callable[..., object]] = {
    **scalars.BUILDERS,
    "$list": lambda *items: list(items),
    "$tuple": lambda *items: items,
    "$set": lambda *items: set(map(_hashable, items)),
    "$frozenset": lambda *items: frozenset(map(_hashable, items)),
    "$dict": _dict,
    "$counter": lambda *flat: Counter(_dict(*flat)),
    "$ordereddict": lambda *flat: OrderedDict(_dict(*flat)),
    "$mappingproxy": lambda *flat: MappingProxyType(_dict(*flat)),
    "$namespace": lambda *flat: SimpleNamespace(**_dict(*flat)),
    "$deque": lambda limit, *items: deque(items, limit),
    "$foreign": objects.Foreign,
}
