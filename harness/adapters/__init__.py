"""Adapters that make other agent harnesses and frameworks durable from outside.

Import each from its own module, since each needs an extra. They build only on public names, chiefly
those of `harness.drivers`. See docs/adapters.md and docs/writing-an-adapter.md.
"""
