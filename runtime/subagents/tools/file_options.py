"""Arguments of other products' file tools that ask for less than ours would do.

An unknown argument is otherwise ignored with a warning, which here would come after the damage.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs

from subagents.domain.spelling import fold, is_blank
from subagents.errors import ToolError
from subagents.tools.tool import Tool, ToolContext, ToolOutput

# Each folded name, with the values that ask for what the tool does anyway.
_Harmless = Mapping[str, tuple[str, ...]]

_OFF = ("false", "0", "none", "null")
_TRIALS: _Harmless = dict.fromkeys(("dryrun", "preview"), _OFF)
_PARTIAL_WRITES: _Harmless = {
    **dict.fromkeys(("append", "prepend", "createonly", "offset"), _OFF),
    **dict.fromkeys(("line", "startline", "endline", "insertline"), _OFF),
    "mode": ("w", "wt", "w+", "write", "overwrite", "rewrite", "replace"),
    "overwrite": ("true", "1"),
}
_OPTIONS: dict[str, tuple[_Harmless, str]] = {
    "write": ({**_TRIALS, **_PARTIAL_WRITES}, "It replaces the whole file. For a part, use edit"),
    "edit": (_TRIALS, "It always makes the change"),
}


def refusing_other_options(tool: Tool) -> Tool:
    """`write` or `edit`, which first refuses a call that has one of these arguments."""
    return attrs.evolve(tool, run=partial(_run, tool))


async def _run(tool: Tool, given: dict[str, Any], context: ToolContext) -> str | ToolOutput:
    options, advice = _OPTIONS[tool.schema.name]
    for key, value in given.items():
        harmless = options.get(fold(key))
        if harmless and not is_blank(value) and str(value).strip().lower() not in harmless:
            raise ToolError(f'{tool.schema.name} has no "{key}", so nothing changed. {advice}.')
    return await tool.run(given, context)
