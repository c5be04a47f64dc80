"""Reading a backend's settings from the environment, and showing them without their secrets."""

import os
import re

from world import Invalid


def setting(name: str) -> str | None:
    """The variable's value, or None if it is unset or blank. A name in `_URL` is also read as `_URI`, and back."""
    twin = name[:-1] + {"_URL": "I", "_URI": "L"}.get(name[-4:], name[-1])
    return os.environ.get(name, "").strip() or os.environ.get(twin, "").strip() or None


def required_url(given: str | None, variable: str, example: str) -> str:
    if url := given or setting(variable):
        return url
    raise Invalid(f"This backend needs the address of its database. Set {variable}, for example to {example}.")


def redact(url: str) -> str:
    """The URL without its credentials and its query, even if it is too malformed to parse."""
    scheme = re.match(r"[\w+.-]+://", url)
    if scheme is None:
        return "(a malformed URL)"
    rest = url[scheme.end() :]
    if re.search(r"[?#].*@", rest, re.DOTALL):
        # The @ is in the query, or the ? is in the password. There is no telling which side is the secret.
        return f"{scheme[0]}(hidden)"
    return scheme[0] + re.split(r"[?#]", rest.rpartition("@")[2])[0]
