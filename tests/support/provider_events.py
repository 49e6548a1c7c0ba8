"""Hand-made events, for streams that a scripted `Reply` can't produce."""

import json

from tests.support.provider import Reply

DONE = "[DONE]"


def sse(*events):
    return [f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n".encode() for e in events]


def stream(*events):
    return Reply(raw=sse(*events))


def delta(finish=None, **fields):
    """One Chat Completions chunk."""
    return {"choices": [{"delta": fields, "finish_reason": finish}]}
