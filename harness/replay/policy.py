"""What may be done with a call when an attempt does not end well."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from harness.durations import Duration, positive_seconds
from world import Invalid

Replay: TypeAlias = Literal["safe", "never"]

MAX_BACKOFF = 300.0


@dataclass(frozen=True, slots=True)
class Policy:
    replay: Replay
    retries: int = 0
    backoff: float = 1.0
    timeout: float | None = None
    verify: Callable[..., Any] | None = None

    @classmethod
    def checked(
        cls,
        replay: Replay,
        retries: int,
        backoff: Duration,
        timeout: Duration | None,
        verify: Callable[..., Any] | None = None,
    ) -> "Policy":
        if verify is not None and not callable(verify):
            raise Invalid(f"verify= takes a function of the call's arguments, not {verify!r}.")
        if replay not in ("safe", "never"):
            raise Invalid(f'replay= must be "safe" or "never", not {replay!r}.')
        if type(retries) is not int or retries < 0:
            raise Invalid(f"retries= must be a whole number from 0 up, not {retries!r}.")
        if retries and replay == "never":
            raise Invalid(
                'A "never" call starts at most once, so it cannot have retries=. Set replay="safe" if it is.'
            )
        limit = None if timeout is None else positive_seconds("timeout=", timeout)
        return cls(replay, retries, positive_seconds("backoff=", backoff), limit, verify)

    def delay(self, failures: int) -> float | None:
        """Seconds until the next attempt after this many have failed, or None if there is to be
        none.
        """
        if failures > self.retries:
            return None
        return min(self.backoff * 2.0 ** min(failures - 1, 60), max(MAX_BACKOFF, self.backoff))
