"""The Python types that spawns have asked for as their output, and checking a reply against one.

A run stores only a key: its type's name and a checksum of its schema. The check is made here, in
the host, as a child may be on another machine. After a restart, a type is found again by a spawn
that names it, or by its name among the modules that are loaded. Nothing is imported.
"""

import sys
import zlib
from contextlib import suppress
from itertools import count
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

import msgspec
from msgspec.structs import replace

from subagents.bounded_cache import BoundedCache
from subagents.domain import output
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.python_types import JsonType, Mismatch
from subagents.domain.runs import Outcome, RunSpec
from subagents.domain.schemas import Schema, inlined
from subagents.errors import InvalidRequest

TYPE_IS_GONE = "Its output was checked against the schema alone, as this process lacks its type"

_REMEMBERED_TYPES = 4096
_SPECIAL_NAMES: dict[str, Any] = {"Union": Union, "Any": Any, "None": NoneType, "...": ...}


class OutputType(NamedTuple):
    """One type, with the key that its runs store."""

    key: str
    schema: Schema
    json_type: JsonType

    def read(self, reply: str) -> Any:
        """Raises `Mismatch`."""
        return self.json_type.read(output.json_in(reply, self.schema))

    def problem_with(self, reply: str, schema: str) -> str | None:
        """A Pydantic type skips the schema, as its validators may accept more than that does."""
        only_syntax = self.json_type.is_pydantic
        if problem := output.problem_with(reply, schema, only_syntax, checks_formats=False):
            return problem
        try:
            self.read(reply)
        except Mismatch as error:
            return str(error)
        return None

    def applied_to(self, outcome: Outcome) -> Outcome:
        """The outcome with its output read as this type, or as a failure if it doesn't fit."""
        if outcome.status is not Status.SUCCESS:
            return outcome
        try:
            return replace(outcome, output=self.read(outcome.result))
        except Mismatch as mismatch:
            error = f"the result is not of its type: {mismatch}"
        notes = (f"Failed ({Reason.INVALID_OUTPUT}): {error}", *outcome.notes)
        failed = replace(outcome, status=Status.FAILURE, reason=Reason.INVALID_OUTPUT, error=error)
        return replace(failed, output=None, verified=False, notes=notes)


class OutputTypes:
    """The output types that one supervisor knows."""

    def __init__(self) -> None:
        self._by_key = BoundedCache[str, OutputType](_REMEMBERED_TYPES)
        self._by_kind = BoundedCache[Any, OutputType](_REMEMBERED_TYPES)
        self._namesakes = count(1)

    def add(self, kind: Any) -> OutputType:
        """Raises `InvalidRequest` for what is no type that JSON can carry."""
        try:
            identity = (hash(kind), kind)
        except TypeError:
            identity = (id(kind), None)
        if (known := self._by_kind.get(identity)) is None:
            try:
                known = _output_type(kind)
            except (TypeError, ValueError, RecursionError) as error:
                problem = f"output_schema must be a JSON Schema or a type: {error}"
                raise InvalidRequest(problem) from None
            if known.key in self._by_key:  # as with classes that one function makes
                known = known._replace(key=f"{next(self._namesakes)}-{known.key}")
        self._by_kind[identity] = self._by_key[known.key] = known
        return known

    def find(self, spec: RunSpec) -> OutputType | None:
        key = spec.output_type or ""
        if key not in self._by_key:
            with suppress(LookupError, TypeError, ValueError):
                kind = _named(msgspec.json.decode(key.partition(" ")[2]))
                if _output_type(kind).key == key:
                    return self.add(kind)
        return self._by_key.get(key)


def _output_type(kind: Any) -> OutputType:
    json_type = JsonType(kind)
    schema = json_type.schema
    if "$ref" in schema:
        schema = inlined(schema)
    checksum = zlib.crc32(msgspec.json.encode(schema, order="sorted"))
    name = msgspec.json.encode(_name_of(kind)).decode()
    return OutputType(f"{checksum:08x} {name}", schema, json_type)


def _name_of(kind: Any) -> Any:
    """A class's module and name, or for a generic type a list: its origin, then its arguments."""
    if origin := get_origin(kind):
        return [_name_of(Union if origin is UnionType else origin), *map(_name_of, get_args(kind))]
    if special := [name for name, each in _SPECIAL_NAMES.items() if each is kind]:
        return special[0]
    return f"{kind.__module__}:{kind.__qualname__}" if isinstance(kind, type) else "?"


def _named(name: Any) -> Any:
    """Raises `LookupError`."""
    if isinstance(name, list):
        origin, *arguments = map(_named, name)
        return origin[tuple(arguments)]
    if name in _SPECIAL_NAMES:
        return _SPECIAL_NAMES[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules[module]
    for part in path.split("."):
        found = vars(found)[part]
    if not isinstance(found, type):
        raise LookupError(name)
    return found
