"""Files and a shell for an agent, and what a sandbox of your own must implement."""

from harness.workspace.definition import Workspace, sandbox, virtual
from harness.workspace.files import Files
from harness.workspace.protocol import File, Finished, Sandbox, Stat

__all__ = ["File", "Files", "Finished", "Sandbox", "Stat", "Workspace", "sandbox", "virtual"]
