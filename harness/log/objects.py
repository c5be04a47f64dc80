"""Takes instances of users' classes apart, and rebuilds them without running their validators."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from harness.errors import Diverged
from harness.log.annotations import field_names, is_model

_IS_HEAP_TYPE = 1 << 9
"""The flag that sets a class written in Python apart from a built-in one."""


@dataclasses.dataclass(frozen=True, slots=True)
class Foreign:
    """A field of a type that only pydantic can store, such as a URL, in pydantic's JSON form."""

    data: Any


def fields_of(value: Any, *, fill: bool) -> dict[str, Any]:
    """Return the fields of a dataclass or a pydantic model. With `fill`, an unset one is None."""
    cls = type(value)
    if is_model(cls):
        return {name: item for name, item in vars(value).items() if name in cls.model_fields}
    names = [field.name for field in dataclasses.fields(cls)]
    return {name: getattr(value, name, None) for name in names if fill or hasattr(value, name)}


def attributes_of(value: Any, fields: Iterable[str] = ()) -> dict[str, Any]:
    """Return what an instance holds beside its fields, such as what `__post_init__` worked out."""
    cls = type(value)
    if is_model(cls):
        return dict(value.__pydantic_private__ or {})
    found = dict(getattr(value, "__dict__", {}))
    for base in cls.__mro__:
        slots = vars(base).get("__slots__", ())
        if isinstance(slots, str):
            slots = [slots]
        for name in slots:
            if hasattr(value, name):
                found[name] = getattr(value, name)
    for name in fields:
        found.pop(name, None)
    return {
        name: item
        for name, item in found.items()
        if not name.startswith("__")
        and not isinstance(getattr(cls, name, None), functools.cached_property)
    }


def has_init_hook(cls: Any) -> bool:
    """Return whether making an instance runs the class's own code, which may set attributes."""
    if is_model(cls):
        return cls.__pydantic_post_init__ is not None
    code = getattr(cls.__init__, "__code__", None)
    is_generated = code is None or code.co_filename == "<string>"
    return hasattr(cls, "__post_init__") or not is_generated


def fields_at_default(value: Any, fields: dict[str, Any]) -> list[str]:
    """Return the fields that would have these values if the class had only just gained them."""
    cls: Any = type(value)
    names = []
    for name, default, factory in _defaults(cls):
        if name not in fields:
            continue
        item = fields[name]
        if factory is not None and not _is_container(factory):
            # There is no telling what a factory such as `uuid4` gave.
            names.append(name)
            continue
        if factory is not None:
            default = factory()
        if _is_same(item, default):
            names.append(name)
    return names


def trailing_defaults(value: Any) -> int:
    """Return how many of a named tuple's last items have their defaults."""
    defaults = value._field_defaults
    count = 0
    for name in reversed(value._fields):
        if name not in defaults or not _is_same(getattr(value, name), defaults[name]):
            break
        count += 1
    return count


def _is_same(item: object, default: object) -> bool:
    try:
        return item is default or (type(item) is type(default) and bool(item == default))
    except ValueError:
        # An array has no single truth value.
        return False


def build_object(
    cls: Any, fields: dict[str, Any], unset: Iterable[str], attributes: dict[str, Any] | None
) -> tuple[Any, bool]:
    """Rebuild a dataclass or a pydantic model, and say whether a new field's factory was called.

    `attributes` is None if none were stored. The class's own code then has to make them.
    """
    optional = {name: factory for name, _, factory in _defaults(cls)}
    lacking = [name for name in _init_fields(cls) if name not in fields and name not in optional]
    if lacking:
        names = ", ".join(lacking)
        raise Diverged(
            f"The log holds a {cls.__name__} without {names}. Give new fields a default."
        )
    used_factory = any(
        name not in fields and factory is not None and not _is_container(factory)
        for name, factory in optional.items()
    )
    if is_model(cls):
        return _build_model(cls, fields, set(unset), attributes), used_factory
    return _build_dataclass(cls, fields, attributes), used_factory


def build_named_tuple(cls: Any, items: list[Any]) -> Any:
    added = cls._fields[len(items) :]
    if len(items) > len(cls._fields) or not set(added) <= cls._field_defaults.keys():
        raise Diverged(
            f"The log holds a {cls.__name__} of {len(items)} items that no longer fits its class. "
            "Add new fields at the end, with a default."
        )
    return tuple.__new__(cls, [*items, *(cls._field_defaults[name] for name in added)])


def build_member(cls: Any, value: Any) -> Any:
    try:
        return cls(value)
    except ValueError:
        raise Diverged(
            f"The log holds the value {value!r}, which the enum {cls.__name__} no longer has."
        ) from None


