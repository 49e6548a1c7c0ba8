"""JSON Schemas as providers want them, and tools' declarations in each provider's style."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal, assert_never
from urllib.parse import unquote

import msgspec

SchemaStyle = Literal["openai", "openai-responses", "anthropic", "mcp"]
Schema = dict[str, Any]

_MAX_STEPS = 1000  # references can form a cycle
_COMBINERS = frozenset(("$ref", "allOf", "anyOf", "oneOf", "const"))
_JSON_TYPES: tuple[tuple[Any, tuple[str, ...]], ...] = (
    (str, ("string",)),
    (bool, ("boolean",)),
    (int, ("integer", "number")),
    (float, ("number",)),
    (type(None), ("null",)),
    (list | tuple, ("array",)),
    (Mapping, ("object",)),
)


class ToolSchema(msgspec.Struct, frozen=True):
    """A tool as a model sees it: its `name`, `description` and `parameters` (a JSON Schema)."""

    name: str
    description: str
    parameters: dict[str, Any]

    def styled(self, style: SchemaStyle) -> dict[str, Any]:
        """This as JSON data in one API's `style`, as `Requester.tool_schemas` takes it."""
        head = {"name": self.name, "description": self.description}
        match style:
            case "openai":
                return {"type": "function", "function": {**head, "parameters": self.parameters}}
            case "openai-responses":
                # Strict is this protocol's default, and it would make every argument required.
                return {"type": "function", **head, "parameters": self.parameters, "strict": False}
            case "anthropic":
                return {**head, "input_schema": self.parameters}
            case "mcp":
                return {**head, "inputSchema": self.parameters}
            case _:
                assert_never(style)


def schema_of(kind: Any) -> Schema:
    """The JSON Schema of a type that msgspec reads. Raises `TypeError` for any other."""
    return inlined(msgspec.json.schema(kind, schema_hook=_schema_of_path))


def _schema_of_path(kind: type) -> Schema:
    if not issubclass(kind, PurePath):
        raise NotImplementedError
    return {"type": "string", "format": "path"}


def inlined(schema: Schema) -> Schema:
    """The same schema, with no `$ref` except where a type contains itself."""
    root = dict(schema)
    definitions = root.pop("$defs", {})
    recursive: set[str] = set()

    def inline(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [inline(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        # A discriminator maps to references, and `anyOf` says the same without it.
        tagged = ("anyOf" in node or "oneOf" in node) and "discriminator" in node
        rest = {k: inline(v, within) for k, v in node.items() if not tagged or k != "discriminator"}
        if not isinstance(reference := node.get("$ref"), str):
            return rest
        name = reference.rpartition("/")[2]
        if name in within:
            recursive.add(name)
            return rest
        del rest["$ref"]
        body = {key: value for key, value in definitions[name].items() if key != "title"}
        return inline(body, (*within, name)) | rest

    flat: Schema = inline(root, ())
    return {**flat, "$defs": definitions} if recursive else flat


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The plain schemas that one stands for, with no references, unions or `const` at their top."""
    if not isinstance(schema, dict):
        return [{}]
    if _COMBINERS.isdisjoint(schema):
        return [schema]
    found: list[Schema] = []
    # Each is an alternative as far as it is known, and the parts that it has yet to take in.
    unread: list[tuple[Schema, list[Any]]] = [({}, [schema])]
    for _ in range(_MAX_STEPS):
        if not unread:
            return found
        known, parts = unread.pop()
        if not parts:
            found.append(known)
            continue
        part, rest = parts[0] if isinstance(parts[0], dict) else {}, parts[1:]
        rest += as_list(part.get("allOf"))
        if isinstance(reference := part.get("$ref"), str):
            rest.append(referent(reference, root))
        known = _merged(known, part)
        branches = as_list(part.get("anyOf")) + as_list(part.get("oneOf")) or [{}]
        unread += [(known, [branch, *rest] if branch else rest) for branch in reversed(branches)]
    return [*found, {}]


def allows(options: list[Schema], value: object) -> bool:
    """Whether one of these plain schemas allows a value, by its type and its choices alone."""
    kind: type = type(value)
    names = _json_types_of(kind)
    for option in options:
        if "enum" in option:
            if value in as_list(option["enum"]):
                return True
        elif not (types := as_list(option.get("type"))) or any(map(types.__contains__, names)):
            return True
    return False


@lru_cache(maxsize=64)
def _json_types_of(kind: type) -> tuple[str, ...]:
    return next((names for base, names in _JSON_TYPES if issubclass(kind, base)), ())


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _merged(known: Schema, part: Schema) -> Schema:
    merged = known | {key: value for key, value in part.items() if key not in _COMBINERS}
    if "const" in part:
        merged["enum"] = [part["const"]]
    merged["required"] = as_list(known.get("required")) + as_list(part.get("required"))
    earlier, later = known.get("properties"), part.get("properties")
    if isinstance(earlier, dict) and isinstance(later, dict):
        shared = {
            name: {"allOf": [earlier[name], later[name]]} for name in earlier if name in later
        }
        merged["properties"] = earlier | later | shared
    return merged


def referent(reference: object, root: Schema) -> object:
    """What a `$ref` names within its own schema, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: object = root
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found
