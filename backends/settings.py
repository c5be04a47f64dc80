"""The `WORKFLOW_*` settings: where they are read from, and how to show them without secrets."""

import math
import os
import re
from pathlib import Path

from world import Invalid

_SWITCH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_settings(env_file: Path | None = None) -> dict[str, str]:
    """Return the `WORKFLOW_*` variables of the environment, and then those of a file.

    The file is `env_file`, or else `.env` in the current folder if there is one. A variable of the
    environment wins even if it is blank. `os.environ` is not changed. Raises `Invalid` if the file
    cannot be read.
    """
    settings = {name: value for name, value in os.environ.items() if name.startswith("WORKFLOW_")}
    if env_file is None:
        # Path.is_file() raises in a current folder that the user may not search.
        if not os.path.isfile(".env"):  # noqa: PTH113
            return settings
        env_file = Path(".env")
    from backends.env_file import read_env_file  # Only a process with a file imports python-dotenv.

    overridden = {spelling for name in settings for spelling in _spellings(name)}
    for name, value in read_env_file(env_file).items():
        if name not in overridden:
            settings[name] = value
    return settings


def setting(name: str) -> str | None:
    """Return a setting, or None if it is unset or blank. `_URL` and `_URI` mean the same."""
    settings = read_settings()
    values = {settings.get(spelling, "").strip() for spelling in _spellings(name)} - {""}
    if len(values) > 1:
        raise Invalid(f"{' and '.join(_spellings(name))} have different values. Set only one.")
    return next(iter(values), None)


def _spellings(name: str) -> list[str]:
    if name.endswith(("_URL", "_URI")):
        return [f"{name[:-4]}_URL", f"{name[:-4]}_URI"]
    return [name]


def switch(argument: str, given: bool | None, variable: str) -> bool:
    """Return an on-or-off setting: the argument if it is given, or else the variable, or off."""
    if given is None:
        given = _SWITCH.get((setting(variable) or "0").lower())
    if not isinstance(given, bool):
        raise Invalid(f"{argument} must be True or False, and {variable} must be 1 or 0.")
    return given


def required_url(given: str | None, variable: str, example: str) -> str:
    """Return the URL that was given, or else the variable's. Raises `Invalid` if there is none."""
    url = given or setting(variable)
    if url:
        return url
    raise Invalid(
        f"This backend needs the address of its database. Set {variable}, for example to {example}."
    )


def check_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise Invalid(f"The timeout must be a positive number of seconds, not {timeout!r}.")


def redact(url: str) -> str:
    """Return the URL without its credentials and query, even if it is too malformed to parse."""
    scheme = re.match(r"[\w+.-]+://", url)
    if scheme is None:
        return "(a malformed URL)"
    rest = url[scheme.end() :]
    if re.search(r"[?#].*@", rest, re.DOTALL):
        # The @ is in the query, or the ? is in the password. There is no telling which side is the
        # secret.
        return f"{scheme[0]}(hidden)"
    return scheme[0] + re.split(r"[?#]", rest.rpartition("@")[2])[0]
