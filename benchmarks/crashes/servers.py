"""Temporal's development server, and a fresh Postgres database for each trial of the others."""

import signal
import subprocess

import psycopg

from conformance.servers import Postgres, Server, conda
from conformance.servers.server import HOST, Process, Runner

TEMPORAL_CLI = "1.7"


class Temporal(Server):
    """A throwaway Temporal server on a SQLite file, with no web UI and no version check."""

    @property
    def url(self) -> str:
        return f"{HOST}:{self.port}"

    def prepare(self) -> Runner:
        program = conda.install("temporalio-cli", TEMPORAL_CLI) / "temporal"
        self._command = [str(program), "--disable-config-file", "--disable-config-env"]
        self._environment = {"HOME": str(self.directory), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        options = ["--headless", f"--ip={HOST}", f"--port={self.port}", "--db-filename=data.db"]
        options.append("--dynamic-config-value=frontend.enableServerVersionCheck=false")
        return Process(
            [*self._command, "server", "start-dev", *options],
            self.directory,
            environment=self._environment,
            stop_signal=signal.SIGKILL,
        )

    def is_ready(self) -> bool:
        question = ["operator", "namespace", "describe", "--namespace=default"]
        return self._ask(*question, f"--address={self.url}").returncode == 0

    def version(self) -> str:
        output = self._ask("--version").stdout
        return output.partition("Server ")[2].partition(",")[0]

    def _ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [*self._command, *arguments]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True)


def new_database(server: Postgres, name: str) -> str:
    """Create an empty database, and return its URL."""
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f'CREATE DATABASE "{name}"')
    return f"{server.url.rpartition('/')[0]}/{name}"


def postgres_version(server: Postgres) -> str:
    with psycopg.connect(server.url) as connection:
        return str(connection.info.parameter_status("server_version"))
