"""Spawn arguments of other products that would change where or what the child is.

An unknown argument is otherwise ignored with a warning, which here would start the wrong child.
"""

from typing import Any

from subagents.domain.spelling import fold, is_blank
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest

_PLACE = "Name the folder to work in with cwd"
_TOOLS = "List the tools that it may use in tools"

# Each folded name, with the values that ask for what happens anyway, and the advice for others.
_ARGUMENTS: dict[str, tuple[tuple[object, ...], str]] = {
    "context": (("isolated",), "The sub-agent sees only its task, so put what it needs there"),
    "forkcontext": ((), "The sub-agent sees only its task, so put what it needs there"),
    "resumesessionid": ((), "To continue a sub-agent, use sessions_send"),
    "placement": (("local", {"kind": "local"}), "Leave it out"),
    **dict.fromkeys(("projectid", "projectgiturl"), ((), _PLACE)),
    "isolation": ((), "For a Git worktree, set worktree to true"),
    **dict.fromkeys(("toolsallow", "allowedtools", "toolsdeny", "disallowedtools"), ((), _TOOLS)),
    "readonly": ((), _TOOLS),
    **dict.fromkeys(("agent", "agenttype", "subagenttype"), ((), "Use agentId, from agents_list")),
}


def refuse_unsupported(values: dict[Any, Any]) -> None:
    """Remove those that ask for nothing new. Raises `InvalidRequest` for any other."""
    for key in [key for key in values if fold(str(key)) in _ARGUMENTS]:
        harmless, advice = _ARGUMENTS[fold(str(key))]
        value = values.pop(key)
        plain = value.strip().lower() if isinstance(value, str) else value
        if not is_blank(value) and plain not in (False, "false", "null", "none", *harmless):
            asked = one_line(f"{key}: {value}", 80)
            raise InvalidRequest(f"{asked} can't be honoured here. {advice}")
