"""Typed access to a World: creating runs, delivering to them, and reading, watching and deleting.

This layer knows nothing of what a run is for. It is the only one that repeats a request through an
outage.
"""
