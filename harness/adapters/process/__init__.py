"""The core for harnesses that are programs.

They run in a sandbox, behind a model proxy and a gate for their tools.

A program's own session is mirrored when a turn ends. To resume in mid-turn it is started afresh
from that mirror and given the prompt again: the proxy answers from the log, the gate skips calls
that have an outcome, and the proxy puts those outcomes in place of the skips before the model sees
them. So no adapter repairs a transcript, and a crash, a wait for approval, a cancellation and a
fork are all the same case.
"""
