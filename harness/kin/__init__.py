"""Runs that own other runs.

An effect across runs is an idempotent `create` or `send`, repeated until it is noted.
"""
