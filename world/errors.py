"""The errors of the contract, split by what the caller must do.

A driver's error never crosses it.
"""


class WorldError(Exception):
    """Base of every error that a World raises."""


class LeaseLost(WorldError):
    """The lease was taken over, released or voided.

    Nothing was written. Stop working on the run.
    """


class Conflict(WorldError):
    """The request contradicts what is stored. Nothing was written. Read again before you decide."""


class NotFound(WorldError):
    """The run or stream does not exist, or no longer does."""


class Unavailable(WorldError):
    """Storage did not answer, or cannot write now.

    A write may or may not have landed: send it again.
    """


class Invalid(WorldError, ValueError):
    """The request or a setting is wrong, and repeating it will not help. Nothing was written."""


class Corrupt(WorldError):
    """Stored data is damaged, or in a newer format than this release reads.

    An operator must act.
    """
