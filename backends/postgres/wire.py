"""Arguments and results, as the SQL functions take and give them.

Only text, text[], integers, booleans and bytea cross the wire. An application's pool may have its
own codecs for json and uuid, and for other arrays asyncpg first queries the catalog and sets `jit`
in the session, which a pooler leaks.
"""

from collections.abc import Sequence
from itertools import accumulate

import orjson

from world import Parent, Run

_BRACES = bytes.maketrans(b"[]", b"{}")


def number_of(uid: str) -> int:
    """The run's primary key. The rest of the uid must still match."""
    return int(uid[20:], 16)


def as_json(value: object) -> str:
    # The option lets keys be subclasses of str, such as enums.
    return orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS).decode()


def as_array(numbers: Sequence[int] | Sequence[Sequence[int]]) -> str:
    return orjson.dumps(numbers).translate(_BRACES).decode()


def packed(payloads: Sequence[bytes]) -> tuple[str, bytes]:
    """Where the payloads begin and end, and all of them in a row."""
    return as_array(list(accumulate(map(len, payloads), initial=0))), b"".join(payloads)


def run_from(description: str) -> Run:
    fields = orjson.loads(description)
    if fields[5] is not None:
        fields[5] = Parent(*fields[5])
    return Run(*fields)
