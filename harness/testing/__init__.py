"""Tools for testing agents and workflows. `harness.testing.plugin` has the fixture for pytest."""

from harness.testing.drill import Crash, DrillReport, crash_drill
from harness.testing.lab import Lab
from harness.testing.scripted import ScriptedModel, call

__all__ = ["Crash", "DrillReport", "Lab", "ScriptedModel", "call", "crash_drill"]
