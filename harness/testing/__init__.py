"""Tools for testing agents and workflows."""

from harness.testing.scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
