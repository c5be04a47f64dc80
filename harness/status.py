from enum import StrEnum


class Status(StrEnum):
    PENDING = "pending"
    """It has work that no worker has begun."""
    RUNNING = "running"
    """A worker holds it, or died holding it and is about to be replaced."""
    WAITING = "waiting"
    IDLE = "idle"
    """A session between turns."""
    BLOCKED = "blocked"
    """Its code no longer fits its log, or its log cannot be read.

    It is tried again, and loses nothing.
    """
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


FINISHED = frozenset({Status.COMPLETED, Status.FAILED, Status.CANCELLED})
