"""The `durable-world` command, with the bugs that the variable PLANTED names."""

from harness.cli.commands import main
from tests.torture.features import bugs

if __name__ == "__main__":
    bugs.plant("command")
    main()
