"""From a function's parameters to a schema, and from a model's arguments to a call."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, inspect
from msgspec.structs import asdict

from subagents.domain.schemas import schema_of
from subagents.domain.spelling import fold, is_blank
from subagents.domain.text import one_line
from subagents.errors import ToolError

REQUIRED = ...

_BLANKS: tuple[object, ...] = (None, "", [], {})


class Parameter(NamedTuple):
    name: str
    kind: Any
    required: bool


def parameter_schema(kind: Any, default: Any, description: str | None) -> dict[str, Any]:
    """One property of a tool's schema. Raises `TypeError` for a type that JSON can't carry."""
    schema = schema_of(kind)
    if default is None and "anyOf" in schema:
        # Leaving the argument out says the same as null, in fewer tokens.
        options = [option for option in schema.pop("anyOf") if option != {"type": "null"}]
        schema |= options[0] if len(options) == 1 else {"anyOf": options}
    if default is not REQUIRED:
        with suppress(TypeError):  # a sentinel has no JSON form
            if (plain := msgspec.json.decode(msgspec.json.encode(default))) not in _BLANKS:
                schema["default"] = plain
    if description:
        schema["description"] = " ".join(description.split())
    return schema


class Arguments:
    """Checks and converts one tool's arguments. `aliases` maps other names to the parameters'."""

    def __init__(self, parameters: Sequence[Parameter], aliases: Mapping[str, str]) -> None:
        self._parameters = parameters
        self._aliases = aliases
        own = {parameter.name: parameter for parameter in parameters}
        others = {alias: own[name] for alias, name in aliases.items() if name in own}
        self._spellings = {fold(name): p for name, p in (others | own).items()} | own
        # UNSET leaves each default to the function itself.
        fields = [(p.name, p.kind) if p.required else (p.name, p.kind, UNSET) for p in parameters]
        self._struct = msgspec.defstruct("Call", fields, kw_only=True, forbid_unknown_fields=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arguments, (self._parameters, self._aliases)  # a made-up Struct can't be pickled

    def parse(self, given: dict[str, Any]) -> tuple[dict[str, Any], Sequence[str]]:
        """The keywords to call with, and the names that were ignored. Raises `ToolError`."""
        try:
            call = msgspec.convert(given, self._struct, strict=False)
        except msgspec.ValidationError:
            return self._parse_loosely(given)
        return {name: value for name, value in asdict(call).items() if value is not UNSET}, ()

    def _parse_loosely(self, given: dict[str, Any]) -> tuple[dict[str, Any], Sequence[str]]:
        keywords: dict[str, Any] = {}
        ignored: list[str] = []
        problems: dict[str, str] = {}
        for written, value in given.items():
            parameter = self._spellings.get(written) or self._spellings.get(fold(written))
            if parameter is None or (written != parameter.name and parameter.name in given):
                ignored.append(one_line(written, 40))
                continue
            try:
                keywords[parameter.name] = _convert(value, parameter.kind)
            except msgspec.ValidationError as error:
                if parameter.required or not is_blank(value):
                    problems[parameter.name] = one_line(str(error), 200)
        for parameter in self._parameters:
            if parameter.required and parameter.name not in keywords:
                problems.setdefault(parameter.name, "missing")
        if not problems:
            return keywords, ignored
        problems |= dict.fromkeys(ignored[:10], "unknown argument")
        found = "; ".join(f"{name}: {problem}" for name, problem in problems.items())
        wanted = ", ".join(map(_usage, self._parameters))
        raise ToolError(f"Invalid arguments. {found}. Call it again with {{{wanted}}}.")


def _convert(value: Any, kind: Any) -> Any:
    """Besides msgspec's own leniency: a choice in another case, and JSON sent as text."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        if not isinstance(value, str):
            raise
        # Not `fold`: in a host's own choices, such as -1 or "-", a dash can be all that differs.
        for choice in _choices(inspect.type_info(kind)):
            if str(choice).lower() == value.strip().lower():
                return msgspec.convert(choice, kind, strict=False)
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value, type=kind, strict=False)
        raise


def _choices(kind: inspect.Type) -> list[Any]:
    match kind:
        case inspect.Metadata():
            return _choices(kind.type)
        case inspect.UnionType():
            return [choice for option in kind.types for choice in _choices(option)]
        case inspect.LiteralType():
            return list(kind.values)
        case inspect.EnumType():
            return [member.value for member in kind.cls]
    return []


def _usage(parameter: Parameter) -> str:
    schema = parameter_schema(parameter.kind, None, None)
    choices = _choices(inspect.type_info(parameter.kind))
    kinds = choices or [option.get("type", "any") for option in schema.get("anyOf", [schema])]
    return f"{parameter.name}{'' if parameter.required else '?'}: {' | '.join(map(str, kinds))}"
