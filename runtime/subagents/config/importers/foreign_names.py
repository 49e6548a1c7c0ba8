"""What other products call our tools, and the models that we reach."""

import re

# From OpenClaw, Claude Code, Codex, Gemini CLI, opencode and Copilot, without `_` or `-`.
OTHER_TOOL_NAMES = {
    "exec": (
        *("bash", "shell", "runshellcommand", "execcommand", "shellcommand", "localshell"),
        *("execute", "runcommands", "runinterminal"),
    ),
    "process": ("bashoutput", "killshell", "killbash"),
    "read": ("readfile", "readmanyfiles"),
    "write": ("writefile", "createfile"),
    "edit": ("editfile", "editfiles", "multiedit", "replace"),
    "glob": ("ls", "list", "listdirectory", "listdir", "filesearch"),
    "grep": ("grepsearch", "searchfilecontent", "grepfiles", "textsearch"),
    "web_fetch": ("webfetch", "fetch", "group:openclaw"),
    "sessions_spawn": ("task", "agent", "subagent", "spawnagent"),
}
# Copilot's sets of tools.
_TOOL_SETS = {
    "search": ("glob", "grep"),
    "codebase": ("read", "glob", "grep"),
    "web": ("web_fetch",),
}
_COPILOT_SETS = ("search", "web", "read", "edit", "execute", "runcommands")
_MAKERS = {
    "claude": "anthropic",
    "gpt": "openai",
    "o3": "openai",
    "o4": "openai",
    "gemini": "google",
}


def our_tools(written: str) -> tuple[str, ...]:
    """Our names for another product's tool. An unknown name is returned as it is."""
    if written.lower().startswith("mcp__"):
        server, _, tool = written[len("mcp__") :].partition("__")
        return (_mcp_tool_name(server, tool),)
    group, slash, name = written.rpartition("/")
    if slash and group.lower() not in _COPILOT_SETS:
        return (_mcp_tool_name(group, name),)
    folded = re.sub(r"[_-]", "", (group if name == "*" and slash else name).lower())
    for ours, others in OTHER_TOOL_NAMES.items():
        if folded == ours or folded in others:
            return (ours,)
    return _TOOL_SETS.get(folded, (written,))


def _mcp_tool_name(server: str, tool: str) -> str:
    return re.sub(r"[^\w*-]", "_", f"{server[:30]}__{tool or '*'}")


def model_spellings(written: str) -> tuple[str, ...]:
    """Our names that this one may stand for, the likeliest first. `inherit` stands for none."""
    # As in "sonnet[1m]" and "Claude Sonnet 4.5 (copilot)".
    bare = re.sub(r"\s+", "-", re.sub(r"\s*[\[(].*", "", written.strip()).lower())
    if bare in ("", "inherit", "default", "auto"):
        return ()
    maker = _MAKERS.get(bare.partition("-")[0])
    if maker == "anthropic":
        bare = bare.replace(".", "-")
    return tuple(dict.fromkeys([written.strip(), bare, *([f"{maker}/{bare}"] if maker else [])]))
