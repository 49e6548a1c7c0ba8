"""The one place where a parent model's sloppy arguments become a typed call."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from subagents.config.schema import MIB
from subagents.domain.spelling import fold, is_blank
from subagents.domain.text import one_line, storable
from subagents.errors import InvalidRequest

T = TypeVar("T", bound=msgspec.Struct)

MAX_CALL_CHARS = 16 * MIB
_MAX_ITEMS = 1000
_MAX_WARNINGS = 10


def camel(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def as_object(arguments: object) -> dict[Any, Any]:
    """A call's arguments, from a mapping or JSON text. Raises `InvalidRequest`."""
    if isinstance(arguments, str | bytes) and len(arguments) > MAX_CALL_CHARS:
        raise InvalidRequest(f"the arguments are over {MAX_CALL_CHARS} characters")
    for _ in range(2):  # some models encode twice
        if isinstance(arguments, str | bytes):
            arguments = _decode(arguments, "the arguments") if arguments.strip() else None
    if not isinstance(arguments, Mapping | None):
        raise InvalidRequest("the arguments must be one JSON object")
    return dict(arguments or {})


def parse(
    kind: type[T], given: Mapping[Any, Any], synonyms: Mapping[str, str]
) -> tuple[T, list[str]]:
    """The typed call, and warnings. Raises `InvalidRequest`, saying how to fix the call."""
    warnings: list[str] = []
    tidy = _tidy_object(given, _type_of(kind), synonyms, "", warnings)
    return convert(tidy, kind, lax=True), warnings[:_MAX_WARNINGS]


def convert(values: Mapping[str, Any], kind: type[T], *, lax: bool = False) -> T:
    try:
        return msgspec.convert(values, kind, strict=not lax)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        path, problem = path.rstrip("`"), one_line(problem.replace(" | null", ""), 200)
        fields = {field.name: _plain(field.type) for field in _type_of(kind).fields}
        if isinstance(field := fields.get(path), inspect.LiteralType):
            problem += f" (use {', '.join(map(str, field.values))})"
        elif not path:
            problem += f" (the options are {', '.join(fields)})"
        raise InvalidRequest(f"{camel(path) if lax else path}: {problem}".lstrip(": ")) from None


@cache
def _type_of(kind: type) -> inspect.StructType:
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.StructType)
    return info


def _plain(kind: inspect.Type) -> inspect.Type:
    """A type without its description, and without None."""
    if isinstance(kind, inspect.Metadata):
        return _plain(kind.type)
    if isinstance(kind, inspect.UnionType):
        return _plain(next(t for t in kind.types if not isinstance(t, inspect.NoneType)))
    return kind


def _tidy_object(
    given: Mapping[Any, Any],
    kind: inspect.StructType,
    synonyms: Mapping[str, str],
    path: str,
    warnings: list[str],
) -> dict[str, Any]:
    fields = {fold(field.name): field for field in kind.fields}
    tidy: dict[str, Any] = {}
    for written, value in given.items():
        key = fold(str(written)[:100])
        field = fields.get(fold(synonyms.get(key, key)))
        if field is None:
            if not is_blank(value):
                warnings.append(
                    f'the unknown argument "{one_line(f"{path}{written}", 60)}" was ignored'
                )
            continue
        name = path + camel(field.name)
        if field.required or not is_blank(value):
            value = _tidy(value, _plain(field.type), name, warnings)
        if value is None or (not field.required and is_blank(value)):
            continue
        if tidy.setdefault(field.name, value) != value and key in fields:
            tidy[field.name] = value  # the proper name wins over a synonym
    for field in kind.fields:
        if field.required and field.name not in tidy:
            raise InvalidRequest(f"{path}{camel(field.name)} is required")
    return tidy


def _tidy(value: Any, kind: inspect.Type, name: str, warnings: list[str]) -> Any:
    if isinstance(kind, inspect.StrType | inspect.AnyType):
        is_number = type(value) in (int, float) and abs(value) < 1e18
        return str(value) if is_number else storable(value) if isinstance(value, str) else value
    if isinstance(value, str):
        value = _from_text(value.strip(), kind, name)
    if isinstance(kind, inspect.LiteralType) and value is False and "off" in kind.values:
        return "off"
    if isinstance(kind, inspect.StructType) and isinstance(value, Mapping):
        return _tidy_object(value, kind, {}, f"{name}.", warnings)
    if isinstance(kind, inspect.VarTupleType) and value is not None:
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) > _MAX_ITEMS:
            raise InvalidRequest(f"{name} has more than {_MAX_ITEMS} items")
        return [
            _tidy(item, _plain(kind.item_type), f"{name}[{index}]", warnings)
            for index, item in enumerate(items)
            if not is_blank(item)
        ]
    return value


def _from_text(text: str, kind: inspect.Type, name: str) -> Any:
    if text == "null":
        return None
    if isinstance(kind, inspect.LiteralType):
        return next(
            (value for value in kind.values if fold(str(value)) == fold(text)), storable(text)
        )
    if isinstance(kind, inspect.VarTupleType) and not text.startswith(("[", "{")):
        return [item.strip() for item in text.split(",", _MAX_ITEMS)]
    if isinstance(kind, inspect.VarTupleType | inspect.StructType | inspect.DictType):
        return _decode(text, name)
    return storable(text)


def _decode(text: str | bytes, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{what} must be valid JSON ({one_line(str(error), 150)})") from None
