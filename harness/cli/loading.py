"""Loading what a command is pointed at: variables from a file, and the user's APP."""

import importlib
import importlib.util
import io
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from dotenv import dotenv_values

from backends import open_world, read_settings
from harness.engine.driver import Definition
from harness.engine.projections import Projection
from harness.errors import summarise
from harness.runtime import Runtime
from world import Invalid, World


def load_env_file(path: Path) -> None:
    """Add a file's variables to the environment, for APP and its SDKs. Those set already win."""
    os.environ.update(read_settings(path))
    for name, value in _other_variables(path).items():
        os.environ.setdefault(name, value)


def other_world(target: str | None, env_file: Path | None, namespace: str | None) -> World:
    """A second World.

    A file's variables replace all the WORKFLOW_ ones, so that none leaks over from the first.
    """
    if env_file is None:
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


def load_app(app: str) -> Runtime:
    """The `Runtime` that a file or module holds, or one made of its definitions.

    `APP:name` picks one object.
    """
    source, _, name = app.rpartition(":")
    if not source or not name.isidentifier():
        source, name = app, ""
    found = vars(_import(source))
    if name and name not in found:
        raise Invalid(f"{source} has nothing named {name!r}.")
    chosen = found.get(name)
    objects = (
        list(found.values())
        if not name
        else chosen
        if isinstance(chosen, list | tuple)
        else [chosen]
    )
    runtimes = list(dict.fromkeys(each for each in objects if isinstance(each, Runtime)))
    if len(runtimes) > 1:
        raise Invalid(f"{source} has several Runtimes. Pick one with {source}:NAME.")
    if runtimes:
        return runtimes[0]
    if definitions := dict.fromkeys(
        each for each in objects if isinstance(each, Definition | Projection)
    ):
        return Runtime(*definitions)
    raise Invalid(
        f"{app} holds no Runtime, Agent or @workflow. Define one at the top level of the module."
    )


def _import(source: str) -> ModuleType:
    path = Path(source)
    is_file = path.suffix == ".py" or len(path.parts) > 1
    if is_file and not path.is_file():
        raise Invalid(f"There is no file {source}. APP is a Python file or a module's name.")
    # As `python FILE` and `python -m MODULE` do, so that the application finds its own modules.
    sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())] if is_file else [str(Path.cwd())]
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise Invalid(
                f"There is no module {source!r}. APP is a Python file or a module's name."
            ) from None
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"
        ]
        where = f" (line {frames[-1].lineno} of {frames[-1].filename})" if frames else ""
        raise Invalid(f"Cannot import {source}{where}: {summarise(error)}") from None


def _import_file(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_app"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise ImportError("its name does not end in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
