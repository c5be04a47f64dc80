"""What the adapters of programs, such as Claude Code, have in common.

A program runs in a sandbox. Its model requests go to a proxy in the worker, and each of its tools
waits at a *gate*: it asks the worker, and runs only once its intent is stored.

When a turn ends, the program's own session is copied into the log. That copy is the *mirror*. To
resume in mid-turn, the program is started afresh from the mirror and given the prompt again. The
proxy answers from the log, the gate skips the calls that have an outcome, and the proxy puts those
outcomes in place of the skips before the model sees them. So no adapter repairs a transcript, and a
crash, a wait for approval, a cancellation and a fork are all the same case.

An *aside* is a model request that a program makes for its own ends, such as a summary. It is
journalled, but is no step of the turn.
"""
