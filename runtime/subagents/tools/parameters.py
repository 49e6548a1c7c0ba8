"""A function's parameters: the schema that a model is shown, and from its arguments to a call."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from subagents.domain.python_types import (
    JsonType,
    Mismatch,
    check_fit_for_pydantic,
    to_json,
    uses_pydantic,
)
from subagents.domain.schemas import Schema, inlined
from subagents.domain.text import one_line
from subagents.domain.tool_calls import normalise_argument_name
from subagents.errors import ToolError
from subagents.tools.arguments import ArgumentReader, Foreign

REQUIRED = ...
Natural = Annotated[int, msgspec.Meta(ge=0)]

_BLANKS: tuple[object, ...] = (None, "", [], {})
_encode = msgspec.json.Encoder().encode


class Parameter:
    """A parameter that a model fills in by its `name`. Raises `TypeError` if no model could."""

    # Whether its default is a Pydantic `Field`'s, which the function can't supply itself.
    makes_default = False

    def __init__(self, keyword: str, kind: Any, default: Any, description: str | None) -> None:
        self._declaration = (keyword, kind, default, description)
        self.keyword = self.name = keyword
        self.default, self.required = default, default is REQUIRED
        self._is_field = uses_pydantic(kind) or _is_field_info(default)
        if self._is_field:
            self.schema = self._declare_as_field(kind, default)
        else:
            self._type = JsonType(kind)
            self.schema = inlined(self._type.schema)
        if self.default is None and "anyOf" in self.schema:
            # Leaving the argument out says the same as null, in fewer tokens.
            options = [option for option in self.schema.pop("anyOf") if option != {"type": "null"}]
            self.schema = (options[0] if len(options) == 1 else {"anyOf": options}) | self.schema
        if self.default is not REQUIRED:
            with suppress(TypeError):  # a sentinel has no JSON form
                if (plain := msgspec.json.decode(to_json(self.default))) not in _BLANKS:
                    self.schema["default"] = plain
        if description:
            self.schema["description"] = " ".join(description.split())

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, self._declaration  # a made-up model can't be pickled

    def read(self, arguments: Mapping[str, Any]) -> Any:
        """Its value in these arguments. Raises `Mismatch`."""
        if not self._is_field:
            return self._type.read(_encode(arguments[self.name]))
        own = {self._field_name: arguments[self.name]} if self.name in arguments else {}
        return self._type.read(_encode(own), skipped_levels=1).value

    def _declare_as_field(self, kind: Any, default: Any) -> Schema:
        """Make it the one field of a Pydantic model, where `Field`'s options work as usual."""
        check_fit_for_pydantic(kind, default)
        try:
            from pydantic import create_model
            from pydantic_core import PydanticUndefined

            written = PydanticUndefined if default is REQUIRED else default
            model = create_model("Argument", value=(kind, written))
        except Exception as error:
            raise TypeError(one_line(str(error).partition("\n")[0], 300)) from None
        self._type, field = JsonType(model), model.model_fields["value"]
        whole = inlined(self._type.schema)
        if not whole["properties"]:
            raise TypeError("it has no JSON Schema")
        [(self._field_name, schema)] = whole["properties"].items()
        if field.validation_alias:
            self.name = self._field_name
        self.required = field.is_required()
        self.makes_default = not self.required and (default is REQUIRED or _is_field_info(default))
        self.default = REQUIRED if self.required or field.default_factory else field.default
        unwanted = ("default",) if field.title else ("default", "title")
        definitions = {"$defs": whole["$defs"]} if "$defs" in whole else {}
        return {key: value for key, value in schema.items() if key not in unwanted} | definitions


class Signature:
    """A tool's parameters. `aliases` maps other names to theirs."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        aliases: Mapping[str, str],
        foreign: Mapping[str, Foreign],
    ) -> None:
        self.parameters = parameters
        properties = {parameter.name: dict(parameter.schema) for parameter in parameters}
        if len(properties) < len(parameters):
            raise TypeError("two parameters have the same alias")
        self.schema: Schema = {"type": "object", "properties": properties}
        if required := [parameter.name for parameter in parameters if parameter.required]:
            self.schema["required"] = required
        for schema in properties.values():
            if definitions := schema.pop("$defs", None):  # references start from the root
                self.schema["$defs"] = self.schema.get("$defs", {}) | definitions
        others = {normalise_argument_name(alias): name for alias, name in aliases.items()}
        self._reader = ArgumentReader(self.schema, others, foreign, converts_scalars=False)

    def parse(self, given: dict[str, Any]) -> dict[str, Any]:
        """The keywords to call with. Raises `ToolError`."""
        arguments, misread = self._reader.read(given)
        keywords: dict[str, Any] = {}
        problems: dict[str, str] = {}
        for parameter in self.parameters:
            if parameter.name in arguments or parameter.makes_default:
                try:
                    keywords[parameter.keyword] = parameter.read(arguments)
                except Mismatch as error:
                    problems[parameter.name] = one_line(str(error), 400)
            elif parameter.required:
                problems[parameter.name] = "missing"
        if problems or misread:
            raise ToolError(self._reader.refusal(problems | misread))
        return keywords


def _is_field_info(value: object) -> bool:
    return not isinstance(value, type) and any(
        base.__name__ == "FieldInfo" for base in type(value).__mro__
    )
