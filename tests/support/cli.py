import subprocess
import sys

import pytest

from tests.support.processes import clean_environment

COMMAND = [sys.executable, "-m", "harness.cli"]


class Cli:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def start(self, *arguments, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*COMMAND, *map(str, arguments)]
        self._started.append(
            subprocess.Popen(command, cwd=self.folder, env=clean_environment(**variables), **pipes)
        )
        return self._started[-1]

    def __call__(self, *arguments, status=0, **variables):
        """Its output and its errors, once it has ended with this status and no traceback."""
        process = self.start(*arguments, **variables)
        out, err = process.communicate(timeout=90)
        assert (process.returncode, "Traceback" in err) == (status, False), err
        return out, err

    def close(self):
        for process in self._started:
            with process:
                process.kill()


@pytest.fixture
def cli(tmp_path):
    cli = Cli(tmp_path)
    yield cli
    cli.close()
