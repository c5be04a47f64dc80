"""PgBouncer in transaction mode, in front of a test Postgres."""

import shutil
import signal
from pathlib import Path
from urllib.parse import urlsplit

from conformance.servers import account, debian
from conformance.servers.postgres import asks_for_password
from conformance.servers.process import Process
from conformance.servers.server import HOST, Runner, Server


class PgBouncer(Server):
    """`upstream` is the `url` of a `Postgres`. `settings` are lines of pgbouncer.ini."""

    def __init__(self, upstream: str, **settings: str) -> None:
        self._upstream = urlsplit(upstream)
        self._settings = settings

    @property
    def url(self) -> str:
        upstream = self._upstream
        return f"postgresql://{upstream.username}:{upstream.password}@{HOST}:{self.port}{upstream.path}"

    def prepare(self) -> Runner:
        upstream = self._upstream
        users = account.write_file(
            self.directory / "users", f'"{upstream.username}" "{upstream.password}"\n'
        )
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "md5",
            "auth_file": users,
            "pool_mode": "transaction",
            "max_client_conn": 500,
            "default_pool_size": 5,
            # Clients then change servers all the time, so that one which relies on its session is
            # found out.
            "server_round_robin": 1,
            **self._settings,
        }
        lines = ["[databases]", f"* = host={upstream.hostname} port={upstream.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        configuration = account.write_file(
            self.directory / "pgbouncer.ini", "\n".join(lines) + "\n"
        )
        program, environment = _program()
        return Process(
            [program, configuration],
            self.directory,
            environment=environment,
            stop_signal=signal.SIGKILL,
        )

    def is_ready(self) -> bool:
        return asks_for_password(self.port)


def _program() -> tuple[Path, dict[str, str]]:
    if found := shutil.which("pgbouncer"):
        return Path(found), {}
    # conda-forge has no PgBouncer.
    root, environment = debian.unpack("pgbouncer", "^lib(c-?ares|event)")
    return root / "usr/sbin/pgbouncer", environment
