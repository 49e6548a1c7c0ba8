"""JSON Schemas as providers want them, and tools' declarations in each provider's style."""

from typing import Any, Literal, assert_never

import msgspec

SchemaStyle = Literal["openai", "openai-responses", "anthropic", "mcp"]


class ToolSchema(msgspec.Struct, frozen=True):
    """What a model is told about a tool."""

    name: str
    description: str
    parameters: dict[str, Any]

    def styled(self, style: SchemaStyle) -> dict[str, Any]:
        """The schema in the form that this API takes."""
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


def schema_of(kind: Any) -> dict[str, Any]:
    """The JSON Schema of a type, with no `$ref` except where the type contains itself."""
    root = msgspec.json.schema(kind)
    definitions = root.pop("$defs", {})
    recursive: set[str] = set()

    def inline(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [inline(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        # A discriminator maps to references, and `anyOf` says the same without it.
        tagged = "anyOf" in node and "discriminator" in node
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

    schema: dict[str, Any] = inline(root, ())
    return {**schema, "$defs": definitions} if recursive else schema
