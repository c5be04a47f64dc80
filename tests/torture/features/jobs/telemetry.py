"""A turn with telemetry on. Its spans and measurements go into the record of effects at once."""

from opentelemetry import metrics, trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from harness import Agent, tool
from harness.telemetry import Telemetry
from tests.support.processes import note
from tests.torture.features.effects import charge
from tests.torture.features.kind import Kind
from tests.torture.features.shop import Cashier
from tests.torture.features.verdict import judge_charge, noted

MODEL_CALLS = 2
JOB = "gen_ai.conversation.id"


class CountingCashier(Cashier):
    async def respond(self, request, on_text):
        try:
            return await super().respond(request, on_text)
        finally:
            note("model ended", job=request.messages[0].text)


class NotingProcessor(SpanProcessor):
    def on_end(self, span):
        # The span of a whole turn may be one whose ids were never stored.
        if "durable_world.attempt" in span.attributes:
            note("span", job=span.attributes[JOB], trace=span.context.trace_id)


class NotingMeters(metrics.NoOpMeterProvider):
    """The SDK's meters keep their sums in memory, where a kill would lose them."""

    def get_meter(self, name, *args, **kwargs):
        return NotingMeter(name)


class NotingMeter(metrics.NoOpMeter):
    def create_histogram(self, name, *args, **kwargs):
        if name == "gen_ai.client.operation.duration":
            return NotingHistogram(name)
        return super().create_histogram(name, *args, **kwargs)


class NotingHistogram(metrics.NoOpHistogram):
    def record(self, amount, attributes=None, context=None):
        note("duration", job=trace.get_current_span().attributes[JOB], seconds=amount)


class Traced(Kind):
    def definitions(self):
        return [Agent("traced", model=CountingCashier(), tools=[tool(charge)])]

    def runtime_options(self):
        tracers = TracerProvider()
        tracers.add_span_processor(NotingProcessor())
        return {"telemetry": Telemetry(tracer_provider=tracers, meter_provider=NotingMeters())}

    async def do(self, client, job):
        return await client.ask("traced", job)

    def judge(self, job, effects, outcome):
        measured = len(noted(effects, "duration", "seconds"))
        ended = len(noted(effects, "model ended", "job"))
        return judge_charge(effects, outcome) | {
            "not one trace": len(set(noted(effects, "span", "trace"))) != 1,
            "model calls miscounted": not MODEL_CALLS <= measured <= ended,
        }
