"""Workflows: async functions that are replayed from their logs.

`definition`, `steps` and `primitives` are what users write with. `code` runs one workflow's code
against its records, and `driver` connects that to the engine. Other kinds of run use only the names
below.
"""

from harness.workflows.code import WorkflowCode, running_workflow

__all__ = ["WorkflowCode", "running_workflow"]
