"""The one reader of a model's arguments, for built-in, host, MCP and session tools.

It goes by the tool's JSON Schema, and mends only what can mean one thing: a name or a choice in
another spelling, JSON sent as text, a blank for an argument that is left out. It never drops an
argument that says something. Whether a value is valid is for the tool's types, or its server.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import msgspec

from subagents.domain.schemas import Schema, allows, alternatives, as_list
from subagents.domain.text import one_line, storable
from subagents.domain.tool_calls import is_blank, normalise_argument_name
from subagents.errors import ToolError

OFF = ("false", "0", "none", "null")

_MAX_ITEMS = 1000
_MAX_PROBLEMS = 10
_NOT_FINITE = ("nan", "inf", "infinity")


class Foreign(NamedTuple):
    """An argument of another product's tool. Its `harmless` values ask for what happens anyway.

    They are written as text in lower case, or as objects.
    """

    harmless: tuple[object, ...]
    advice: str


class Reading(NamedTuple):
    """The arguments under their proper names, and what is wrong, by its place in them."""

    arguments: dict[str, Any]
    problems: dict[str, str]


@attrs.frozen
class ArgumentReader:
    """Reads the calls of one tool. The keys of `aliases` and `foreign` are normalised names.

    `converts_scalars` turns "5" and "true" into what they spell. It is off where Python types come
    next, as those have their own rules. With `takes_shorthand`, a list may be one item or
    comma-separated text, and text may be a whole number. `spell` writes a name for a message.
    """

    schema: Schema
    aliases: Mapping[str, str] = {}
    foreign: Mapping[str, Foreign] = {}
    converts_scalars: bool = True
    takes_shorthand: bool = False
    spell: Callable[[str], str] = str

    def read(self, given: Mapping[Any, Any]) -> Reading:
        problems: dict[str, str] = {}
        options = alternatives(self.schema, self.schema)
        return Reading(self._object(given, options, "", problems), problems)

    def read_names(self, given: Mapping[Any, Any]) -> dict[str, Any]:
        """The arguments, for a tool that judges their values itself. Raises `ToolError`."""
        arguments, problems = self.read(given)
        if problems:
            raise ToolError(self.refusal(problems))
        return arguments

    def read_checked(self, given: Mapping[Any, Any]) -> dict[str, Any]:
        """As `read_names`, but it also checks presence and types, as an approval relies on them."""
        arguments, problems = self.read(given)
        shape = self._closest_shape(arguments, alternatives(self.schema, self.schema))
        for name in as_list(shape.get("required")):
            if isinstance(name, str) and name not in arguments:
                problems[name] = "missing"
        for name, value in arguments.items():
            wanted = alternatives(properties_of(shape).get(name), self.schema)
            whole = int(value) if isinstance(value, float) and value.is_integer() else value
            if not allows(wanted, whole):
                problems[name] = one_line(f"it must be {' or '.join(_kinds_in(wanted))}", 200)
        if problems:
            raise ToolError(self.refusal(problems))
        return arguments

    def refusal(self, problems: Mapping[str, str]) -> str:
        """What a model is told of a call that is not run."""
        found = "; ".join(f"{place}: {problems[place]}" for place in list(problems)[:_MAX_PROBLEMS])
        options = alternatives(self.schema, self.schema)
        usage = one_line(" or ".join(map(self._usage, options)), 1000)
        return f"Invalid arguments. {found}. Call it again with {usage}."

    def _usage(self, shape: Schema) -> str:
        required = as_list(shape.get("required"))
        listed = (
            f"{self.spell(name)}{'' if name in required else '?'}: "
            + " | ".join(_kinds_in(alternatives(declared, self.schema)))
            for name, declared in properties_of(shape).items()
        )
        return f"{{{', '.join(listed)}}}"

    def _value(self, value: Any, declared: object, place: str, problems: dict[str, str]) -> Any:
        if isinstance(value, int | float) and not self.takes_shorthand:
            return value
        options = alternatives(declared, self.schema)
        if isinstance(value, str) and not allows(options, value):
            if allows(options, 0.5) and value.strip().lower().lstrip("+-") in _NOT_FINITE:
                problems[place] = "not a finite number"  # it would pass a guard's `> limit`
            value = self._from_text(value, options)
        if self.takes_shorthand:
            value = _from_shorthand(value, options)
        if options == [{}] or not allows(options, value):
            return value
        if isinstance(value, Mapping):
            return self._object(value, options, f"{place}.", problems)
        if not isinstance(value, list | tuple):
            return value
        if self.takes_shorthand and len(value) > _MAX_ITEMS:
            problems[place] = f"it has more than {_MAX_ITEMS} items"
            return []
        arrays = [option for option in options if allows([option], value)]
        return [
            self._value(item, _item_schema(arrays, index), f"{place}[{index}]", problems)
            for index, item in enumerate(value)
        ]

    def _object(
        self, given: Mapping[Any, Any], options: list[Schema], path: str, problems: dict[str, str]
    ) -> dict[str, Any]:
        shape = self._closest_shape(given, options)
        properties, required = properties_of(shape), as_list(shape.get("required"))
        others = _schema_of_others(shape)
        read: dict[str, Any] = {}
        for written, value in given.items():
            # If the object takes any name, one that resembles a listed name isn't corrected.
            is_exact = written in properties or others is not None
            name = written if is_exact else self._name_meant(written, properties, not path)
            if name is None:
                if problem := self._problem_with_unknown(written, value, shape, path):
                    problems[path + one_line(str(written), 40)] = problem
                continue
            declared, place = properties.get(name, others), path + self.spell(str(name))
            value = self._value(value, declared, place, problems)
            if name in properties and name not in required and self._is_filler(value, declared):
                continue
            if name not in read or is_blank(read[name]):
                read[name] = value
            elif read[name] != value and not is_blank(value):
                problems[place] = "given twice, under different names"
        return read

    def _closest_shape(self, given: Mapping[Any, Any], options: list[Schema]) -> Schema:
        """Of a union's objects, the one that the given names and tags fit best."""
        if len(options) == 1:
            return options[0]

        def misfits(shape: Schema) -> int:
            properties = properties_of(shape)
            names = {self._name_meant(key, properties, False) or key: key for key in given}
            count = sum(name not in names for name in as_list(shape.get("required")))
            for name, written in names.items():
                if name not in properties:
                    count += _schema_of_others(shape) is None
                    continue
                wanted, value = alternatives(properties[name], self.schema), given[written]
                meant = self._from_text(value, wanted) if isinstance(value, str) else value
                if not (allows(wanted, value) or allows(wanted, meant)):
                    is_tag = all("enum" in option for option in wanted)
                    count += len(given) + 1 if is_tag else 1
            return count

        return min((shape for shape in options if allows([shape], {})), key=misfits, default={})

    def _name_meant(self, written: object, properties: Schema, is_top_level: bool) -> str | None:
        if isinstance(written, str) and written in properties:
            return written
        folded = normalise_argument_name(str(written)[:100])
        if alike := [name for name in properties if normalise_argument_name(name) == folded]:
            return alike[0] if len(alike) == 1 else None
        alias = self.aliases.get(folded) if is_top_level else None
        return alias if alias in properties else None

    def _problem_with_unknown(
        self, written: object, value: object, shape: Schema, path: str
    ) -> str | None:
        if value is None:
            return None
        if path:
            return f"unknown argument (use {one_line(self._usage(shape), 300)})"
        if (foreign := self.foreign.get(normalise_argument_name(str(written)[:100]))) is None:
            return "unknown argument"
        plain = value if isinstance(value, Mapping) else str(value).strip().lower()
        if is_blank(value) or plain in foreign.harmless:
            return None
        return f"it can't be honoured here. {foreign.advice}"

    def _is_filler(self, value: object, declared: object) -> bool:
        """Whether this is a blank that the argument can't hold, and so stands for its absence."""
        if not is_blank(value):
            return False
        options = alternatives(declared, self.schema)
        if isinstance(value, str):  # no date or id is blank
            options = [option for option in options if "format" not in option]
        return not allows(options, value)

    def _from_text(self, text: str, options: list[Schema]) -> Any:
        """A choice in another case, or JSON sent as text."""
        spelt = text.strip().lower()
        choices = [choice for option in options for choice in as_list(option.get("enum"))]
        # Unlike in a name, a dash counts here: it is all that tells the choice -1 from 1.
        if len(alike := [choice for choice in choices if str(choice).lower() == spelt]) == 1:
            return alike[0]
        try:
            value = msgspec.json.decode(spelt if spelt in ("true", "false") else text)
        except (ValueError, RecursionError):
            return text
        if not (self.converts_scalars or isinstance(value, list | dict | None)):
            return text
        if isinstance(value, float) and value.is_integer() and not allows(options, value):
            value = int(value)
        is_one_item = self.takes_shorthand and isinstance(value, dict | None)
        return value if allows(options, value) or is_one_item else text


