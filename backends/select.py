"""Choosing a backend by name or by the environment."""

import importlib
import inspect
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from backends import local
from backends.settings import read_settings, setting
from world import Invalid, World
from world.limits import check_namespace

ENTRY_POINTS = "durable_world.backends"
TARGET = "WORKFLOW_TARGET_WORLD"
NAMESPACE = "WORKFLOW_NAMESPACE"

_URL_VARIABLE = re.compile(r"WORKFLOW_(?P<word>[A-Z0-9]+)_(\w+_)?UR[LI]")


_BUILTIN_ALIASES = {
    "local": ("@workflow/world-local",),
    "postgres": ("postgresql", "@workflow/world-postgres"),
    "mongodb": ("mongo", "@workflow-worlds/mongodb"),
    "redis": ("valkey", "@workflow-worlds/redis"),
    "turso": ("libsql", "sqlite", "@workflow-worlds/turso"),
    "memory": (),
}


def open_world(
    target: str | None = None, /, *, namespace: str | None = None, **settings: Any
) -> World:
    """Return the World that the arguments or the settings name. Open it with `async with`.

    The backend is `target`, or else WORKFLOW_TARGET_WORLD, or else the one whose URL is set, or
    else local files. Variables come from the environment, and then from `.env` in the current
    folder. `settings` go to the backend, and override its variables.

    Raises `Invalid` for a wrong name, a missing URL or driver, the URLs of several backends, and a
    choice that would hide existing local runs. Nothing falls back to local files.
    """
    arguments = {TARGET: target, NAMESPACE: namespace}
    arguments[local.DATA_DIR_VARIABLE] = settings.get("data_dir")
    if target is None:
        target = setting(TARGET) or _target_from_urls()
    if namespace is None:
        namespace = setting(NAMESPACE) or "default"
    check_namespace(namespace)
    target = target.strip()
    given = {name: str(value) for name, value in arguments.items() if value}
    _refuse_to_hide_runs(target, given)
    factory = _factory(target)
    try:
        inspect.signature(factory).bind(namespace=namespace, **settings)
    except ValueError:
        pass  # The factory has no signature to check against.
    except TypeError as error:
        raise Invalid(f"The backend {target!r} does not take these settings: {error}.") from None
    world = factory(namespace=namespace, **settings)
    if not isinstance(world, World):
        raise Invalid(
            f"The backend {target!r} must return a World, and returned a {type(world).__name__}."
        )
    return world


def _target_from_urls() -> str:
    """Return the one backend whose URL is set, or else local files."""
    variables: dict[str, str] = {}
    for variable, url in sorted(read_settings().items()):
        backend = _backend_of(variable, url.strip())
        if backend is not None:
            variables.setdefault(backend, variable)
    if len(variables) > 1:
        raise Invalid(
            f"The URLs of several backends are set: {', '.join(variables.values())}. "
            f"Set {TARGET} to one of {', '.join(variables)}."
        )
    return next(iter(variables), "local")


def _backend_of(variable: str, url: str) -> str | None:
    """Return the database backend that a URL's variable is named for, or else that its scheme is.

    A near miss such as WORKFLOW_MONGO_URL counts, so that the backend asks for the right name
    instead of the runs going to local files.
    """
    match = _URL_VARIABLE.fullmatch(variable)
    if match is None or not url:
        return None
    word = match["word"].lower()
    backend = _builtin_name(word)
    if backend in ("local", "memory"):
        return None
    if backend is None and word in _installed():
        return word
    scheme = re.split("[:+]", url)[0]
    return backend or _builtin_name(scheme)


