"""The story of the documents, with OpenTelemetry's own SDK taking the spans and metrics."""

from collections import Counter, defaultdict

from harness import current_call
from harness.log.events import TurnStarted
from harness.models import Usage
from tests.simulation.stories.documents import Documents
from tests.simulation.trace import Promise

DURATION = "gen_ai.client.operation.duration"


class SeededIds:
    """An id generator for the SDK. The log has these ids, so a seed must decide them."""

    def __init__(self, rng):
        self._rng = rng

    def generate_span_id(self):
        return self._rng.getrandbits(63) + 1

    def generate_trace_id(self):
        return self._rng.getrandbits(127) + 1

    def is_trace_id_random(self):
        return False


class Observed(Documents):
    def __init__(self, *parts):
        # Every runtime in a process that has imported the SDK reports to it, so that is put off.
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider

        from harness.telemetry import Telemetry

        super().__init__(*parts)
        options = {"resource": Resource.get_empty(), "shutdown_on_exit": False}
        self._reader = InMemoryMetricReader()
        self._telemetry = Telemetry(
            tracer_provider=TracerProvider(id_generator=SeededIds(self.rng), **options),
            meter_provider=MeterProvider([self._reader], **options),
        )
        self._spans = set()
        self._traces = defaultdict(set)
        self._used = {}
        """What each model call that ended has used, by the value that it gave."""

    def worker_options(self):
        return {"telemetry": self._telemetry}

    def note_body(self, mark):
        from opentelemetry.trace import get_current_span

        span, call = get_current_span(), current_call()
        ids = span.get_span_context()
        what = f"attempt {call.attempt} at {call._call.id} of {call.run_id}"
        is_its_own = ids.is_valid and ids.span_id not in self._spans
        is_its_own = is_its_own and span.attributes.get("durable_world.attempt") == call.attempt
        self.require(is_its_own, Promise.SPANS, f"{what} has no span of its own")
        self._spans.add(ids.span_id)
        if call.attempt > 1:
            self.count("span after a takeover")
        # A worker that dies before its first commit leaves no trace for the next to go on with.
        if self._is_stored(call.run_id, mark):
            self._traces[ids.trace_id].add(mark)
            traces = sum(mark in turns for turns in self._traces.values())
            is_apart = traces == 1 and self._traces[ids.trace_id] == {mark}
            self.require(is_apart, Promise.SPANS, f"{what} is not in the one trace of {mark}")

    def _is_stored(self, id, mark):
        log = self.storage.logs[id]
        return any(isinstance(record, TurnStarted) and record.turn == mark for record in log)

    def usage(self, value):
        usage = Usage(self.rng.randint(1, 100), self.rng.randint(1, 100))
        self._used[value] = Counter(calls=1, input=usage.input_tokens, output=usage.output_tokens)
        return usage

    async def audit(self):
        """A worker can die between a call's end and its report, but then it stores no result."""
        await super().audit()
        stored = {mark for marks in self.storage.marks.values() for mark in marks}
        least = sum((used for value, used in self._used.items() if value in stored), Counter())
        most = sum(self._used.values(), Counter())
        measured = self._measured()
        detail = f"the metrics have {measured}, which is not from {least} to {most}"
        self.require(least <= measured <= most, Promise.METRICS, detail)

    def _measured(self):
        measured = Counter()
        [resource] = self._reader.get_metrics_data().resource_metrics
        for metric in resource.scope_metrics[0].metrics:
            for point in metric.data.data_points:
                if metric.name == "gen_ai.client.token.usage":
                    measured[point.attributes["gen_ai.token.type"]] += point.sum
                elif metric.name == DURATION and "error.type" not in point.attributes:
                    measured["calls"] += point.count
        return measured
