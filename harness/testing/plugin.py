"""A pytest plugin. Put `pytest_plugins = ["harness.testing.plugin"]` in your top conftest.py."""

import pytest

from harness.testing.lab import Lab


@pytest.fixture
def durable_lab() -> Lab:
    """Return a new `Lab`: an empty memory World, with a clock that can skip ahead."""
    return Lab()
