"""Plain event sourcing: the user's own events and commands, on the inbox, fold, snapshots and forks
of any run.
"""
