"""Turning a workflow's stored inputs into values once, so that every replay sees the same.

A validator may read the clock, and a field's factory may draw a random value. So what they give
is recorded, and a replay reads that record and runs neither.
"""

from collections.abc import Callable
from typing import Any

from harness.errors import Diverged, Unencodable, summarise
from harness.log.classes import Classes
from harness.log.codec import Packed, pack, unpack, unpack_with
from harness.log.events import Checked, Record
from harness.log.unpacking import Unpacker
from harness.log.validation import validate, validate_again


class Misfit(Exception):
    """An input is not of the type that the code waits for."""


class Inputs:
    """Rebuilds the arguments, signals and results that one workflow's code is handed.

    `record` writes what a validation gave. `is_past` returns whether an earlier execution has
    already acted on the value that the code is being handed now.
    """

    def __init__(self, record: Callable[[Record], None], is_past: Callable[[], bool]) -> None:
        self._record = record
        self._is_past = is_past
        self._checked: dict[str, Checked] = {}

    def remember(self, checked: Checked) -> None:
        self._checked[checked.input] = checked

    def decode(self, key: str, tree: Packed, classes: Classes) -> Any:
        """Rebuild a value that needs no validation, such as a step's result."""
        if type(tree) is not list and type(tree) is not dict:
            return tree
        if key in self._checked:
            return self._recorded(self._checked[key], tree, classes)
        unpacker = Unpacker(classes, repeats_guesses=True)
        value = unpack_with(unpacker, tree, classes)
        if not unpacker.has_drawn:
            return value
        return self._keep(key, value, tree, classes)

    def argument(self, key: str, tree: Packed, classes: Classes) -> Any:
        """Validate a workflow's argument. What does not fit raises pydantic's error."""
        if key in self._checked or self._is_past():
            return self._as_before(key, tree, classes)
        return self._keep(key, validate(unpack(tree, classes), classes), tree, classes)

    def signal(self, key: str, tree: Packed, classes: Classes) -> Any:
        """Validate a signal's value. Raises `Misfit`, on every replay too."""
        if key in self._checked:
            return self._as_before(key, tree, classes)
        if classes.annotation is Any and _is_plain(tree):
            return unpack(tree)
        if self._is_past():
            return self._as_before(key, tree, classes)
        try:
            value = validate(_unpack_signal(tree, classes), classes)
        except Exception as error:
            self._write(Checked(key, error=summarise(error)))
            raise Misfit(summarise(error)) from None
        return self._keep(key, value, tree, classes)

    def _as_before(self, key: str, tree: Packed, classes: Classes) -> Any:
        if key in self._checked:
            return self._recorded(self._checked[key], tree, classes)
        # There is no record of it: 0.1.0 wrote the log, or the annotation is new.
        unpacker = Unpacker(classes, repeats_guesses=True)
        value = unpack_with(unpacker, tree, classes)
        if unpacker.has_exact:
            return validate(value, classes)
        return validate_again(value, classes)

    def _recorded(self, checked: Checked, tree: Packed, classes: Classes) -> Any:
        if checked.error:
            raise Misfit(checked.error)
        if checked.is_changed:
            tree = checked.value
        unpacker = Unpacker(classes)
        value = unpack_with(unpacker, tree, classes)
        if not unpacker.has_drawn:
            return value
        return self._keep(checked.input, value, None, classes)

    def _keep(self, key: str, value: Any, tree: Packed, classes: Classes) -> Any:
        """Record the value, and return the copy that a replay will get."""
        try:
            exact = pack(value, classes)
        except Unencodable as error:
            return self._unless_it_varies(value, tree, classes, error)
        if repr(exact) == repr(tree):
            self._write(Checked(key))
        else:
            self._write(Checked(key, is_changed=True, value=exact))
        return unpack(exact, classes)

    def _unless_it_varies(
        self, value: Any, tree: Packed, classes: Classes, error: Unencodable
    ) -> Any:
        """Accept a value that cannot be stored, such as a secret, if each replay makes the same."""
        if tree is not None and validate(unpack(tree, classes), classes) == value:
            return value
        raise Diverged(f"An input differs each time it is validated, and cannot be stored. {error}")

    def _write(self, checked: Checked) -> None:
        self.remember(checked)
        self._record(checked)


def _unpack_signal(tree: Packed, classes: Classes) -> Any:
    """Unpack a signal. If the worker lacks its class, a wait that names none gets plain data."""
    try:
        return unpack(tree, classes)
    except Diverged:
        if classes.reachable:
            raise
        return unpack(tree)


def _is_plain(tree: Packed) -> bool:
    """Return whether the tree names no class by reference, so that any worker reads it alike."""
    if type(tree) is dict:
        return all(map(_is_plain, tree.values()))
    if type(tree) is list:
        return tree[:1] not in _EXACT_HEADS and all(map(_is_plain, tree))
    return True


_EXACT_HEADS = (["$instance"], ["$member"], ["$record"], ["$subclass"], ["$defaultdict"])
