"""A run's log as a person reads it."""

from collections.abc import Iterator, Sequence

from harness.agent import responses
from harness.agents.model_calls import is_model_call, tool_call_ids
from harness.cli.terminal import one_line, table
from harness.durations import moment
from harness.log import events
from harness.log.codec import Packed, unpack
from harness.log.reader import Entry
from harness.models import Message, ToolCall
from harness.runs.views import arguments_of

_WIDTH = 160
_OBJECTS = (["$object"], ["$instance"])
_ALARMING = "bold yellow"


def print_timeline(entries: Sequence[Entry]) -> None:
    table(list(_Timeline().rows(entries)))


class _Timeline:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._tool_calls: dict[str, ToolCall] = {}

    def rows(self, entries: Sequence[Entry]) -> Iterator[tuple[Sequence[str], str]]:
        for seq, _, record in entries:
            what, detail, style = self._describe(record)
            yield (str(seq), _clock(record.at), what, detail), style

    def _describe(self, record: events.Record) -> tuple[str, str, str]:
        match record:
            case events.Claimed(takeover=True):
                return (
                    "TAKEOVER",
                    f"by {record.worker}; the last worker stopped without releasing the run",
                    _ALARMING,
                )
            case events.Claimed():
                return "claimed", f"by {record.worker}", "dim"
            case events.Started():
                args, kwargs = arguments_of(record) or ([], {})
                return "started", _cut(", ".join([*map(_repr, args), *_keywords(kwargs)])), ""
            case events.Intent():
                return "intent", self._intent(record), "cyan"
            case events.Outcome():
                return self._outcome(record)
            case events.Parked():
                waits = [f"for the signal {name!r}" for name in record.signals]
                until = [] if record.until is None else [f"until {_date(record.until)}"]
                return "parked", " or ".join(waits + until), "dim"
            case events.Signal():
                return "signal", f"{record.name} {_value(record.value)}", "bold"
            case events.Input():
                if record.text is None:
                    return (
                        ("merge asked", record.merge[0], "bold")
                        if record.merge
                        else ("compaction asked", "", "bold")
                    )
                notes = [f" [{len(record.images)} images]"] if record.images else []
                notes += [f" [not before {_date(record.not_before)}]"] if record.not_before else []
                return "user", _cut(unpack(record.text)) + "".join(notes), "bold"
            case events.ApprovalRequested():
                return "ASKS", f"{record.tool} {_value(record.arguments)} [{record.id}]", _ALARMING
            case events.Answered():
                parts = record.by and f"by {record.by}", unpack(record.text)
                return record.verdict, _cut(": ".join(filter(None, parts))), "bold"
            case events.Delegated():
                return "sub-tasks", _cut(", ".join(unpack(record.tasks))), "cyan"
            case events.Replied():
                return f"child {record.status}", _cut(record.message) or _value(record.value), ""
            case events.Verified():
                return (
                    "verified",
                    f"{self._names.get(record.call, '')}: {record.verdict.replace('_', ' ')}",
                    "bold",
                )
            case events.Command():
                name = (
                    record.value[1]
                    if isinstance(record.value, list) and record.value[:1] in _OBJECTS
                    else ""
                )
                return "command", f"{name} {_value(record.value)}".strip(), "bold"
            case events.Decided(error=""):
                made = enumerate(record.events or (), record.seq - len(record.events or ()) + 1)
                return (
                    "events",
                    "; ".join(f"#{seq} {name} {_value(fields)}" for seq, (name, _, fields) in made)
                    or "none",
                    "green",
                )
            case events.Decided():
                return "refused", _cut(f"{record.error}: {record.message}"), "red"
            case events.Projected():
                return "projected", f"{record.name}, up to {record.seq}", "dim"
            case events.ProjectionFailed():
                return (
                    "PROJECTION FAILS",
                    f"{record.name}: {_cut(record.error)} (retry at {_date(record.retry_at)})",
                    "red",
                )
            case events.Seeded():
                return "seeded", f"{len(unpack(record.files)['entries'])} files and folders", ""
            case events.Ticked():
                return "tick", _date(record.tick), ""
            case events.Note():
                return "note", record.text, "dim"
            case events.Blocked():
                return "BLOCKED", record.reason, "bold red"
            case events.Moved():
                return "moved", f"to {record.to}", "bold"
            case events.Checked(error=""):
                return "checked", record.input, "dim"
            case events.Checked():
                return "PASSED OVER", _cut(f"{record.input}: {record.error}"), _ALARMING
            case events.Patched():
                return "patched", record.name, ""
            case events.Finished(error=""):
                return record.status, _value(record.value), "bold green"
            case events.Finished():
                return record.status, f"{record.error}: {record.message}", "bold red"
            case events.TurnEnded():
                return (
                    f"turn {record.status}",
                    record.message,
                    "bold red" if record.error else "green",
                )
        return record.type.replace("_", " "), "", "dim"

    def _intent(self, intent: events.Intent) -> str:
        self._names[intent.call] = intent.name
        if intent.kind == "model":
            call = f"model {intent.name}"
        elif intent.call in self._tool_calls:
            call = f"{intent.name} {self._tool_calls[intent.call].arguments}"
        else:
            call = f"{intent.name}({', '.join(_keywords(arguments_of(intent) or {}))})"
        notes = [intent.replay] if intent.kind != "model" else []
        notes += [f"attempt {intent.attempt}"] if intent.attempt > 1 else []
        return _cut(call) + (f" [{', '.join(notes)}]" if notes else "")

    def _outcome(self, outcome: events.Outcome) -> tuple[str, str, str]:
        name = self._names.get(outcome.call, outcome.call.partition(":")[0])
        match outcome:
            case events.Result() if is_model_call(outcome.call):
                return "result", self._response(outcome), ""
            case events.Result() if outcome.call.startswith("summary:"):
                summary = Message("assistant", responses.from_log(outcome.value).parts)
                return "result", f"summary: {_cut(summary.text)}", ""
            case events.Result(value={"text": text}) if outcome.call.startswith(("tool:", "merge")):
                changed = unpack(outcome.value).get("files", {}).get("entries", ())
                return (
                    "result",
                    f"{name}: {_value(text)}"
                    + (f" [{_cut(', '.join(changed))}]" if changed else ""),
                    "",
                )
            case events.Result():
                return "result", f"{name}: {_value(outcome.value)}", ""
            case events.Abandoned() if outcome.call.startswith(("model:", "summary:")):
                return "stopped", name, "dim"
            case events.Failure():
                retry = "" if outcome.retry_at is None else f" (retry at {_date(outcome.retry_at)})"
                return "failure", _cut(f"{name}: {outcome.error}: {outcome.message}") + retry, "red"
            case events.Uncertain():
                return "POSSIBLY RAN", f"{name}: {outcome.reason}", _ALARMING
        return "POSSIBLY RAN", f"{name}: it was cancelled after its intent was stored", _ALARMING

    def _response(self, result: events.Result) -> str:
        message = Message("assistant", responses.from_log(result.value).parts)
        self._tool_calls = tool_call_ids(result.call, message)
        self._names.update((id, call.name) for id, call in self._tool_calls.items())
        said = [_cut(message.text)] if message.text else []
        return "model: " + " ".join(said + [f"→ {call.name}" for call in message.tool_calls])


def _keywords(values: dict[str, object]) -> list[str]:
    return [f"{name}={_repr(value)}" for name, value in values.items()]


def _repr(value: object) -> str:
    try:
        return repr(value)
    except ValueError:
        return "(a number too long to print)"


def _value(value: Packed) -> str:
    return _cut(_repr(unpack(value)))


def _cut(text: str) -> str:
    return one_line(text, _WIDTH)


def _clock(milliseconds: int) -> str:
    return moment(milliseconds).astimezone().time().isoformat("milliseconds")


def _date(milliseconds: int) -> str:
    return moment(min(milliseconds, 2 * 10**14)).astimezone().isoformat(" ", "seconds")