def build_subclass(cls: Any, plain: Any, attributes: dict[str, Any]) -> Any:
    """Rebuild an instance of a subclass of a built-in type from that type's equal value."""
    base: Any = type(plain)
    if not issubclass(cls, base):
        raise Diverged(
            f"The log holds a {cls.__name__} that was a {base.__name__}, and is none now."
        )
    if isinstance(plain, dict):
        built = base.__new__(cls)
        for key, item in plain.items():
            base.__setitem__(built, key, item)
        if isinstance(plain, defaultdict):
            built.default_factory = plain.default_factory
    elif isinstance(plain, list | set):
        built = base.__new__(cls)
        base.__init__(built, plain)
    else:
        built = base.__new__(cls, plain)
    for name, item in attributes.items():
        object.__setattr__(built, name, item)
    return built


def dump_foreign(model: Any, name: str) -> Foreign | None:
    """Return the field in pydantic's JSON form, or None if that loses data, as for a secret."""
    value = getattr(model, name)
    try:
        adapter = _field_adapter(type(model), name)
        data = adapter.dump_python(value, mode="json", warnings="error")
        if adapter.validate_python(data) == value:
            return Foreign(data)
    except Exception:
        return None
    return None


def _field_adapter(cls: Any, name: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(cls.model_fields[name].rebuild_annotation())


def _build_model(
    cls: Any, stored: dict[str, Any], unset: set[str], attributes: dict[str, Any] | None
) -> Any:
    values: dict[str, Any] = {}
    for name, field in cls.model_fields.items():
        if name not in stored:
            values[name] = field.get_default(call_default_factory=True, validated_data=values)
        elif isinstance(stored[name], Foreign):
            values[name] = _field_adapter(cls, name).validate_python(stored[name].data)
        else:
            values[name] = stored[name]
    extra = None
    given = stored.keys() & values.keys()
    if cls.model_config.get("extra") == "allow":
        extra = {name: item for name, item in stored.items() if name not in values}
        given |= extra.keys()
    private = None
    if attributes is not None and cls.__private_attributes__:
        private = _with_private_defaults(cls, attributes)
    model = cls.__new__(cls)
    model.__setstate__(
        {
            "__dict__": values,
            "__pydantic_fields_set__": given - unset,
            "__pydantic_extra__": extra,
            "__pydantic_private__": private,
        }
    )
    if attributes is None and has_init_hook(cls):
        kept = dict(values)
        model.model_post_init(None)
        vars(model).update(kept)
    return model


def _with_private_defaults(cls: Any, stored: dict[str, Any]) -> dict[str, Any]:
    from pydantic_core import PydanticUndefined

    private = dict(stored)
    for name, attribute in cls.__private_attributes__.items():
        if name in private:
            continue
        if attribute.default_factory is not None:
            private[name] = attribute.default_factory()
        elif attribute.default is not PydanticUndefined:
            private[name] = attribute.get_default()
    return private


def _build_dataclass(cls: Any, stored: dict[str, Any], attributes: dict[str, Any] | None) -> Any:
    names = field_names(cls)
    fields = {name: item for name, item in stored.items() if name in names}
    built = None
    if attributes is None and has_init_hook(cls):
        built = _constructed(cls, fields)
    if built is None:
        built = _blank(cls)
        for name, default, factory in _defaults(cls):
            if name in fields:
                continue
            fields[name] = default
            if factory is not None:
                fields[name] = factory()
    for name, item in {**(attributes or {}), **fields}.items():
        if name in names or hasattr(built, "__dict__") or hasattr(cls, name):
            object.__setattr__(built, name, item)
    return built


def _blank(cls: Any) -> Any:
    """Return an empty instance, without running any of the class's own code."""
    native = next(base for base in cls.__mro__ if not base.__flags__ & _IS_HEAP_TYPE)
    return native.__new__(cls)


def _constructed(cls: Any, fields: dict[str, Any]) -> Any:
    """Call the constructor. Return None if it needs more than the fields, or refuses them."""
    try:
        return cls(**{name: fields[name] for name in _init_fields(cls) if name in fields})
    except Exception:
        return None


def _init_fields(cls: Any) -> list[str]:
    if is_model(cls):
        return list(cls.model_fields)
    return [field.name for field in dataclasses.fields(cls) if field.init]


@functools.lru_cache(maxsize=1024)
def _defaults(cls: Any) -> list[tuple[str, Any, Callable[..., Any] | None]]:
    """Return each optional field's name, with its default or else its factory."""
    if hasattr(cls, "__pydantic_fields__"):
        return [
            (name, field.default, field.default_factory)
            for name, field in cls.__pydantic_fields__.items()
            if not field.is_required()
        ]
    found: list[tuple[str, Any, Callable[..., Any] | None]] = []
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            found.append((field.name, None, field.default_factory))
        elif field.default is not dataclasses.MISSING:
            found.append((field.name, field.default, None))
    return found


def _is_container(factory: object) -> bool:
    return factory in (list, dict, set, tuple, frozenset, str)
