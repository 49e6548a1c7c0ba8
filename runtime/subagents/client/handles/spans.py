"""Noting the span that a spawn is made in, so that the run's trace can link to it."""

import sys

from msgspec.structs import replace

from subagents.protocol.requests import Caller


def in_current_span(caller: Caller) -> Caller:
    """The caller with the current span, if any. This never imports OpenTelemetry itself."""
    get_current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if get_current_span is None or not (span := get_current_span().get_span_context()).is_valid:
        return caller
    return replace(caller, span=f"{span.trace_id:032x}-{span.span_id:016x}")
