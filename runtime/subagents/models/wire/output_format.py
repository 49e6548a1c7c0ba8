"""An output schema in the form that providers' structured-output fields take.

That form may be narrower or looser than the schema, as each reply is checked against the original.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from subagents.domain.failures import Failure
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.quirks import Quirks
from subagents.models.wire.replay import Json

_KEPT = {"type", "enum", "const", "required", "description", "title", "$ref"}
# Providers differ in which of these they take, and the prompt has them anyway.
_LEFT_TO_THE_PROMPT = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems", "uniqueItems"),
    *("default", "examples", "deprecated", "$schema", "$comment"),
}
_BAD_REQUEST = re.compile(r"\(HTTP (400|422)\)")
_BLAMES_FORMAT = re.compile(
    r"response_format|json.schema|output_config|text\.format|structured.output|grammar",
    re.IGNORECASE,
)


class OutputFormat(NamedTuple):
    """A schema to send. It `is_strict`, in OpenAI's sense, if every property is required."""

    schema: Json
    is_strict: bool

    @property
    def for_openai(self) -> Json:
        return {"name": "result", "schema": self.schema, "strict": self.is_strict}


class _Inexpressible(Exception):
    """The schema uses something that providers' formats lack."""


def output_format(request: ModelRequest, quirks: Quirks) -> OutputFormat | None:
    """None unless the model, the schema and the tools allow one."""
    if not (request.output_schema and quirks.supports_structured_output):
        return None
    # Most servers enforce a schema with a grammar, under which no tool can be called.
    if request.tools and quirks.supports_tools and not quirks.structured_output_with_tools:
        return None
    return _format_of(request.output_schema)


def blames_format(error: ModelError) -> bool:
    is_refusal = error.kind in (Failure.REJECTED, Failure.UNAVAILABLE) and not error.usage
    return is_refusal and bool(_BLAMES_FORMAT.search(str(error)))


def may_be_due_to_format(error: ModelError) -> bool:
    """Any bad request may be, since a server that doesn't know the field may not name it."""
    is_unexplained = error.kind is Failure.REJECTED and _BAD_REQUEST.search(str(error))
    return bool(is_unexplained) or blames_format(error)


@lru_cache(maxsize=64)
def _format_of(text: str) -> OutputFormat | None:
    schema, objects = msgspec.json.decode(text), list[Json]()
    if str(schema.get("$ref")).startswith("#/$defs/"):  # as the schema of a Python type begins
        schema = schema.get("$defs", {}).get(schema.pop("$ref").split("/")[-1], {}) | schema
    try:
        closed = _closed(schema, objects)
    except (_Inexpressible, RecursionError):
        return None
    is_strict = all({*each["properties"]} == {*each["required"]} for each in objects)
    return OutputFormat(closed, is_strict) if closed.get("type") == "object" else None


def _closed(schema: Any, objects: list[Json]) -> Json:
    """The schema with no object open to further keys. Each object is added to `objects`."""
    if not isinstance(schema, dict) or schema.keys().isdisjoint(
        ("type", "enum", "const", "$ref", "anyOf")
    ):
        raise _Inexpressible
    closed: Json = {}
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions"):
            closed[key] = {name: _closed(each, objects) for name, each in value.items()}
        elif key == "anyOf":
            closed[key] = [_closed(each, objects) for each in value]
        elif key == "items":
            closed[key] = _closed(value, objects)
        elif key in _KEPT:
            closed[key] = value
        elif key not in _LEFT_TO_THE_PROMPT and (key, value) != ("additionalProperties", False):
            raise _Inexpressible
    types = closed.get("type", ())
    if "array" in types and "items" not in closed:
        raise _Inexpressible
    if "object" in types:
        names, required = closed.get("properties", {}), closed.setdefault("required", [])
        if not names or not {*required} <= {*names} or "anyOf" in closed:
            raise _Inexpressible
        closed["additionalProperties"] = False
        objects.append(closed)
    return closed
