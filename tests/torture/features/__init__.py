"""The torture of the features that need threads, subprocesses, sockets or a real transaction.

A *job* is one use of one feature. Its id, such as `graph-2-1`, has its kind, its wave, and the
point at which it stops until the fault of its wave strikes. Each kind has the points 0 and 1. A job
with the point 2 does not stop, so the fault meets it anywhere.

To add a kind, subclass `Kind` in a module of `jobs`, list it there, and plant a bug in `bugs`.
"""
