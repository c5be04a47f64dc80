"""One worker's hold on one run, from a claim to the release."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from harness.host import Host
from harness.log.patience import FOREVER, Outage
from world import Claim, LeaseLost, Unavailable, WakeUp

T = TypeVar("T")


class Tenure:
    def __init__(self, host: Host, claim: Claim, asked_at: float) -> None:
        """`asked_at` is the monotonic time before the claim was sent, so the lease cannot end
        sooner than we think.
        """
        self.host = host
        self.run = claim.run
        self.lease = claim.lease
        self.loop = asyncio.get_running_loop()
        self.wake_up = WakeUp()
        """Wakes the task that drives the run."""
        self.lost = False
        self.is_stopping = False
        """The worker is shutting down, so nothing new is to start."""
        self.received = claim.run.acknowledged
        """The last inbox position that was read."""
        self.has_mail = claim.run.inbox_length > self.received
        self._sure_since = asked_at

    def notice_mail(self) -> None:
        self.has_mail = True
        self.wake_up.notify()

    def lose(self) -> None:
        self.lost = True
        self.wake_up.notify()

    def renewed(self, inbox_length: int | None, asked_at: float) -> None:
        if inbox_length is None:
            self.lose()
            return
        self._sure_since = max(self._sure_since, asked_at)
        if inbox_length > self.received:
            self.notice_mail()

    def is_doubtful(self) -> bool:
        """Whether the lease has ended, or nearly, for all that this worker knows."""
        return self.loop.time() > self._sure_since + 0.8 * self.host.lease

    def alive_until(self) -> float:
        """The monotonic time up to which nobody else can have the run."""
        return 0 if self.lost else self._sure_since + self.host.lease

    def check(self) -> None:
        if self.lost:
            raise LeaseLost(f"The run {self.run.id!r} was taken over or deleted.")

    async def confirm(self) -> None:
        """Return only with time left on the lease, renewing it if need be. Raises `LeaseLost`."""
        while not self.lost and self.is_doubtful():
            asked_at = self.loop.time()
            [length] = await self.request(
                lambda: self.host.world.queue.renew([self.lease], self.host.lease_ms)
            )
            self.renewed(length, asked_at)
        self.check()

    async def request(self, send: Callable[[], Awaitable[T]]) -> T:
        """Repeat a request through any outage, for as long as the run may still be ours."""
        outage = None
        while True:
            self.check()
            try:
                return await send()
            except LeaseLost:
                self.lose()
                raise
            except Unavailable as error:
                outage = outage or Outage(error, FOREVER)
            await outage.pause()
