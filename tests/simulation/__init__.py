"""The real Runtime, worker and engine on virtual time, under seeded faults.

Run `python -m tests.simulation --help`.
"""
