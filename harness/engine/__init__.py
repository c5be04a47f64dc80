"""One held run: its lease, its log writer, its journal of calls, its fold and its outbox.

The engine knows nothing of agents or workflows. Each kind of run supplies a `Driver`, which the
engine feeds with records and asks for the next move.
"""
