"""Files and a shell for an agent, and what a sandbox of your own must implement."""

from typing import TYPE_CHECKING

from harness.workspace.protocol import File, Finished, Sandbox, Stat

if TYPE_CHECKING:
    from harness.workspace.definition import Workspace, sandbox, virtual
    from harness.workspace.files import Files

__all__ = ["File", "Files", "Finished", "Sandbox", "Stat", "Workspace", "sandbox", "virtual"]


def __getattr__(name: str) -> object:
    # The session's fold imports this package's records, and these import the session.
    if name in __all__:
        import harness

        return getattr(harness, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
