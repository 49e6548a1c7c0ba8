"""Turns events into OpenTelemetry spans, under the GenAI conventions. Imported only when asked.

A run's `invoke_agent` span leaves out its time in the queue. Below it is a `chat` span for each
request, retries too, and an `execute_tool` span for each call, with any wait for approval. A run
that goes back to the queue ends its trace with the status `queued`, and resumes in a new one. Spans
end in the supervisor's own task, so a processor that exports at once holds up every run.
"""

import logging
from typing import Any

import attrs
from opentelemetry.context import Context
from opentelemetry.trace import (
    Link,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    Tracer,
    set_span_in_context,
)

from subagents import events
from subagents.config.presets import PRESETS
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.runs import RunInfo, RunSpec
from subagents.domain.text import one_line
from subagents.domain.transcript import Usage
from subagents.errors import ConfigError

_MAX_NAME = 200

# OpenTelemetry's names for providers, where they differ from our presets'.
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}

log = logging.getLogger("subagents.telemetry")


def span_recorder(tracer_provider: object) -> "SpanRecorder":
    """A listener for every event. Raises `ConfigError` if this is not a `TracerProvider`."""
    if not hasattr(tracer_provider, "get_tracer"):
        kind = type(tracer_provider).__name__
        raise ConfigError(f"tracer_provider must be an OpenTelemetry TracerProvider, not {kind}")
    return SpanRecorder(tracer_provider.get_tracer("subagents"))


@attrs.define
class _Trace:
    """One stretch of running. `calls` has tool calls by id, and the model call under None."""

    agent: Span
    session_key: str
    calls: dict[str | None, Span] = attrs.Factory(dict)


class SpanRecorder:
    """Spans get names, counts and kinds of error, but no text: even an error may quote a prompt."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._traces: dict[str, _Trace] = {}
        self._has_complained = False

    def __call__(self, event: events.Event, spec: RunSpec | None) -> None:
        try:
            if isinstance(event, events.StateChanged):
                self._on_state(event.run, spec)
            elif not isinstance(event, events.Missed) and event.run_id in self._traces:
                self._on_call(self._traces[event.run_id], event)
        except Exception as error:
            self._complain(error)

    def close(self) -> None:
        """End what is still open, which is nothing unless the supervisor or its store failed."""
        while self._traces:
            self._end_trace(self._traces.popitem()[1], Reason.INTERRUPTED.value, {})

    def _on_state(self, run: RunInfo, spec: RunSpec | None) -> None:
        is_queued = run.status is Status.QUEUED
        if run.run_id not in self._traces:
            if is_queued:
                return
            self._traces[run.run_id] = _Trace(self._start_agent(run, spec), run.session_key)
        facts = {"subagents.run.status": run.status.value}
        if is_queued:  # suspended, or its worker was lost
            self._end_trace(self._traces.pop(run.run_id), None, facts)
        elif run.status.ended:
            usage = _usage(run.usage, run.cost)
            self._end_trace(self._traces.pop(run.run_id), _error_type(run), facts | usage)

    def _on_call(self, trace: _Trace, event: events.Event) -> None:
        match event:
            case events.ModelCalled(model=model):
                self._start_call(trace, None, "chat", "gen_ai.request.model", _model(model))
            case events.ModelAnswered():
                self._end(trace.calls.pop(None, None), None, _usage(event.usage, event.cost))
            case events.ModelFailed():
                self._end(trace.calls.pop(None, None), str(event.kind), {})
            case events.ToolStarted():
                tool = {
                    "gen_ai.tool.name": one_line(event.name, _MAX_NAME),
                    "gen_ai.tool.call.id": one_line(event.call_id, _MAX_NAME),
                    "gen_ai.tool.type": "function",
                }
                self._start_call(trace, event.call_id, "execute_tool", "gen_ai.tool.name", tool)
            case events.ToolEnded():
                error = "tool_error" if event.is_error else None
                self._end(trace.calls.pop(event.call_id, None), error, {})

    def _start_agent(self, run: RunInfo, spec: RunSpec | None) -> Span:
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": run.agent_id,
            "gen_ai.conversation.id": run.session_key,
            "subagents.run.id": run.run_id,
            "subagents.requester": run.requester,
            **({"subagents.tenant": run.tenant} if run.tenant else {}),
            **(_model(run.model) if run.model else {}),
        }
        # This is a root span, since the current one is wherever the host opened the supervisor.
        name = f"invoke_agent {run.agent_id}"
        links = [_link_to(spec.span)] if spec and spec.span else []
        return self._tracer.start_span(name, Context(), SpanKind.INTERNAL, attributes, links)

    def _start_call(
        self, trace: _Trace, key: str | None, operation: str, named_by: str, facts: dict[str, str]
    ) -> None:
        self._end(trace.calls.pop(key, None), "cancelled", {})  # a steer interrupted it
        trace.calls[key] = self._tracer.start_span(
            f"{operation} {facts[named_by]}",
            set_span_in_context(trace.agent, Context()),
            SpanKind.CLIENT if key is None else SpanKind.INTERNAL,
            {"gen_ai.operation.name": operation, "gen_ai.conversation.id": trace.session_key}
            | facts,
        )

    def _end_trace(self, trace: _Trace, error: str | None, facts: dict[str, Any]) -> None:
        for span in trace.calls.values():
            self._end(span, "cancelled", {})
        self._end(trace.agent, error, facts)

    def _end(self, span: Span | None, error: str | None, facts: dict[str, Any]) -> None:
        if span is None:
            return
        try:
            span.set_attributes(facts)
            if error:
                span.set_attribute("error.type", error)
                span.set_status(StatusCode.ERROR)
            span.end()
        except Exception as fault:  # caught here, so that the run's other spans still end
            self._complain(fault)

    def _complain(self, error: Exception) -> None:
        if not self._has_complained:
            self._has_complained = True
            log.error("spans may be missing, as the tracer raised %s", type(error).__name__)


def _link_to(span: str) -> Link:
    trace_id, span_id = (int(part, 16) for part in span.split("-"))
    return Link(SpanContext(trace_id, span_id, is_remote=True))


def _model(name: str) -> dict[str, str]:
    provider, _, model = one_line(name, _MAX_NAME).partition("/")
    if preset := PRESETS.get(provider):
        provider = _PROVIDER_NAMES.get(preset.id, provider)
    return {"gen_ai.provider.name": provider, "gen_ai.request.model": model}


def _usage(usage: Usage | None, cost: float | None) -> dict[str, float]:
    facts: dict[str, float] = {} if cost is None else {"subagents.cost_usd": cost}
    if usage:
        facts["gen_ai.usage.input_tokens"] = usage.input
        facts["gen_ai.usage.output_tokens"] = usage.output
        facts["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read
        facts["gen_ai.usage.cache_creation.input_tokens"] = usage.cache_write
    return facts


def _error_type(run: RunInfo) -> str | None:
    if run.status is Status.SUCCESS:
        return None
    reasons = (reason for reason in Reason if (run.detail or "").startswith(f"{reason}:"))
    return next(reasons, run.status).value
