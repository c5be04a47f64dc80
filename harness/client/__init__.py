"""`Client` and its handles on runs, sessions, turns and entities.

They work in any process that can reach the World. They read logs and deliver to inboxes, and leave
the work to whichever worker claims the run.
"""
