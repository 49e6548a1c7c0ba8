"""Reading a handoff from a file: JSON5, or Markdown with a heading for each part."""

import difflib
import re
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import msgspec
from markdown_it import MarkdownIt

from subagents.config.files import read_json5, read_text, user_path
from subagents.domain.handoff import OPTIONAL_PARTS, REQUIRED_PARTS, Handoff
from subagents.errors import InvalidRequest

_PARTS = (*REQUIRED_PARTS, *OPTIONAL_PARTS)
_CLOSING = "when_you_finish"


class _Heading(NamedTuple):
    part: str
    tag: str
    start: int
    end: int
    after_colon: str


def read_handoff(path: Path) -> Handoff:
    """Raises `InvalidRequest`, or `ConfigError` for a file that can't be read."""
    content = read_content(path)
    parts = parts_of(content, path)
    if missing := missing_parts(parts):
        form = 'a heading, such as "## Objective"' if isinstance(content, str) else "a key"
        raise InvalidRequest(f"{path}: the handoff lacks {', '.join(missing)} (each is {form})")
    closing = parts.pop(_CLOSING, "")
    handoff = Handoff(**parts)
    for known in (handoff, attrs.evolve(handoff, silent=True)):
        if known.render().endswith(f"\n{closing}") or not closing:
            return known
    return attrs.evolve(handoff, output=f"{handoff.output}\n\n{closing}")


def read_content(path: Path) -> str | dict[str, Any]:
    """A JSON5 file's object, or any other file's text."""
    text = read_text(path := user_path(path))
    if path.suffix.lower() not in (".json", ".json5") and not re.match(r"\s*(\{|//|/\*)", text):
        return text
    if not isinstance(content := read_json5(path), dict):
        raise InvalidRequest(f"{path}: expected an object")
    return content


def is_handoff(keys: dict[str, Any]) -> bool:
    return any(_named(key, _PARTS) for key in keys)


def parts_of(content: str | dict[str, Any], path: Path) -> dict[str, Any]:
    return _from_markdown(content) if isinstance(content, str) else _from_object(content, path)


def missing_parts(parts: dict[str, Any]) -> list[str]:
    return [part for part in REQUIRED_PARTS if not "".join(parts.get(part, "")).strip()]


def _named(written: str, names: tuple[str, ...]) -> str | None:
    """The name with the same letters, plural or not, as `**2. Input**` has those of `inputs`."""
    letters = "".join(filter(str.isalpha, written)).lower().removesuffix("s")
    return next((n for n in names if n.replace("_", "").removesuffix("s") == letters), None)


def _from_object(content: dict[str, Any], path: Path) -> dict[str, Any]:
    names, parts = (*_PARTS, "silent"), {}
    for key, value in content.items():
        if (name := _named(key, names)) is None:
            nearest = difflib.get_close_matches(key, names, n=1)
            hint = f'did you mean "{nearest[0]}"?' if nearest else f"use {', '.join(names)}"
            raise InvalidRequest(f"{path}: {key}: unknown key; {hint}")
        if name in parts:
            raise InvalidRequest(f"{path}: {name} is given twice")
        kind: Any = {"objective": str, "silent": bool}.get(name, str | list[str])
        try:
            if value is not None:
                parts[name] = msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"{path}: {key}: {error}") from None
    return parts


def _from_markdown(text: str) -> dict[str, Any]:
    """Nothing but a title is dropped: other headings stay in the part that they are in."""
    lines, headings = text.split("\n"), _headings(text)
    ends = [heading.start for heading in headings[1:]]
    parts: dict[str, Any] = {}
    for heading, end in zip(headings, [*ends, None], strict=False):
        body = "\n".join([heading.after_colon, *lines[heading.end : end]]).strip()
        parts[heading.part] = f"{parts.get(heading.part, '')}\n\n{body}".strip()
    if parts.get("context"):
        preamble = re.sub(r"\A\s*#[ \xa0].*", "", "\n".join(lines[: headings[0].start]))
        parts["context"] = f"{preamble.strip()}\n\n{parts['context']}".strip()
    return parts


def _headings(text: str) -> list[_Heading]:
    found = []
    # On many keyboards, the key that types "#" makes the space after it a no-break one.
    tokens = MarkdownIt().disable("inline").parse(text.replace("#\xa0", "# "))
    for token, inline in pairwise(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            title, _, rest = inline.content.partition(":")
            if part := _named(title, (*_PARTS, _CLOSING)):
                start, end = token.map
                found.append(_Heading(part, token.tag, start, end, rest.lstrip("*_ ")))
    # "### Output" belongs to what it is under, if there is a "## Output" too.
    top = {heading.part: heading.tag for heading in sorted(found, reverse=True)}
    return [heading for heading in found if heading.tag == top[heading.part]]
