"""Loading what a command is pointed at: variables from a file, a backend, and the user's APP."""

import functools
import importlib
import importlib.util
import io
import os
import sys
import traceback
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from dotenv import dotenv_values

from backends import open_world, read_settings
from harness import Agent, Entity, Projection, Runtime, Schedule, Workflow
from world import Invalid, World

_OUR_PACKAGES = ("world", "backends", "harness")
"""The packages that the command has imported before any code of the user's."""


def load_env_file(path: Path) -> None:
    """Add a file's variables to the environment, for APP and its SDKs. Those set already win."""
    os.environ.update(read_settings(path))
    for name, value in _other_variables(path).items():
        os.environ.setdefault(name, value)


def other_world(target: str | None, env_file: Path | None, namespace: str | None) -> World:
    """Return the second World that `copy` needs.

    A file's variables replace all the WORKFLOW_ ones, so that none leaks over from the first.
    """
    if env_file is None:
        allow_backend_here(target)
        return open_world(target, namespace=namespace)
    original = dict(os.environ)
    ours = read_settings()
    try:
        for name in ours:
            os.environ.pop(name, None)
        theirs = read_settings(env_file)
        if target is None and not theirs.get("WORKFLOW_TARGET_WORLD"):
            raise Invalid(f"{env_file} does not set WORKFLOW_TARGET_WORLD.")
        has_namespace = ours.get("WORKFLOW_NAMESPACE", "").strip() not in ("", "default")
        if has_namespace and not (namespace or theirs.get("WORKFLOW_NAMESPACE")):
            raise Invalid(
                f"The source has a namespace. Name the target's too, in {env_file} or with "
                "--to-namespace."
            )
        # A blank variable is unset, and also keeps the one in ./.env from being read.
        os.environ.update(dict.fromkeys(ours, "") | theirs | _other_variables(env_file))
        allow_backend_here(target)
        return open_world(target, namespace=namespace)
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


def _other_variables(path: Path) -> dict[str, str]:
    """Return the variables that are not settings, of a file that `read_settings` has accepted."""
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    variables = {
        name: value
        for name, value in dotenv_values(stream=io.StringIO(text)).items()
        if value is not None and "=" not in name and not name.startswith("WORKFLOW_")
    }
    try:
        os.fsencode("".join([*variables, *variables.values()]))
    except UnicodeEncodeError:
        raise Invalid(f"This locale cannot encode the text in {path}. Set PYTHONUTF8=1.") from None
    return variables


def allow_backend_here(target: str | None = None) -> None:
    """Let a `module:factory` backend be imported from the current folder, if it is there.

    The folder is put on the path only then, so that its files do not otherwise stand in for
    libraries. The target is WORKFLOW_TARGET_WORLD by default.
    """
    package = _backend_here(target)
    if package is not None:
        _refuse_hidden(Path.cwd() / package)
        sys.path.insert(0, str(Path.cwd()))


def refuse_backend_here() -> None:
    """Raise if the backend is a module of the current folder, whose code is not to be trusted."""
    package = _backend_here(None)
    if package is not None:
        raise Invalid(
            f"This folder's .env names the backend {package!r}, whose code would run outside the "
            "sandbox. If you trust it, pass --env-file .env."
        )


def _backend_here(target: str | None) -> str | None:
    """Return the top-level module of a `module:factory` target, if the current folder has it."""
    if target is None:
        target = os.environ.get("WORKFLOW_TARGET_WORLD", "")
    module, colon, _ = target.strip().partition(":")
    package = module.partition(".")[0]
    if colon and package.isidentifier() and PathFinder.find_spec(package, [str(Path.cwd())]):
        return package
    return None


@functools.cache
def load_app(app: str) -> Runtime:
    """Return the `Runtime` that a file or module holds, or one made of its definitions.

    `APP:name` picks one object. APP is imported only once.
    """
    source, _, name = app.rpartition(":")
    if not source or not name.isidentifier():
        source, name = app, ""
    objects = _objects_in(source, name)
    runtimes = {each for each in objects if isinstance(each, Runtime)}
    if len(runtimes) > 1:
        raise Invalid(f"{source} has several Runtimes. Pick one with {source}:NAME.")
    if runtimes:
        return runtimes.pop()
    kinds = (Agent, Workflow, Entity, Schedule, Projection)
    definitions = dict.fromkeys(each for each in objects if isinstance(each, kinds))
    if not definitions:
        raise Invalid(
            f"{app} holds no Runtime, Agent or @workflow. Define one at the top level of the "
            "module."
        )
    return Runtime(*definitions)


def _objects_in(source: str, name: str) -> list[object]:
    """Return a module's top-level objects, or those that it has under this name."""
    found = vars(import_source(source))
    if not name:
        return list(found.values())
    if name not in found:
        raise Invalid(f"{source} has nothing named {name!r}.")
    if isinstance(found[name], list | tuple):
        return list(found[name])
    return [found[name]]


def import_source(source: str) -> ModuleType:
    """Import a user's file or module. Any failure raises `Invalid`, with a one-line message."""
    path = Path(source)
    is_file = path.suffix == ".py" or len(path.parts) > 1
    # These are searched as by `python FILE` and `python -m MODULE`, for the user's other modules.
    folders = [Path.cwd()]
    if is_file:
        if not path.is_file():
            raise Invalid(f"There is no file {source}. APP is a Python file or a module's name.")
        folders.insert(0, path.resolve().parent)
    sys.path[:0] = map(str, folders)
    for package in _OUR_PACKAGES:
        place = folders[0] / package
        is_module = place.with_suffix(".py").is_file() or (place / "__init__.py").is_file()
        if is_module and place.with_suffix(".py") != path.resolve():
            _refuse_hidden(place)
    try:
        if is_file:
            return _import_file(path)
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        # A folder with no __init__.py may hold only data, so it counts once an import misses it.
        if isinstance(error, ImportError) and error.name:
            for folder in folders:
                _refuse_hidden(folder / error.name.partition(".")[0])
        raise _import_failure(source, error) from None


def _refuse_hidden(place: Path) -> None:
    """Raise `Invalid` if the user has a module or folder here that one of our packages hides."""
    is_our_source = (place.parent / "harness" / "cli" / "loading.py").is_file()
    if place.name not in _OUR_PACKAGES or is_our_source:
        return
    for path in (place.with_suffix(".py"), place):
        if path.exists():
            raise Invalid(
                f"{path} cannot be imported, because durable-world has a package named "
                f"{place.name!r}. Rename yours, or move it into a package of your own."
            )


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    if name in sys.modules:
        name += "_app"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise ImportError("its name does not end in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_failure(source: str, error: BaseException) -> Invalid:
    if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
        return Invalid(f"There is no module {source!r}. APP is a Python file or a module's name.")
    where = ""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.name == "<module>":
            where = f" (line {frame.lineno} of {frame.filename})"
    return Invalid(f"Cannot import {source}{where}: {_summary(error)}")


def _summary(error: BaseException) -> str:
    message = str(error)
    if isinstance(error, BaseExceptionGroup):
        message = "; ".join(map(_summary, error.exceptions))
    return f"{type(error).__name__}: {message}"
