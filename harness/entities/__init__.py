"""Entities: plain event sourcing with the user's own events and commands.

They use the inbox, the fold, the snapshots and the forks that any run has.
"""
