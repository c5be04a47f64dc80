"""OpenTelemetry spans, by the GenAI conventions, and metrics.

This module is imported only if they are wanted.

A span is made only where a body really runs, so a replay makes none. A turn's first span has its
ids in the log, and whichever worker goes on with the turn hangs its spans from that.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from harness.log.codec import unpack
from harness.log.events import Failure, Finished, Intent, Outcome, Result, Traced, TurnEnded
from world import Invalid

try:
    from opentelemetry import metrics, trace
    from opentelemetry.context import Context
except ModuleNotFoundError:
    raise Invalid("Telemetry needs its extra: pip install 'durable-world[otel]'") from None

if TYPE_CHECKING:
    from harness.replay.calls import Call
    from harness.replay.journal import Journal


class Telemetry:
    """For `Runtime(telemetry=...)`.

    The providers default to the global ones. `content` adds prompts and results.
    """

    def __init__(
        self, *, tracer_provider: Any = None, meter_provider: Any = None, content: bool = False
    ) -> None:
        self._content = content
        self._tracer = trace.get_tracer("durable_world", tracer_provider=tracer_provider)
        meter = metrics.get_meter("durable_world", meter_provider=meter_provider)
        seconds = [0.001, 0.005, 0.02, 0.1, 0.5, 2.0, 10.0, 60.0]
        self._meters: dict[str, Callable[..., None]] = {
            "queue": meter.create_histogram(
                "durable_world.queue.delay", "s", explicit_bucket_boundaries_advisory=seconds
            ).record,
            "commit": meter.create_histogram(
                "durable_world.commit.duration", "s", explicit_bucket_boundaries_advisory=seconds
            ).record,
            "takeover": meter.create_counter("durable_world.takeovers").add,
            "blocked": meter.create_counter("durable_world.runs.blocked").add,
            "tokens": meter.create_histogram("gen_ai.client.token.usage", "{token}").record,
        }

    def _measure(self, what: str, amount: float, definition: str, **attributes: str) -> None:
        self._meters[what](amount, {"durable_world.definition": definition, **attributes})

    def _spans(self, journal: "Journal") -> "Spans":
        return Spans(self, journal)


class Spans:
    """Those of one run under one lease."""

    def __init__(self, telemetry: Telemetry, journal: "Journal") -> None:
        self._telemetry, self._journal, self._run = telemetry, journal, journal.tenure.run
        self._root: trace.Span | None = None

    def begin(self) -> None:
        """Ahead of a call's intent, so that the ids are stored with it."""
        if self._root is not None:
            return
        kind, _, name = self._run.definition.partition(":")
        parent, stored = Context(), self._journal.trace
        if stored is not None:
            ids = trace.SpanContext(
                int(stored[0], 16), int(stored[1], 16), True, trace.TraceFlags(int(stored[2], 16))
            )
            parent = trace.set_span_in_context(trace.NonRecordingSpan(ids), parent)
        attributes = {
            "gen_ai.operation.name": f"invoke_{kind}",
            f"gen_ai.{kind}.name": name,
            "gen_ai.conversation.id": self._run.id,
        }
        self._root = self._telemetry._tracer.start_span(
            f"invoke_{kind} {name}", parent, attributes=attributes
        )
        if stored is None and (ids := self._root.get_span_context()).is_valid:
            self._journal.record(
                Traced([f"{ids.trace_id:032x}", f"{ids.span_id:016x}", f"{ids.trace_flags:02x}"])
            )

    @contextmanager
    def attempt(
        self, call: "Call", intent: Intent, *, is_past: bool = False
    ) -> Iterator[Callable[[Outcome | None], None]]:
        """`is_past` is for an attempt whose worker died in it, with its span."""
        attributes: dict[str, Any] = {
            "gen_ai.conversation.id": self._run.id,
            "durable_world.attempt": intent.attempt,
        }
        if call.kind == "model":
            provider, _, model = (
                call.name.rpartition("/") if "/" not in call.name else call.name.partition("/")
            )
            name, kind = f"chat {model}", trace.SpanKind.CLIENT
            attributes |= {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
            attributes["gen_ai.provider.name"] = provider.removesuffix("-chat") or "custom"
        else:
            name, kind = (
                f"{'execute_tool' if call.kind == 'tool' else call.kind} {call.name}",
                trace.SpanKind.INTERNAL,
            )
            if call.kind == "tool":
                attributes |= {
                    "gen_ai.operation.name": "execute_tool",
                    "gen_ai.tool.name": call.name,
                    "gen_ai.tool.call.id": call.id,
                }
        parent = trace.set_span_in_context(self._root or trace.INVALID_SPAN, Context())
        began = intent.at * 10**6 if is_past else time.time_ns()
        span = self._telemetry._tracer.start_span(name, parent, kind, attributes, start_time=began)
        with trace.use_span(
            span, end_on_exit=True, record_exception=False, set_status_on_exception=False
        ):
            yield lambda outcome: self._describe(span, call, outcome)

    def end(self, record: TurnEnded | Finished | None = None) -> None:
        root, self._root = self._root, None
        if root is not None:
            if record is not None and record.error:
                self._fail(root, record.error, record.message)
            root.end()

    def _describe(self, span: trace.Span, call: "Call", outcome: Outcome | None) -> None:
        content = self._telemetry._content
        if content and call.shown is not None:
            span.set_attribute(
                "gen_ai.input.messages" if call.kind == "model" else "gen_ai.tool.call.arguments",
                call.shown(),
            )
        if isinstance(outcome, Failure):
            self._fail(span, outcome.error, outcome.message)
        elif not isinstance(outcome, Result):
            self._fail(span, "not_run" if outcome is None else outcome.type, "")
        elif call.kind == "model" and isinstance(outcome.value, dict) and "usage" in outcome.value:
            for side in ("input", "output"):
                span.set_attribute(
                    f"gen_ai.usage.{side}_tokens",
                    count := outcome.value["usage"].get(f"{side}_tokens", 0),
                )
                self._telemetry._measure(
                    "tokens", count, self._run.definition, **{"gen_ai.token.type": side}
                )
            if content:
                parts = [
                    {"type": "text", "content": each["text"]}
                    for each in unpack(outcome.value["parts"])
                    if "text" in each
                ]
                span.set_attribute(
                    "gen_ai.output.messages", json.dumps([{"role": "assistant", "parts": parts}])
                )
        elif content:
            span.set_attribute("gen_ai.tool.call.result", json.dumps(outcome.value))

    def _fail(self, span: trace.Span, kind: str, message: str) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(trace.StatusCode.ERROR, message if self._telemetry._content else None)
