"""Spotting a tool call that a server left in a reply's text, in any of the usual notations."""

import re
from collections.abc import Collection

_QUOTED = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
# Each choice begins with a plain character, which lets a search skip quickly through other text.
_MARKUP = re.compile(
    r"<(?:\w+:)?(?:tool_calls?|function_calls?|tool_use|invoke)[ >]|<function=|\[TOOL_CALLS\]"
    r"|<\|(?:python_tag|tool_call\w*)\|?>|<\uff5ctool\u2581call|to=(?<!\wto=)functions\."
)
_BARE_JSON = re.compile(
    r'\s*(?:```\w*\s*)?\[?\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]{1,100})"'
    r'\s*,\s*"(?:arguments|parameters)"\s*:'
)
_NAME_WITHIN = 200
_MOST_CHARS = 200_000


def tool_called_in(text: str, tools: Collection[str], may_be_json: bool) -> str | None:
    """The tool that `text` tries to call. Markup in backticks only speaks of a call."""
    text = text[:_MOST_CHARS]
    if not may_be_json and (bare := _BARE_JSON.match(text)) and bare[1] in tools:
        return bare[1]
    if not _MARKUP.search(text):
        return None
    unquoted = _QUOTED.sub("", text)
    for markup in _MARKUP.finditer(unquoted):
        after = unquoted[markup.end() : markup.end() + _NAME_WITHIN]
        # A name that is called has punctuation or a line's end after it. In prose it has a space.
        for name in re.findall(r"[\w-]+(?=[\"'<>\[({:\n]| ?[{<])", after):
            if name in tools:
                return str(name)
    return None
