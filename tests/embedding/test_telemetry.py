"""Spans, through the real SDK."""

import subprocess
import sys

import pytest
import trio
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.attributes.gen_ai_attributes import GenAiProviderNameValues
from opentelemetry.trace import SpanKind, StatusCode

from subagents import ConfigError, Status, open_supervisor, telemetry
from subagents.domain.failures import Failure
from subagents.models import ModelError
from subagents.supervisor.runs import Runs
from subagents.testing import ScriptedModel, call, hang
from tests.support.host import host, limits, settle


class Tracing(SpanProcessor):
    def __init__(self):
        self.started, self._exporter = 0, InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.provider.add_span_processor(self)

    def on_start(self, span, parent_context=None):
        self.started += 1

    @property
    def spans(self):
        """In the order of their ends. It fails if one is still open."""
        spans = self._exporter.get_finished_spans()
        assert len(spans) == self.started
        return spans

    @property
    def errors(self):
        return [(span.name, span.attributes.get("error.type")) for span in self.spans]


@pytest.fixture
def tracing():
    return Tracing()


@pytest.mark.parametrize(
    ("provider", "name"),
    [
        ("anthropic", "ANTHROPIC"),
        ("azure", "AZURE_AI_OPENAI"),
        ("amazon-bedrock", "AWS_BEDROCK"),
        ("gemini", "GCP_GEMINI"),
        ("mistral", "MISTRAL_AI"),
        ("vertex", "GCP_VERTEX_AI"),
        ("xai", "X_AI"),
    ],
)
async def test_a_provider_has_its_name_from_the_conventions(tracing, provider, name):
    models = {f"{provider}/m": ScriptedModel("Done")}
    async with open_supervisor(models=models, tracer_provider=tracing.provider) as supervisor:
        await (await supervisor.requester().spawn("Check")).wait()
    named = tracing.spans[0].attributes["gen_ai.provider.name"]
    assert named == GenAiProviderNameValues[name].value


async def test_a_run_is_an_agent_span_over_its_model_and_tool_calls(tracing):
    with tracing.provider.get_tracer("host").start_as_current_span("startup"):
        async with host(call("nap", seconds=0), "Done", tracer_provider=tracing.provider) as h:
            run = await h.me.spawn("Check")
            await run.wait()
    first, tool, second, agent, _ = tracing.spans
    assert [(span.name, span.kind) for span in (agent, first, tool, second)] == [
        ("invoke_agent main", SpanKind.INTERNAL),
        ("chat model", SpanKind.CLIENT),
        ("execute_tool nap", SpanKind.INTERNAL),
        ("chat model", SpanKind.CLIENT),
    ]
    assert agent.parent is None
    assert {span.parent.span_id for span in (first, tool, second)} == {agent.context.span_id}
    assert {span.status.status_code for span in tracing.spans} == {StatusCode.UNSET}
    assert first.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": run.session_key,
        "gen_ai.provider.name": "test",
        "gen_ai.request.model": "model",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.cache_creation.input_tokens": 0,
    }
    assert agent.attributes["gen_ai.usage.input_tokens"] == 20
    assert agent.attributes["subagents.run.id"] == run.run_id
    assert agent.attributes["subagents.run.status"] == "success"
    used = {key for span in tracing.spans for key in span.attributes if key.startswith("gen_ai.")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


async def test_errors_are_typed_and_no_span_carries_text(tracing):
    steps = call("nap", seconds="PRIVATE"), ModelError("PRIVATE", Failure.REJECTED)
    async with host(*steps, tracer_provider=tracing.provider) as h:
        await (await h.me.spawn("PRIVATE", label="PRIVATE")).wait()
    assert tracing.errors == [
        ("chat model", None),
        ("execute_tool nap", "tool_error"),
        ("chat model", "rejected"),
        ("invoke_agent main", "model error"),
    ]
    assert tracing.spans[-1].status.status_code is StatusCode.ERROR
    assert not any("PRIVATE" in span.to_json() for span in tracing.spans)


@pytest.mark.parametrize("step", [hang, [call("stuck"), call("stuck")]])
@pytest.mark.parametrize("ending", ["killed", "timeout", "suspended", "cancelled"])
async def test_no_span_is_left_open(tracing, step, ending, autojump_clock):
    with trio.CancelScope() as scope:
        async with host(step, tracer_provider=tracing.provider) as h:
            run = await h.me.spawn("Check", run_timeout_seconds=10)
            await settle()
            if ending == "cancelled":
                scope.cancel()
            stop = {"killed": run.kill, "suspended": h.supervisor.suspend}.get(ending, run.wait)
            await stop()
            assert tracing.spans
    *_, inner, outer = tracing.errors
    assert inner[1] == "cancelled"
    assert outer == ("invoke_agent main", ending if ending in ("killed", "timeout") else None)


async def test_no_span_is_left_open_when_the_supervisor_fails(tracing, monkeypatch):
    monkeypatch.setattr(Runs, "exited", lambda *_: 1 / 0)
    with pytest.RaisesGroup(ZeroDivisionError, allow_unwrapped=True):
        async with host(tracer_provider=tracing.provider) as h:
            await (await h.me.spawn("Check")).wait()
    assert tracing.errors[-1] == ("invoke_agent main", "interrupted")


async def test_an_interrupted_model_call_ends_its_span(tracing):
    def reply(request):
        return hang(request) if len(request.messages) == 1 else "Done"

    async with host(reply, tracer_provider=tracing.provider) as h:
        run = await h.me.spawn("Check")
        await settle()
        await run.steer("Stop", interrupt=True)
        await run.wait()
    assert [error for _, error in tracing.errors] == ["cancelled", None, None]


async def test_only_running_runs_are_remembered_and_one_killed_in_the_queue_has_a_span(
    tracing, monkeypatch
):
    recorder = telemetry.span_recorder(tracing.provider)
    monkeypatch.setattr(telemetry, "span_recorder", lambda _: recorder)
    async with host(hang, config=limits(maxConcurrent=1), tracer_provider=tracing.provider) as h:
        running, queued = await h.me.spawn("Check"), await h.me.spawn("Check")
        await settle()
        assert list(recorder._traces) == [running.run_id]
        await queued.kill()
        await running.kill()
        assert not recorder._traces
    assert tracing.errors.count(("invoke_agent main", "killed")) == 2


@pytest.mark.parametrize("hook", ["Tracer.start_span", "Span.end"])
async def test_a_broken_tracer_harms_no_run_and_is_reported_once(
    tracing, caplog, monkeypatch, hook
):
    monkeypatch.setattr(f"opentelemetry.sdk.trace.{hook}", lambda *_: 1 / 0)
    async with host(call("nap", seconds=0), "Done", tracer_provider=tracing.provider) as h:
        assert (await (await h.me.spawn("Check")).wait()).status is Status.SUCCESS
    assert caplog.messages == ["spans may be missing, as the tracer raised ZeroDivisionError"]


async def test_what_is_not_a_tracer_provider_is_refused():
    with pytest.raises(ConfigError, match="TracerProvider, not bool"):
        async with open_supervisor(models={"a/b": ScriptedModel()}, tracer_provider=True):
            pytest.fail("it opened")


def test_without_a_provider_opentelemetry_is_not_even_imported():
    code = """
import sys, trio, subagents, subagents.testing
async def main():
    async with subagents.open_supervisor(models={"a/b": subagents.testing.ScriptedModel()}) as s:
        await s.requester().spawn("Check")
trio.run(main)
print("opentelemetry" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[otel\]'"):
        async with open_supervisor(tracer_provider=TracerProvider()):
            pass
