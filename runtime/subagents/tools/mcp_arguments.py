"""Reads a model's arguments by an MCP tool's JSON Schema, as leniently as for a host's tool.

A value that the schema allows is never changed, and the server judges the rest. Only a call that
needs an approval is checked first, to spare a person one that can't work.
"""

from typing import Any

import msgspec

from subagents.domain.spelling import fold, is_blank
from subagents.domain.text import one_line
from subagents.errors import ToolError

Schema = dict[str, Any]

_MAX_OPTIONS = 200  # references can form a cycle
_JSON_TYPES = {
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


def conform(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    return _conform_object(arguments, _options(schema, schema), schema)


def conform_for_approval(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Raises `ToolError` for an argument that is missing, of the wrong type or no valid choice."""
    conformed, declared = conform(arguments, schema), schema.get("properties")
    required = (name for name in _as_list(schema.get("required")) if isinstance(name, str))
    problems = [f'"{name}" is missing' for name in required if name not in conformed]
    for name, value in conformed.items():
        wanted = _options(declared.get(name), schema) if isinstance(declared, dict) else []
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        if not _allows(wanted, whole):
            kinds = [k for o in wanted for k in _as_list(o.get("enum") or o.get("type"))]
            problems.append(f'"{name}" must be {" or ".join(map(str, kinds))}')
    if problems:
        raise ToolError(one_line(f"Invalid arguments: {'; '.join(problems)}.", 1000))
    return conformed


def _conform(value: Any, options: list[Schema], root: Schema) -> Any:
    if isinstance(value, str) and not _allows(options, value):
        value = _read_text(value, options)
    if isinstance(value, dict):
        return _conform_object(value, options, root)
    if isinstance(value, list):
        items = _options({"anyOf": [o["items"] for o in options if "items" in o]}, root)
        return [_conform(item, items, root) for item in value]
    return value


def _conform_object(given: dict[str, Any], options: list[Schema], root: Schema) -> dict[str, Any]:
    properties: dict[str, list[Schema]] = {}
    for option in options:
        if isinstance(declared := option.get("properties"), dict):
            for name, schema in declared.items():
                properties.setdefault(name, []).extend(_options(schema, root))
    required = [name for option in options for name in _as_list(option.get("required"))]
    others = [o["additionalProperties"] for o in options if o.get("additionalProperties")]
    # Where any name is welcome, a similar one may be meant as it is.
    spellings = {} if others else {fold(name): name for name in properties if name not in given}
    conformed = {}
    for written, value in given.items():
        name = written if written in properties else spellings.pop(fold(written), written)
        wanted = properties.get(name) or _options({"anyOf": others}, root)
        value = _conform(value, wanted, root)
        if name in required or not is_blank(value) or _allows(wanted, value):
            conformed[name] = value
    return conformed


def _read_text(text: str, options: list[Schema]) -> Any:
    """A choice in another case, or JSON sent as text."""
    spelt = text.strip().lower()
    for option in options:
        for choice in _as_list(option.get("enum")):
            if str(choice).lower() == spelt:
                return choice
    try:
        value = msgspec.json.decode(spelt if spelt in ("true", "false") else text)
    except (msgspec.DecodeError, RecursionError):
        return text
    if isinstance(value, float) and value.is_integer() and not _allows(options, value):
        value = int(value)
    return value if _allows(options, value) else text


def _allows(options: list[Schema], value: Any) -> bool:
    """By type and by choices only."""

    def allows(option: Schema) -> bool:
        if "enum" in option:
            return value in _as_list(option["enum"])
        types = _as_list(option.get("type"))
        return not types or any(name in types for name in _JSON_TYPES[type(value)])

    return not options or any(map(allows, options))


def _options(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema stands for, with its references followed."""
    found: list[Schema] = []
    unread = [schema]
    for _ in range(_MAX_OPTIONS):
        if not unread:
            break
        if not isinstance(node := unread.pop(), dict):
            found.append({})
            continue
        inner = [part for key in ("anyOf", "oneOf", "allOf") for part in _as_list(node.get(key))]
        if isinstance(reference := node.get("$ref"), str):
            inner.append(_target(reference, root))
        if not inner or node.keys() & {"type", "properties"}:
            found.append(node)
        unread += inner
    return found


def _target(reference: str, root: Schema) -> object:
    node: object = root
    for key in reference.split("/")[1:]:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
