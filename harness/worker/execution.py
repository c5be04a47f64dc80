"""Driving one claimed run: replay its log, then work until it has nothing in flight, and release
it.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from harness.errors import Diverged, describe, summarise
from harness.host import RUN_ID, logger
from harness.log.encoding import decode
from harness.log.envelope import WrongKey
from harness.log.events import Blocked, Finished, HandedBack, Note, Parked, Record
from harness.log.reader import last_of
from harness.log.tenure import Tenure
from harness.log.writer import LogWriter
from harness.replay.journal import Journal
from harness.replay.program import Definition, Program, earliest
from harness.status import FINISHED, Status
from world import MAX_BATCH, Corrupt, LeaseLost, NotFound, WorldError, inbox_topic

LINGER_MS = 100
"""A wait that ends sooner than this is sat out, as that costs less than a release, a claim and a
replay.
"""

BLOCKED_RETRY_MS = (1_000, 300_000)
"""The least and the most time before a blocked run is tried again."""

UNWIND_SECONDS = 1.0
"""How long a cancelled body gets to unwind before it is left to itself."""


class Execution:
    def __init__(
        self, tenure: Tenure, definition: Definition, first_message: Record | None = None
    ) -> None:
        """`first_message` spares a read of the inbox, when this process has just created the run."""
        self.tenure = tenure
        self.due: int | None = None
        """By when storage will count the released run as due."""
        self.finished: Finished | None = None
        """Set once the end of the run is stored."""
        self._host = tenure.host
        self._definition = definition
        self._first_message = first_message
        self._log = LogWriter(tenure)
        self._journal = Journal(tenure, self._log)

    def stop(self) -> None:
        """Start no more calls.

        Those in flight end and are stored, and then the run is handed back.
        """
        self.tenure.is_stopping = True
        self.tenure.wake_up.notify()

    async def run(self) -> None:
        """Whatever goes wrong with this run stays with it: nothing but cancellation is raised."""
        run = self.tenure.run
        RUN_ID.set(run.id)
        if run.status == Status.RUNNING:
            self._host.measure("takeover", 1, run.definition)
        try:
            with self._host.world.hints.listen(inbox_topic(run.uid), self.tenure.notice_mail):
                await (self._absorb_mail() if run.status in FINISHED else self._execute())
        except (LeaseLost, NotFound):
            logger.info("The run %r was taken over or deleted; this worker leaves it.", run.id)
        except Exception as error:
            logger.error("Cannot work on the run %r. %s", run.id, summarise(error))
            # Another worker may have the key.
            retry_at = self._retry_at(
                self._host.now() if isinstance(error, WrongKey) else run.updated_at
            )
            with suppress(WorldError):
                await LogWriter(self.tenure).release(run.status, retry_at, run.inbox_length)

    async def _execute(self) -> None:
        program = self._definition.program(self._journal)
        self._journal.deliver = program.apply
        try:
            await self._replay(program)
            await self._drive(program)
        except WrongKey:
            # What this worker wrote would be unreadable to those that have the right key.
            raise
        except (Diverged, Corrupt) as error:
            await self._block(program, describe(error))
        except WorldError:
            raise
        except Exception as error:
            logger.debug(
                "The run %r is blocked by an unexpected error.", self.tenure.run.id, exc_info=True
            )
            await self._block(program, summarise(error))
        finally:
            bodies = self._journal.abort()
            if self._journal.spans:
                self._journal.spans.end()
            await program.close()
            if bodies:
                await asyncio.wait(bodies, timeout=UNWIND_SECONDS)

    async def _replay(self, program: Program) -> None:
        if self._first_message is not None:
            self.tenure.received, self.tenure.has_mail = 1, False
            self._journal.record(self._first_message, position=1)
        else:
            await program.load()

    async def _drive(self, program: Program) -> None:
        journal, tenure = self._journal, self.tenure
        while True:
            tenure.check()
            journal.collect()
            if self._host.crash_point:
                await journal.pass_results()
            if program.reads_mail_first and tenure.has_mail:
                await self._receive()
            await self._advance(program)
            # A timer is checked against the inbox first: a signal that was sent in time beats its
            # timeout.
            if tenure.has_mail or ((due := program.due()) is not None and due <= self._host.now()):
                now = self._host.now()
                await self._receive(partial(self._fire_timers, program, now))
                self._fire_timers(program, now, now)
                await self._advance(program)
            start = None
            if not self.tenure.is_stopping:
                journal.begin()
            is_busy = journal.is_busy or program.is_busy
            if not (self.tenure.is_stopping and is_busy):
                start = journal.next_start()
            due = earliest(program.due(), start)
            if not is_busy and (
                self.tenure.is_stopping or due is None or due > self._host.now() + LINGER_MS
            ):
                return await self._rest(
                    program, due, has_work=start is not None and start <= self._host.now()
                )
            await self._log.commit()
            program.committed()
            journal.launch()
            if is_busy and not (journal.is_busy or program.is_busy):
                # What was about to start lost its place during the commit, so nothing would ring
                # the wake_up.
                continue
            # The clock may be one that jumps, so a long wait is looked at again each poll.
            await tenure.wake_up.wait(
                None if due is None else min((due - self._host.now()) / 1000, self._host.poll)
            )

    async def _advance(self, program: Program) -> None:
        await program.advance()
        while self._journal.settle():
            await program.advance()

    @staticmethod
    def _fire_timers(program: Program, now: int, until: int) -> None:
        while program.fire(min(now, until)):
            pass

    async def _receive(self, catch_up: Callable[[int], None] = lambda sent_at: None) -> None:
        """Move the inbox into the log.

        `catch_up` first records what was due before each message was sent.
        """
        self.tenure.has_mail = False
        for position, record in await self._mail():
            self._host.measure(
                "queue", max(0, self._host.now() - record.at) / 1000, self.tenure.run.definition
            )
            catch_up(record.at - 1)
            self.tenure.received = position
            self._journal.record(record, position=position)

    async def _mail(self) -> list[tuple[int, Record]]:
        mail: list[tuple[int, Record]] = []
        while True:
            read = partial(
                self._host.world.queue.inbox, self.tenure.run.uid, self.tenure.received + len(mail)
            )
            page = await self.tenure.request(read)
            for message in page:
                if message.payload is None:
                    raise LeaseLost("Another worker has acknowledged a message.")
                mail.append((message.position, decode(message.payload)))
            if len(page) < MAX_BATCH:
                return mail

    async def _rest(self, program: Program, due: int | None, has_work: bool) -> None:
        await program.before_rest()
        rest = program.rest()
        status = Status.PENDING if has_work else rest.status
        changed = status != self._log.status
        if has_work:
            if changed or self._log.is_dirty:
                self._log.add(HandedBack())
        elif (status == Status.WAITING) if self._log.is_dirty else changed:
            self._log.add(Note(status) if rest.finished else Parked(due, rest.signals))
        due = earliest(due, program.chore_due())
        self.due = await self._log.release(status, due)
        self.finished = rest.finished
        program.released()

    async def _absorb_mail(self) -> None:
        """A finished run runs no code. What it is still sent is kept in its log."""
        await self._receive()
        await self._log.release(self.tenure.run.status, None)

    async def _block(self, program: Program, reason: str) -> None:
        run = self.tenure.run
        await self._journal.land_all()
        mail: list[tuple[int, Record]] = []
        earlier = None
        with suppress(Corrupt):
            mail = await self._mail()
        if await program.abandon([record for _, record in mail]) and (
            finished := program.rest().finished
        ):
            await self._receive()
            self._log.add(finished)
            await self._rest(program, None, has_work=False)
            return
        if run.status == Status.BLOCKED and not self._log.is_dirty:
            with suppress(Corrupt):
                earlier = await last_of(self._host.world, run, Blocked)
        if earlier is None or earlier.reason != reason:
            logger.warning("The run %r is blocked. %s", run.id, reason)
            self._host.measure("blocked", 1, run.definition)
            self._log.add(earlier := Blocked(reason))
        # Its messages stay in the inbox. They count as seen, or they would make the run due again
        # at once.
        seen = max(run.inbox_length, self.tenure.received + len(mail))
        self.due = await self._log.release(Status.BLOCKED, self._retry_at(earlier.at), seen)

    def _retry_at(self, blocked_since: int) -> int:
        """Waiting as long again as it has been blocked doubles the wait each time, with nothing to
        count.
        """
        now, (least, most) = self._host.now(), BLOCKED_RETRY_MS
        return now + min(max(now - blocked_since, least), most)