def properties_of(shape: Schema) -> Schema:
    declared = shape.get("properties")
    return declared if isinstance(declared, dict) else {}


def _kinds_in(options: list[Schema]) -> list[str]:
    """The choices, or else the types, that a value may have besides null."""
    kinds = (kind for o in options for kind in as_list(o.get("enum") or o.get("type") or "any"))
    return list(dict.fromkeys(str(kind) for kind in kinds if kind != "null")) or ["null"]


def _schema_of_others(shape: Schema) -> object:
    """The schema of the names that an object doesn't list, or None if it takes none.

    JSON Schema allows them by default, but the code behind a list of names drops the others.
    """
    if "patternProperties" in shape:
        return {}
    others = shape.get("additionalProperties", "properties" not in shape)
    return None if others is False else others


def _item_schema(arrays: list[Schema], index: int) -> object:
    def in_one(array: Schema) -> object:
        leading = as_list(array.get("prefixItems"))
        return leading[index] if index < len(leading) else array.get("items")

    return in_one(arrays[0]) if len(arrays) == 1 else {"anyOf": list(map(in_one, arrays))}


def _from_shorthand(value: Any, options: list[Schema]) -> Any:
    kinds = _kinds_in(options)
    if isinstance(value, str):
        value = storable(value)
    if kinds == ["array"] and value is not None:
        if isinstance(value, str):
            if value.lstrip().startswith(("[", "{")):
                return value  # broken JSON is no list of words
            value = [item.strip() for item in value.split(",", _MAX_ITEMS)]
        items = value if isinstance(value, list | tuple) else [value]
        return [item for item in items if not is_blank(item)]
    if kinds == ["string"] and type(value) is int and abs(value) < 1e18:
        return str(value)
    return "off" if value is False and "off" in kinds else value
