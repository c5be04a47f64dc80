"""Claiming due runs, keeping their leases, and driving each until it parks.

The worker knows nothing of the kinds of run. It is given a driver factory for each definition.
"""