def _refuse_to_hide_runs(target: str, arguments: Mapping[str, str]) -> None:
    """Raise `Invalid` if a URL alone, or `.env`, leads away from local files that hold runs.

    A choice made by an argument or by a variable of the environment is deliberate, and stands.
    """
    if os.name != "posix":
        return  # The local backend does not run here.
    with_env_file = {**read_settings(), **arguments}
    without_env_file = {**os.environ, **arguments}
    chosen = _local_folder({**with_env_file, TARGET: target})
    for variables in (with_env_file, without_env_file):
        hidden = _local_folder(variables)
        if hidden is None or not local.holds_runs(hidden):
            continue
        if chosen is None or chosen.resolve() != hidden.resolve():
            raise _hiding_error(hidden, chosen, target)


def _local_folder(variables: Mapping[str, str]) -> Path | None:
    """Return the folder of the namespace that these variables name, unless their target differs."""
    target = variables.get(TARGET, "").strip() or "local"
    if _builtin_name(target) != "local":
        return None
    data_dir = local.data_directory(variables.get(local.DATA_DIR_VARIABLE, "").strip())
    return data_dir / (variables.get(NAMESPACE, "").strip() or "default")


def _hiding_error(hidden: Path, chosen: Path | None, target: str) -> Invalid:
    stay = f"{TARGET}=local"
    leave = "the values of .env"
    if chosen is not None:
        cause = f".env selects {chosen}"
        stay = f"{local.DATA_DIR_VARIABLE}={hidden.parent} and {NAMESPACE}={hidden.name}"
    elif setting(TARGET) is not None:
        cause = f"{TARGET} in .env selects another backend"
    else:
        cause = f"A URL with no {TARGET} selects {target}"
        leave = f"{TARGET}={target}"
    return Invalid(
        f"{cause}, which would hide the runs in {hidden}. In the environment, set {stay} to go on "
        f"with them, or {leave} to leave them. If you no longer need them, remove that folder."
    )


def _factory(target: str) -> Callable[..., object]:
    name = target.lower()
    builtin_name = _builtin_name(name)
    if builtin_name is not None:
        return _builtin_factory(builtin_name)
    if name in ("vercel", "@workflow/world-vercel"):
        raise Invalid(
            "The Vercel World is a hosted service that durable-world cannot use. "
            "On a serverless host, set WORKFLOW_TARGET_WORLD to postgres, mongodb, redis or turso."
        )
    installed = _installed()
    if name in installed:
        return _import_factory(installed[name])
    problem = f"Unknown backend {target!r}"
    if ":" in target:
        if all(part.isidentifier() for part in target.replace(":", ".", 1).split(".")):
            return _import_factory(target)
        # A URL in the wrong variable may hold a password, so the error does not quote it.
        problem = "The backend's name is a URL"
    known = ", ".join([*_BUILTIN_ALIASES, *sorted(installed)])
    raise Invalid(f"{problem}. Set WORKFLOW_TARGET_WORLD to one of {known}, or to module:factory.")


def _builtin_name(name: str) -> str | None:
    """Return the built-in backend that has this name or alias."""
    for builtin, aliases in _BUILTIN_ALIASES.items():
        if name.lower() in (builtin, *aliases):
            return builtin
    return None


def _installed() -> dict[str, str]:
    """Return the `module:factory` of each backend that an installed package registers."""
    # This module is slow to import, and a built-in backend does not need it.
    from importlib.metadata import entry_points

    return {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINTS)}


def _builtin_factory(name: str) -> Callable[..., object]:
    try:
        factory: Callable[..., object] = importlib.import_module(f"backends.{name}").create_world
    except ModuleNotFoundError as error:
        raise Invalid(
            f"The {name} backend needs the package {error.name}. Install it: pip install "
            f"'durable-world[{name}]'"
        ) from None
    return factory


def _import_factory(path: str) -> Callable[..., object]:
    module, _, attributes = path.partition(":")
    try:
        found: Any = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except Exception as error:
        raise Invalid(
            f"Cannot load the backend {path!r}: {type(error).__name__}: {error}"
        ) from error
    if not callable(found):
        raise Invalid(f"The backend {path!r} must be a function that returns a World.")
    factory: Callable[..., object] = found
    return factory
