"""`durable-world drill`: crash an agent or a workflow at every boundary, and print the report."""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from typer import Argument, Exit, Option, confirm

from harness import Agent, Runtime, Workflow
from harness.cli.loading import import_source, load_app
from harness.cli.options import App, parse_pairs, run_until_sigterm
from harness.cli.terminal import progress_bars, say, warn
from harness.testing import crash_drill
from world import Invalid


def drill(
    app: App,
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="An agent's prompts, or a workflow's arguments."),
    ] = None,
    name: Annotated[str | None, Option(help="Which agent or workflow, if APP has several.")] = None,
    stand_in: Annotated[
        list[str] | None, Option(help="NAME=VALUE: that call only returns VALUE.")
    ] = None,
    setup: Annotated[
        str | None, Option(help="A file or module with stand_ins, observe or reset.")
    ] = None,
    signal: Annotated[
        list[str] | None, Option(help="NAME=VALUE, sent when it is waited for.")
    ] = None,
    approve: Annotated[
        bool | None, Option("--approve/--deny", help="The reply to approval requests.")
    ] = None,
    answer: Annotated[str | None, Option(help="The reply to questions.")] = None,
    context: Annotated[str, Option(help="The run's context, as JSON.")] = "null",
    timeout: Annotated[float, Option(help="Seconds for one run.")] = 120.0,
    yes: Annotated[bool, Option("--yes", help="Do not ask before starting.")] = False,
) -> None:
    """Crash an agent or a workflow at every boundary of every call, on a throwaway World.

    Its tools really run.
    """
    warn(
        "warning: Steps and tools really run, once or twice for every boundary of every call, "
        "unless they have a stand-in."
    )
    if not yes and sys.stdin.isatty():
        confirm("Go on?", abort=True, err=True)
    runtime = load_app(app)
    subject = _choose_subject(runtime, app, name)
    arguments: Sequence[object] = inputs or []
    if isinstance(subject, Workflow):
        arguments = [_parse_value(text) for text in inputs or ()]
    options = _load_setup(setup)
    constants = {call: _returning(value) for call, value in _named_values("--stand-in", stand_in)}
    options["stand_ins"] = options.get("stand_ins", {}) | constants
    with progress_bars() as show:
        drilling = crash_drill(
            subject,
            *arguments,
            context=_parse_value(context),
            app=runtime,
            signals=_named_values("--signal", signal),
            approve=approve,
            answer=answer,
            timeout=timeout,
            progress=partial(show, "crashes"),
            **options,
        )
        report = run_until_sigterm(drilling)
    say(str(report))
    if report.problems:
        raise Exit(1)


def _choose_subject(runtime: Runtime, app: str, name: str | None) -> Agent | Workflow[..., Any]:
    subjects = [each for each in runtime.definitions if isinstance(each, Agent | Workflow)]
    chosen = [each for each in subjects if name in (None, each.name)]
    if len(chosen) != 1:
        names = ", ".join(each.name for each in subjects) or "none"
        raise Invalid(f"Pick one agent or workflow with --name. {app} has: {names}.")
    return chosen[0]


def _load_setup(source: str | None) -> dict[str, Any]:
    """Return the arguments of `crash_drill` that the file or module of --setup defines."""
    if source is None:
        return {}
    defined = vars(import_source(source))
    found = {name: defined[name] for name in defined.keys() & {"stand_ins", "observe", "reset"}}
    if not found or not isinstance(found.get("stand_ins", {}), dict):
        raise Invalid(
            f"{source} must define a dict named stand_ins, or a function named observe or reset."
        )
    return found


def _named_values(option: str, texts: list[str] | None) -> list[tuple[str, object]]:
    return [(name, _parse_value(text)) for name, text in parse_pairs(option, texts)]


def _parse_value(text: str) -> object:
    """Return the value of JSON text. Any other text is a string."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _returning(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value
