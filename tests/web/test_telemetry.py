import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from harness import Agent, step, tool, wait_for_signal, workflow
from harness.telemetry import Telemetry
from harness.testing import ScriptedModel, call
from tests.support.agents import said
from tests.support.waiting import forever, logged, reaches


class Observed:
    def __init__(self, **options):
        self.exporter, self._reader, tracers = (
            InMemorySpanExporter(),
            InMemoryMetricReader(),
            TracerProvider(),
        )
        tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.telemetry = Telemetry(
            tracer_provider=tracers, meter_provider=MeterProvider([self._reader]), **options
        )

    def metrics(self):
        found = self._reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        return {each.name: each.data.data_points[0] for each in found}


@pytest.mark.parametrize("content", [False, True])
async def test_a_turn_is_one_trace_across_a_crash(runtime, content):
    model = ScriptedModel(call("hang", why="secret"), "secret reply", "second")
    agent = Agent("a", model=model, tools=[tool(name="hang")(lambda why: forever())])
    first, second = Observed(content=content), Observed(content=content)
    async with runtime(agent, telemetry=first.telemetry) as running:
        turn = await (session := await running.session(agent)).send("secret")
        await logged(session, "intent", 2)
        before = first.exporter.get_finished_spans()
    async with runtime(agent, telemetry=second.telemetry):
        await turn.result(30)
        spans = [*before, *second.exporter.get_finished_spans()]
        await said(session, "next")
    assert [span.name for span in spans] == [
        "chat scripted",
        "execute_tool hang",
        "chat scripted",
        "invoke_agent a",
    ]
    assert len({span.context.trace_id for span in spans}) == 1
    assert second.exporter.get_finished_spans()[-1].context.trace_id != spans[0].context.trace_id
    assert (
        spans[1].attributes["error.type"],
        spans[0].attributes["gen_ai.usage.input_tokens"],
    ) == ("possibly_ran", 1)
    assert ("secret" in "".join(span.to_json() for span in spans)) == content
    measured = second.metrics()
    assert (
        measured["durable_world.takeovers"].value,
        measured["durable_world.queue.delay"].count,
    ) == (1, 1)
    assert measured["durable_world.commit.duration"].count > 2


async def test_replay_makes_no_span_and_a_blocked_run_is_counted_and_logged(runtime, caplog):
    def version(name):
        @workflow
        async def main():
            for _ in range(3):
                await step(name=name)(lambda: None)()
                await wait_for_signal("go")

        return main

    observed = Observed()
    async with runtime(version("old"), telemetry=observed.telemetry) as running:
        await logged(run := await running.start("main", id="r"), "parked")
        await run.signal("go")
        await logged(run, "parked", 2)
    async with runtime(version("new"), telemetry=observed.telemetry):
        await run.signal("go")
        await reaches(run, "blocked")
    spans = observed.exporter.get_finished_spans()
    assert (
        [span.name for span in spans].count("step old"),
        len({span.context.trace_id for span in spans}),
    ) == (2, 1)
    assert (observed.metrics()["durable_world.runs.blocked"].value, caplog.records[-1].run_id) == (
        1,
        "r",
    )
