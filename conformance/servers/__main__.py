"""`python -m conformance.servers`: start throwaway servers, and print their variables."""

import argparse
import shlex
import signal
import sys
from contextlib import ExitStack, suppress

from conformance.servers import CannotStart, MongoDB, Postgres, Redis, Server, Turso

_SERVERS: dict[str, tuple[type[Server], str]] = {
    "postgres": (Postgres, "WORKFLOW_POSTGRES_URL"),
    "mongodb": (MongoDB, "WORKFLOW_MONGODB_URI"),
    "redis": (Redis, "WORKFLOW_REDIS_URI"),
    "turso": (Turso, "WORKFLOW_TURSO_DATABASE_URL"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m conformance.servers", description=(__doc__ or "").partition(": ")[2]
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(_SERVERS)}; all by default"
    )
    names = list(dict.fromkeys(parser.parse_args().names or _SERVERS))
    unknown = set(names) - set(_SERVERS)
    if unknown:
        parser.error(f"there is no server {min(unknown)!r}; choose from {', '.join(_SERVERS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            for name in names:
                print(f"Starting {name}; the first time, it is downloaded.", file=sys.stderr)
                kind, variable = _SERVERS[name]
                server = stack.enter_context(kind())
                print(f"export {variable}={shlex.quote(server.url)}", flush=True)
            print(f"export WORKFLOW_TARGET_WORLD={names[0]}", flush=True)
            print("Ctrl-C stops the servers and removes their data.", file=sys.stderr)
            signal.pause()
    except CannotStart as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
