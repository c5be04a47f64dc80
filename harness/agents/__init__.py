"""Agents: a model that calls tools, in sessions whose state is a fold of their logs.

`agent` and `tools` are what users write with. `state` and `fold` are the session's state, with no
I/O. `driver` takes queued messages and starts their turns, and hands each turn to a `TurnDriver`:
`model_loop`, or an adapter's.
"""
