"""Structured results: checking an output schema, and a reply against it."""

import re
from itertools import islice
from typing import Any

import msgspec

from subagents.config.schema import KIB
from subagents.core.text import one_line
from subagents.errors import InvalidRequest, describe

MAX_SCHEMA_BYTES = 64 * KIB

_FENCED = re.compile(r"```(?:json)?[ \t]*\n(.*?)```", re.DOTALL | re.IGNORECASE)


def checked_schema(schema: dict[str, Any]) -> str:
    """The schema as JSON text. Raises `InvalidRequest` unless it is a valid JSON Schema."""
    import jsonschema

    try:
        text = msgspec.json.encode(schema)
        if len(text) > MAX_SCHEMA_BYTES:
            raise InvalidRequest(f"it is over {MAX_SCHEMA_BYTES} bytes")
        validator = _validator(text)
        validator.check_schema(validator.schema)
    except jsonschema.SchemaError as error:
        problem = f"{error.json_path}: {error.message}"
    except Exception as error:  # the schema is a model's, and it can break the library in many ways
        problem = describe(error)
    else:
        return text.decode()
    raise InvalidRequest(f"outputSchema is not a valid JSON Schema: {one_line(problem, 300)}")


def parse(reply: str) -> Any:
    """The JSON in a reply, bare or in a code fence. Raises `msgspec.DecodeError`."""
    try:
        return msgspec.json.decode(reply)
    except msgspec.DecodeError:
        if not (blocks := _FENCED.findall(reply)):
            raise
    return msgspec.json.decode(blocks[-1])


def problem_with(reply: str, schema: str) -> str | None:
    """What is wrong with a reply, in words that a model can act on."""
    try:
        errors = list(islice(_validator(schema).iter_errors(parse(reply)), 5))
    except msgspec.DecodeError as error:
        return f"it is not JSON ({error})"
    except Exception as error:
        return f"the schema can't be applied to it ({one_line(describe(error), 200)})"
    return "; ".join(one_line(f"{e.json_path}: {e.message}", 300) for e in errors) or None


def _validator(schema_text: str | bytes) -> Any:
    import jsonschema
    import referencing

    schema = msgspec.json.decode(schema_text)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, registry=referencing.Registry())  # so that a `$ref` fetches nothing
