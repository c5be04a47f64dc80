"""The crash drill: the same work once for each boundary of each call, with its worker killed there."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, get_args

from harness.agents.agent import Agent
from harness.agents.approvals import ApprovalRequest
from harness.durations import Duration, positive_seconds
from harness.engine.calls import invoke
from harness.engine.held_run import Boundary
from harness.entities.definition import Entity
from harness.runs.storage import random_id
from harness.runtime import Runtime
from harness.testing.drill_report import Crash, DrillReport, brief
from harness.testing.remembering import ModelMemory
from harness.testing.stand_ins import StandIns
from harness.testing.trial import Plan, Trial
from harness.testing.witness import Point, Witness
from harness.workflows.definition import Workflow
from world import Invalid


async def crash_drill(
    subject: Agent | Workflow[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    context: object = None,
    app: Runtime | None = None,
    stand_ins: Mapping[str, Callable[..., Any]] | None = None,
    observe: Callable[[], object] | None = None,
    reset: Callable[[], object] | None = None,
    signals: Mapping[str, object] | Iterable[tuple[str, object]] = (),
    approve: bool | Callable[[ApprovalRequest], bool] | None = None,
    answer: str | Callable[[ApprovalRequest], str] | None = None,
    timeout: Duration = 120.0,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> DrillReport:
    """Run an agent on prompts, or a workflow on arguments, crashing it at every boundary of every
    call in turn.

    Each run has a memory World of its own. Steps and tools REALLY RUN, in every run, unless they
    have a stand-in. A model is sent each distinct request once. Raises `Invalid` if the work does
    not complete even with no crash.

    app        A Runtime whose `deps=`, other agents, workflows and entities the work needs. Its World is not opened.
    stand_ins  Functions that run instead of steps and tools, by name. They get the arguments by name.
    observe    Returns the outside state that calls change. A call that is run again must leave it equal.
    reset      Puts that state back, before each run.
    signals    Names and values. Each is sent once, when a workflow waits for it. Other waits time out at once.
    approve, answer  The reply to each approval request and each question, or a function of the request.
    timeout    For one run, in real time.
    """
    if not isinstance(subject, Agent | Workflow):
        raise Invalid(f"crash_drill() takes an Agent or a @workflow function, not {subject!r}.")
    if isinstance(subject, Agent) and (kwargs or not args):
        raise Invalid(
            f"The drill of the agent {subject.name!r} takes one prompt or more, and no kwargs=."
        )
    if not isinstance(app, Runtime | None):
        raise Invalid(f"app= takes a Runtime, not {app!r}.")
    if not (isinstance(approve, bool | None) or callable(approve)):
        raise Invalid(f"approve= takes True, False or a function of the request, not {approve!r}.")
    limit, memory = positive_seconds("timeout=", timeout), ModelMemory()
    given = dict.fromkeys([subject, *(app.definitions if app else ())])
    doubles = StandIns(
        stand_ins or {}, [each for each in given if isinstance(each, Agent)], context
    )
    definitions = [
        doubles.for_agent(each, memory) if isinstance(each, Agent) else each
        for each in given
        if isinstance(each, Agent | Workflow | Entity)
    ]
    sent = list(signals.items() if isinstance(signals, Mapping) else signals)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(memory.pool.close)
        deps = None
        if app is not None and (make := app.deps) is not None:
            deps = await stack.enter_async_context(
                make if isinstance(make, AbstractAsyncContextManager) else make()
            )
        plan = Plan(
            subject,
            args,
            kwargs or {},
            context,
            definitions,
            deps,
            sent,
            approve,
            answer,
            limit,
            random_id(),
        )

        async def run(target: Point | None) -> Trial:
            if reset is not None:
                await invoke(reset)
            await (trial := Trial(plan, Witness(target, doubles, observe))).run()
            return trial

        calm = await run(None)
        if calm.ending.status != "completed":
            raise Invalid(
                f"There is nothing to drill: even with no crash, {subject.name!r} is {calm.ending}"
            )
        control, points, trials = (
            await run(None),
            _in_order(calm.witness.points),
            dict[Point, Trial](),
        )
        for point in points:
            trials[point] = await run(point)
            progress(len(trials), len(points))
    return _report(calm, control, trials, memory.requests_sent, is_observed=observe is not None)


def _in_order(points: Sequence[Point]) -> list[Point]:
    """By call, though parallel calls reach their boundaries interleaved."""
    calls = list(dict.fromkeys(point.call for point in points))
    return sorted(
        points,
        key=lambda point: (calls.index(point.call), get_args(Boundary).index(point.boundary)),
    )


def _report(
    calm: Trial,
    control: Trial,
    trials: Mapping[Point, Trial],
    model_calls: int,
    *,
    is_observed: bool,
) -> DrillReport:
    is_stable = not control.ending.differs_from(calm.ending)
    crashes: list[Crash] = []
    harms: dict[str, str] = {}
    problems: list[str] = []
    for point, trial in trials.items():
        repeats, changed = trial.witness.repeats, trial.ending.differs_from(calm.ending)
        twice, doubts = (
            tuple(each.call.name for each in repeats),
            (trial.possibly_ran - calm.possibly_ran).elements(),
        )
        was_reached = point in trial.witness.points
        crash = Crash(
            point.call,
            point.boundary,
            was_reached,
            twice,
            tuple(doubts),
            str(trial.ending),
            changed,
        )
        crashes.append(crash)
        for call, harm in repeats:
            if harm is not None:
                why = (
                    'is marked "safe"'
                    if call.policy.replay == "safe"
                    else "has a verify= that said NotRun()"
                )
                harms.setdefault(call.name, f"{call.name} {why}, but when it ran again it {harm}.")
        is_explained = crash.possibly_ran or not is_stable or any(each.harm for each in repeats)
        if trial.ending.status in ("blocked", "stuck") or (changed and not is_explained):
            where = f"{point.call}, {point.boundary.replace('_', ' ')}"
            problems.append(f"With a crash at {where}, the outcome is {brief(crash.outcome, 400)}")
    notes = []
    repeated = {
        call.name
        for trial in trials.values()
        for call, _ in trial.witness.repeats
        if call.kind != "model"
    }
    if not is_observed and (unjudged := sorted(repeated - harms.keys())):
        notes.append(
            f"These ran twice: {', '.join(unjudged)}. Make sure that is harmless, or let observe= "
            "check it."
        )
    if not is_stable:
        notes.append(
            "Two runs with no crash had different outcomes, so `changed` says little. Give reset=."
        )
    return DrillReport(str(calm.ending), crashes, [*harms.values(), *problems], notes, model_calls)
