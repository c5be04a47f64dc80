"""`Schedule`: a run that sleeps until each tick of a cron expression.

One worker holds it at a time, and what a tick starts has the tick in its id or key. So a tick
counts once, however many workers run and wherever they die.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from harness.agent.agent import Agent
from harness.agent.content import pack_message
from harness.client.messages import first_digest, new_message, pack_input, send
from harness.client.views import moment
from harness.host import Host, logger
from harness.kin import effects
from harness.kin.labels import checked_labels, own_labels
from harness.log.classes import Classes
from harness.log.events import Input, Record, Scheduled, Started, Ticked
from harness.log.patience import FOREVER, patiently
from harness.replay.folding import Fold, FoldedProgram
from harness.replay.journal import Journal
from harness.replay.program import Definition, Program, Rest, stored_name
from harness.replay.workflows import Arguments, Workflow
from harness.status import Status
from world import Invalid, NewRun, NotFound, Run, check_name

_TICKS_AT_ONCE = 100


class Schedule(Definition):
    """Pass it to `Runtime`.

    At each tick it starts the workflow with `args`, or sends the agent one message.

    The message goes to the session `session`, or else to a new one each time. Of the ticks that
    pass while no worker runs, the latest fires when one starts; with `catch_up`, all do.
    """

    kind = "schedule"

    def __init__(
        self,
        name: str,
        cron: str,
        target: Agent | Workflow[..., Any],
        *args: Any,
        timezone: str = "UTC",
        session: str | None = None,
        catch_up: bool = False,
        context: object = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        from cronsim import CronSim, CronSimError

        self.name, self.cron, self.timezone, self.catch_up = name, cron, timezone, catch_up
        self._id = stored_name(self.kind, name)
        try:
            _zone(timezone)
        except (KeyError, ValueError, TypeError, OSError):
            raise Invalid(
                f"There is no time zone {timezone!r}. Use a name such as Europe/Oslo."
            ) from None
        try:
            next(CronSim(cron, datetime.now(UTC)))
        except (CronSimError, StopIteration, AttributeError) as error:
            raise Invalid(
                f"{cron!r} is not a cron expression that comes due, such as '0 9 * * MON'. {error}"
            ) from None
        self._arguments: Arguments | None
        if isinstance(target, Workflow) and session is None:
            self._arguments, self._text = target.pack_arguments(args, {}), None
        elif isinstance(target, Agent) and len(args) == 1:
            self._arguments, self._text = None, pack_message(args[0], ())[0]
        else:
            raise Invalid(
                "A Schedule takes a workflow and its arguments, or an agent, one message and "
                "maybe session=."
            )
        if session is not None:
            check_name("session's id", session)
        self._target, self._session = stored_name(target.kind, target.name), session
        self._context, self._labels = pack_input("The context", context), checked_labels(labels)

    def program(self, journal: Journal) -> Program:
        return _ScheduleProgram(journal, self)

    async def prepare(self, host: Host) -> None:
        message = new_message(host, Started.type, Started(host.ids(), None), None)
        new = NewRun(self._id, self._id, Status.PENDING.value, {}, message)
        run = (await patiently(partial(host.world.runs.create, new))).run
        # As a message, so that workers with older code tick by this expression too.
        await send(host, run, host.ids(), Scheduled(self.cron, self.timezone), None)

    async def fire(self, host: Host, tick: int) -> None:
        key = f"{self.name}@{moment(tick):%Y-%m-%dT%H:%M:%SZ}"
        started = Started(host.ids(), self._context, self._arguments and self._arguments.stored)
        status = Status.PENDING if self._text is None else Status.IDLE
        content = (
            self._context if self._arguments is None else [self._context, self._arguments.plain]
        )
        message = new_message(host, Started.type, started, content)
        new = NewRun(self._session or key, self._target, status.value, self._labels, message)
        run: Run = (await patiently(partial(host.world.runs.create, new), FOREVER)).run
        if not run.definition.endswith(self._target):
            logger.error(
                "The schedule %r skips a tick: the id %r belongs to a %s.",
                self.name,
                run.id,
                run.definition,
            )
        elif self._labels and own_labels(run.labels) != self._labels:
            logger.error(
                "The schedule %r skips a tick: the id %r was used with other labels.",
                self.name,
                run.id,
            )
        elif self._context is not None and await first_digest(host, run, FOREVER) != message.digest:
            logger.error(
                "The schedule %r skips a tick: the id %r was used with another context.",
                self.name,
                run.id,
            )
        elif self._text is not None:
            try:
                await effects.post(host, run, key, Input(key, self._text))
            except NotFound:
                await self.fire(host, tick)


def ticks(cron: str, timezone: str, start: int, *, backwards: bool = False) -> Iterator[int]:
    """Those after `start`, or those up to it, nearest first."""
    from cronsim import CronSim

    origin = moment(start // 1000 * 1000 + 1000 * backwards).astimezone(_zone(timezone))
    return (round(tick.timestamp() * 1000) for tick in CronSim(cron, origin, reverse=backwards))


def _zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)


@dataclass(slots=True)
class _State:
    cron: str = ""
    timezone: str = ""
    since: int = 0
    """No tick up to this time is still to fire."""


class _Fold(Fold[_State]):
    version = "schedule 1"
    classes = Classes(_State)

    def initial(self) -> _State:
        return _State()

    def apply(self, state: _State, record: Record) -> None:
        if isinstance(record, Scheduled) and (record.cron, record.timezone) != (
            state.cron,
            state.timezone,
        ):
            state.cron, state.timezone, state.since = record.cron, record.timezone, record.at
        elif isinstance(record, Ticked):
            state.since = record.tick


class _ScheduleProgram(FoldedProgram[_State]):
    def __init__(self, journal: Journal, schedule: Schedule) -> None:
        super().__init__(journal, _Fold())
        self._schedule = schedule

    async def advance(self) -> None:
        schedule, host = self._schedule, self.tenure.host
        for _ in range(_TICKS_AT_ONCE):
            if (tick := self.due()) is None or tick > host.now():
                break
            if not schedule.catch_up:
                tick = max(
                    tick,
                    next(ticks(self.state.cron, self.state.timezone, host.now(), backwards=True)),
                )
            await schedule.fire(host, tick)
            self.journal.record(Ticked(tick))
        self.snapshot_if_due()

    def rest(self) -> Rest:
        return Rest(Status.WAITING)

    def due(self) -> int | None:
        return (
            next(ticks(self.state.cron, self.state.timezone, self.state.since), None)
            if self.state.cron
            else None
        )
