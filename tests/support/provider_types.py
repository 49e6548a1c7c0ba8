"""Checks a request's body against the parameter types of the official SDKs."""

import functools
from collections import abc
from types import UnionType
from typing import Any, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


def check_against_sdk(api, body):
    """Stricter than pydantic would be: a key that the type lacks is a fault."""
    from anthropic.types.message_create_params import MessageCreateParamsStreaming
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    kind = {
        "openai-completions": CompletionCreateParamsStreaming,
        "openai-responses": ResponseCreateParamsStreaming,
        "anthropic-messages": MessageCreateParamsStreaming,
    }[api]
    assert _fits(body, kind), f"the body doesn't fit {kind.__name__}: {body}"


@functools.cache
def _fields(kind):
    marked = get_type_hints(kind, include_extras=True)
    return get_type_hints(kind), {k for k, hint in marked.items() if get_origin(hint) is Required}


def _fits(value, kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        fields, required = _fields(kind)
        if not isinstance(value, dict) or not required <= value.keys() <= fields.keys():
            return False
        return all(_fits(item, fields[key]) for key, item in value.items())
    if origin in (Union, UnionType):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (dict, abc.Mapping):
        return isinstance(value, dict) and all(_fits(v, arguments[1]) for v in value.values())
    if origin is not None:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    return kind is Any or isinstance(value, (int, float) if kind is float else kind)
