"""`durable-world drill`: crash an agent or a workflow at every boundary, and print what that did."""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from harness.agents.agent import Agent
from harness.cli.loading import _import, load_app
from harness.cli.options import App, EnvFile, cli, execute
from harness.cli.terminal import progress_bars, say
from harness.runtime import Runtime
from harness.testing import DrillReport, crash_drill
from harness.workflows.definition import Workflow
from world import Invalid

WARNING = (
    "Steps and tools really run, once or twice for every boundary of every call, unless they "
    "have a stand-in."
)


@cli.command()
def drill(
    app: App,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT]...", help="An agent's prompts, or a workflow's arguments."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Which agent or workflow, if APP has several.")
    ] = None,
    stand_in: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE: that call only returns VALUE.")
    ] = None,
    setup: Annotated[
        str | None, typer.Option(help="A file or module with stand_ins, observe or reset.")
    ] = None,
    signal: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE, sent when it is waited for.")
    ] = None,
    approve: Annotated[
        bool | None, typer.Option("--approve/--deny", help="The reply to approval requests.")
    ] = None,
    answer: Annotated[str | None, typer.Option(help="The reply to questions.")] = None,
    context: Annotated[str, typer.Option(help="The run's context, as JSON.")] = "null",
    timeout: Annotated[float, typer.Option(help="Seconds for one run.")] = 120.0,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before starting.")] = False,
    env_file: EnvFile = None,
) -> None:
    """Crash an agent or a workflow at every boundary of every call, on a throwaway World.

    Its tools really run.
    """
    say(f"warning: {WARNING}", "yellow", aside=True)
    if not yes and sys.stdin.isatty():
        typer.confirm("Go on?", abort=True, err=True)
    reports: list[DrillReport] = []

    async def command() -> None:
        runtime = load_app(app)
        subject, options = _choose(runtime, app, name), _setup(setup)
        constants = {name: _returning(value) for name, value in _pairs("--stand-in", stand_in)}
        options["stand_ins"] = {**options.get("stand_ins", {}), **constants}
        with progress_bars() as show:
            report = await crash_drill(
                subject,
                *(text if isinstance(subject, Agent) else _value(text) for text in inputs or ()),
                context=_value(context),
                app=runtime,
                signals=_pairs("--signal", signal),
                approve=approve,
                answer=answer,
                timeout=timeout,
                progress=partial(show, "crashes"),
                **options,
            )
        reports.append(report)

    execute(command)
    say(str(reports[0]))
    if reports[0].problems:
        raise typer.Exit(1)


def _choose(runtime: Runtime, app: str, name: str | None) -> Agent | Workflow[..., Any]:
    subjects = [each for each in runtime.definitions if isinstance(each, Agent | Workflow)]
    if len(chosen := [each for each in subjects if name in (None, each.name)]) != 1:
        names = ", ".join(each.name for each in subjects) or "none"
        raise Invalid(f"Pick one agent or workflow with --name. {app} has: {names}.")
    return chosen[0]


def _setup(source: str | None) -> dict[str, Any]:
    if source is None:
        return {}
    found = {
        name: value
        for name, value in vars(_import(source)).items()
        if name in ("stand_ins", "observe", "reset")
    }
    if not found or not isinstance(found.get("stand_ins", {}), dict):
        raise Invalid(
            f"{source} must define a dict named stand_ins, or a function named observe or reset."
        )
    return found


def _pairs(option: str, texts: list[str] | None) -> list[tuple[str, object]]:
    for text in texts or ():
        if "=" not in text:
            raise Invalid(f"{option} takes NAME=VALUE, not {text!r}.")
    return [
        (name, _value(value)) for name, _, value in (text.partition("=") for text in texts or ())
    ]


def _value(text: str) -> object:
    """What is not JSON is a string."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _returning(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value
