"""Driving one claimed run: load its log, work until nothing is in flight, and release it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from harness.durations import earliest
from harness.engine.driver import Driver
from harness.engine.gate import RECHECK_MS
from harness.engine.held_run import HeldRun, Stuck, WorkerSettings
from harness.engine.journal import Journal
from harness.engine.writer import LogWriter
from harness.errors import RUN_ID, Diverged, describe, logger, summarise
from harness.log.encoding import decode
from harness.log.envelope import WrongKey
from harness.log.events import Blocked, Finished, HandedBack, Note, Parked, Record
from harness.runs.labels import BEGUN, CULPRIT
from harness.runs.lifecycle import FINISHED, Status
from harness.runs.reading import last_of, started_of
from harness.runs.storage import Storage
from harness.worker.crashes import CONVICTED, Suspicion, why_convicted
from world import (
    MAX_BATCH,
    Claim,
    Corrupt,
    Lease,
    LeaseLost,
    NotFound,
    Run,
    WorldError,
    inbox_topic,
)

DriverFactory: TypeAlias = Callable[[Journal], Driver]

LINGER_MS = 100
"""A run stays held through a wait shorter than this, which costs less than another claim."""
BLOCKED_RETRY_MS = (1_000, 300_000)
"""The least and the most time before a blocked run is tried again."""
UNWIND_SECONDS = 1.0
"""How long a cancelled body gets to unwind before it is left to itself."""


class _Convicted(Exception):
    """The run kills or hangs its workers, so none of its code may run."""


class Execution:
    """The work on one run under one lease. It connects the run's driver, journal and inbox."""

    def __init__(
        self,
        journal: Journal,
        make_driver: DriverFactory,
        suspicion: Suspicion,
        first_message: Record | None = None,
    ) -> None:
        """`first_message` spares a read of the inbox when this process has just created the run."""
        self.held = journal.held
        self.due: int | None = None
        """By when storage will count the released run as due."""
        self.finished: Finished | None = None
        """Set once the end of the run is stored."""
        self.has_loaded = first_message is not None
        """Whether the run's code has been run under this lease."""
        self.crashes = suspicion.crashes
        """How many crashes in a row the run had been present at when it was claimed."""
        self._storage = self.held.storage
        self._make_driver = make_driver
        self._first_message = first_message
        self._journal = journal
        self._log = journal.log
        self._suspicion = suspicion
        self._received: Callable[[Record], Record] = lambda message: message
        self._awaits_trial = False
        self._on_cleared: Callable[[Execution], None] | None = None

    def stop(self) -> None:
        """Start no more calls. Those in flight end and are stored, and the run is handed back."""
        self.held.is_stopping = True
        self.held.wake_up.notify()

    @property
    def is_blocked(self) -> bool:
        """Whether the run's stored status says so."""
        return self._log.status == Status.BLOCKED

    @property
    def is_suspect(self) -> bool:
        """Whether it is in quarantine, and has yet to be cleared."""
        return self._on_cleared is not None

    def await_trial(self, on_cleared: Callable[["Execution"], None]) -> None:
        self._awaits_trial = True
        self._on_cleared = on_cleared

    def begin_trial(self) -> None:
        self._awaits_trial = False
        self.held.wake_up.notify()

    async def run(self) -> None:
        """Work on the run. Whatever goes wrong stays with it: only cancellation is raised."""
        run = self.held.run
        RUN_ID.set(run.id)
        if run.status == Status.RUNNING:
            self.held.measure("takeover", 1)
        try:
            with self._storage.world.hints.listen(inbox_topic(run.uid), self.held.notice_message):
                await self._work()
        except (LeaseLost, NotFound):
            logger.info("The run %r was taken over or deleted; this worker leaves it.", run.id)
        except Exception as error:
            logger.error("Cannot work on the run %r. %s", run.id, summarise(error))
            failing_since = run.updated_at
            if isinstance(error, WrongKey):
                # Another worker may have the key, so the run is soon due again.
                failing_since = self._storage.now()
            with suppress(WorldError):
                retry_at = self._retry_at(failing_since)
                await LogWriter(self.held).release(run.status, retry_at, run.inbox_length)
        finally:
            if self._journal.gate is not None:
                self._journal.gate.close()

    async def _work(self) -> None:
        held, run = self.held, self.held.run
        while self._awaits_trial and not (held.is_stopping or held.is_lost):
            await held.wake_up.wait()
        if run.status in FINISHED:
            # A finished run runs no code. What it is still sent is kept in its log.
            await self._receive()
            await self._log.release(run.status, None)
        elif held.is_stopping and held.stuck is None:
            self.due = await self._log.release(run.status, self._storage.now())
        else:
            try:
                await self._execute()
            except (LeaseLost, Stuck):
                if held.stuck is None:
                    raise
                await self._block_stuck(held.stuck)

    async def _execute(self) -> None:
        driver = self._make_driver(self._journal)
        self._journal.on_record = driver.apply
        self._received = driver.received
        try:
            if await self._load(driver):
                await self._drive(driver)
        except WrongKey:
            # What this worker wrote would be unreadable to those that have the right key.
            raise
        except _Convicted as error:
            await self._block(driver, str(error), is_culprit=True)
        except (Diverged, Corrupt) as error:
            await self._block(driver, describe(error))
        except WorldError:
            raise
        except Exception as error:
            message = "The run %r is blocked by an unexpected error."
            logger.debug(message, self.held.run.id, exc_info=True)
            await self._block(driver, summarise(error))
        finally:
            bodies = self._journal.abort()
            await driver.close()
            if bodies:
                await asyncio.wait(bodies, timeout=UNWIND_SECONDS)

    async def _load(self, driver: Driver) -> bool:
        """Bring the driver up to date, and return True. If it is too soon for that, release."""
        held, run = self.held, self.held.run
        if self._first_message is not None:
            held.received = 1
            held.has_messages = False
            self._journal.record(self._first_message, position=1)
            return True
        held.check()
        if CULPRIT in run.labels:
            blocked = await last_of(self._storage, run, Blocked)
            raise _Convicted(blocked and blocked.reason)
        if self.crashes >= CONVICTED:
            raise _Convicted(await why_convicted(held))
        not_before = await driver.not_before()
        if not_before is not None:
            self.due = await self._log.release(run.status, not_before, run.inbox_length)
            return False
        await self._suspicion.open()
        self.has_loaded = True
        await driver.load()
        self._suspicion.note_cut_off_calls()
        return True

    async def _drive(self, driver: Driver) -> None:
        journal, held = self._journal, self.held
        while True:
            await self._catch_up(driver)
            if self._suspicion.is_open:
                self._begin_as_suspect(driver)
            elif not held.is_stopping:
                journal.begin()
            is_pausing = held.is_stopping or journal.is_yielding
            is_busy = self._is_busy(driver)
            next_start = None
            if not (is_busy and (is_pausing or self._on_cleared is not None)):
                next_start = journal.next_start()
            due = earliest(driver.due(), next_start)
            if not is_busy and (is_pausing or not self._is_within(due, LINGER_MS)):
                await self._park(driver, due, has_work=self._is_within(next_start, 0))
                return
            await self._log.commit()
            driver.committed()
            journal.launch()
            if is_busy and not self._is_busy(driver):
                # What was about to start lost its slot during the commit, so nothing would wake us.
                continue
            timeout = None
            if journal.is_yielding:
                # What is due waits for the run's next turn, and only what is in flight can end.
                due = None
            if due is not None:
                # The clock may be one that jumps, so a long wait is looked at again in each poll.
                timeout = min((due - self._storage.now()) / 1000, self._storage.poll)
            await held.wake_up.wait(timeout)

    def _is_busy(self, driver: Driver) -> bool:
        gate = self._journal.gate
        if self._journal.is_busy or driver.is_busy:
            return True
        return gate is not None and not self.held.is_stopping and gate.is_busy

    def _begin_as_suspect(self, driver: Driver) -> None:
        """Clear the run if it has got through what it was doing, and begin what may begin."""
        if self._suspicion.has_repeated_all() and not driver.is_busy:
            self._suspicion.clear()
            on_cleared, self._on_cleared = self._on_cleared, None
            if on_cleared is not None:
                on_cleared(self)
        if self.held.is_stopping:
            return
        # On trial, a new call would be cut off if another suspect brought the worker down.
        if self.is_suspect and not driver.is_busy:
            self._journal.begin(only_cut_off=True)
            if self._is_busy(driver):
                return
        self._journal.begin()

    async def _catch_up(self, driver: Driver) -> None:
        """Hand the driver all that has happened: outcomes, messages and timers."""
        held = self.held
        held.check()
        self._journal.collect()
        if held.settings.crash_point:
            await self._journal.report_results()
        if driver.reads_inbox_first and held.has_messages:
            await self._receive()
        await self._advance(driver)
        # The inbox is read before a timer fires: a signal that was sent in time beats its timeout.
        if held.has_messages or self._is_within(driver.due(), 0):
            now = self._storage.now()
            await self._receive(partial(_fire_timers, driver, now))
            _fire_timers(driver, now, now)
            await self._advance(driver)

    async def _advance(self, driver: Driver) -> None:
        await driver.advance()
        while self._journal.close_next():
            await driver.advance()

    def _is_within(self, time: int | None, milliseconds: int) -> bool:
        return time is not None and time <= self._storage.now() + milliseconds

    async def _receive(self, fire_until: Callable[[int], None] = lambda time: None) -> None:
        """Move the inbox into the log. Timers that were due before a message go ahead of it."""
        self.held.has_messages = False
        for position, record in await self._read_inbox():
            self.held.measure("queue", max(0, self._storage.now() - record.at) / 1000)
            fire_until(record.at - 1)
            self.held.received = position
            self._journal.record(self._received(record), position=position)

    async def _read_inbox(self) -> list[tuple[int, Record]]:
        held = self.held
        messages: list[tuple[int, Record]] = []
        while True:
            after = held.received + len(messages)
            page = await held.request(partial(self._storage.world.queue.inbox, held.run.uid, after))
            for message in page:
                if message.payload is None:
                    raise LeaseLost("Another worker has acknowledged a message.")
                messages.append((message.position, decode(message.payload)))
            if len(page) < MAX_BATCH:
                return messages

    async def _park(self, driver: Driver, due: int | None, has_work: bool) -> None:
        """Release the run. `has_work` means that the worker stops with calls ready to start."""
        await driver.before_release()
        parking, log = driver.parking(), self._log
        status = parking.status
        gate = self._journal.gate
        waits_at_gate = gate is not None and bool(gate.waiting)
        wake_at = earliest(due, driver.clean_up_due())
        if waits_at_gate:
            wake_at = earliest(wake_at, self._storage.now() + RECHECK_MS)
        is_cut_short = self._journal.is_yielding or (waits_at_gate and self.held.is_stopping)
        if parking.finished is None and (has_work or is_cut_short):
            has_work, wake_at = True, self._storage.now()
        self._suspicion.close()
        if gate is not None:
            log.label(BEGUN, "yes" if has_work and not gate.lacks_start else None)
        if has_work:
            status = Status.PENDING
            if log.is_dirty or log.has_new_labels or status != log.status:
                log.add(HandedBack())
        elif log.is_dirty:
            if status == Status.WAITING:
                log.add(Parked(due, parking.signals))
        elif status != log.status and parking.finished:
            log.add(Note(status))
        elif status != log.status:
            log.add(Parked(due, parking.signals))
        self.due = await log.release(status, wake_at)
        self.finished = parking.finished
        driver.released()

    async def _block(self, driver: Driver, reason: str, *, is_culprit: bool = False) -> None:
        run = self.held.run
        await self._journal.finish_running()
        self._suspicion.clear()
        messages: list[Record] = []
        with suppress(Corrupt):
            messages = [record for _, record in await self._read_inbox()]
        finished = await driver.end_while_blocked(messages)
        if finished is not None:
            await self._receive()
            self._log.add(finished)
            await self._park(driver, None, has_work=False)
            return

        blocked = None
        if run.status == Status.BLOCKED and not self._log.is_dirty:
            with suppress(Corrupt):
                blocked = await last_of(self._storage, run, Blocked)
        if blocked is None or blocked.reason != reason:
            blocked = self._add_blocked(reason, is_culprit)
        retry_at = None
        if not is_culprit:
            retry_at = self._retry_at(blocked.at)
        # The messages stay in the inbox. They count as seen, or the run would be due again at once.
        seen = max(run.inbox_length, self.held.received + len(messages))
        self.due = await self._log.release(Status.BLOCKED, retry_at, seen)

    async def _block_stuck(self, reason: str) -> None:
        """Block a run whose code was interrupted. Its open calls are cut off, as by a crash."""
        held = self.held
        held.stuck, held.is_lost = None, False
        try:
            self._add_blocked(reason, is_culprit=True)
            await self._log.release(Status.BLOCKED, None, held.run.acknowledged)
        except LeaseLost:
            held.stuck = reason
            raise

    def _add_blocked(self, reason: str, is_culprit: bool) -> Blocked:
        logger.warning("The run %r is blocked. %s", self.held.run.id, reason)
        self.held.measure("blocked", 1)
        if is_culprit:
            self._log.label(CULPRIT, "yes")
        blocked = Blocked(reason)
        self._log.add(blocked)
        return blocked

    def _retry_at(self, failing_since: int) -> int:
        """Return when to try again. Waiting as long as it has failed doubles the wait each time."""
        now = self._storage.now()
        least, most = BLOCKED_RETRY_MS
        return now + min(max(now - failing_since, least), most)


def _fire_timers(driver: Driver, now: int, until: int) -> None:
    while driver.fire(min(now, until)):
        pass


async def why_it_would_block(storage: Storage, run: Run, make_driver: DriverFactory) -> str | None:
    """Load a run with no lease, no write and no effect. Return why it would block, if it would."""
    never_granted = Claim(run, Lease(run.uid, 0))
    journal = Journal(HeldRun(storage, WorkerSettings("check", 0), never_granted, 0))
    driver = make_driver(journal)
    journal.on_record = driver.apply
    try:
        await driver.load()
        if not run.acknowledged:
            journal.apply(await started_of(storage, run))
    except (Diverged, Corrupt) as error:
        return describe(error)
    except WorldError:
        raise
    except Exception as error:
        return summarise(error)
    finally:
        await driver.close()
    return None
