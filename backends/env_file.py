"""Reading the `WORKFLOW_*` variables of a `.env` file, which other programs may share."""

import io
import os
import re
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import Binding, parse_stream

from world import Invalid

_NAME = re.compile(r"WORKFLOW_\w+", re.ASCII)
_UNDECODED = re.compile("[\udc80-\udcff]")
_MENTION = re.compile(r"^[^#\n]*\bWORKFLOW_", re.MULTILINE)
_ASSIGNMENT_ON_A_LATER_LINE = re.compile(r"\n\s*(export\s+)?WORKFLOW_\w+\s*=")


def read_env_file(path: Path) -> dict[str, str]:
    """Return the file's `WORKFLOW_*` variables.

    A malformed line is an error if it mentions such a variable, as it may choose the database.
    Any other malformed line belongs to another program, and is skipped.
    """
    assignments = []
    for statement in parse_stream(io.StringIO(_read_text(path))):
        _check(statement, path)
        if statement.value is not None:
            assignments.append(statement.original.string)
    # Other programs' assignments are kept so far because ours may refer to them as ${NAME}.
    variables = dotenv_values(stream=io.StringIO("".join(assignments)))
    settings = {name: value or "" for name, value in variables.items() if _NAME.fullmatch(name)}
    if _UNDECODED.search("".join(settings.values())):
        raise _not_utf_8(path)
    try:
        os.fsencode("".join(settings.values()))
    except UnicodeEncodeError:
        raise Invalid(f"This locale cannot encode the text in {path}. Set PYTHONUTF8=1.") from None
    return settings


def _read_text(path: Path) -> str:
    """Return the text. Bytes that are not UTF-8 may be in another program's lines, and are kept."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise _not_utf_8(path)
    return text


def _not_utf_8(path: Path) -> Invalid:
    return Invalid(f"{path} is not UTF-8 text. Save it as UTF-8.")


def _check(statement: Binding, path: Path) -> None:
    """Raise `Invalid` if a malformed statement would hide one of the `WORKFLOW_*` variables."""
    text = statement.original.string.lstrip()
    blank_lines = statement.original.string.removesuffix(text).count("\n")
    line = f"Line {statement.original.line + blank_lines} of {path}"
    if _ASSIGNMENT_ON_A_LATER_LINE.search(text):
        raise Invalid(f"{line} opens a quote that takes in a later WORKFLOW_ line. Close it.")
    if statement.key is None or statement.value is None:
        is_malformed = bool(_MENTION.search(text))
    else:
        is_malformed = bool(_MENTION.search(statement.key)) and not _NAME.fullmatch(statement.key)
    if is_malformed:
        raise Invalid(f"{line} is not NAME=value. Mend it, or start it with #.")
