"""Agents defined in Markdown, as for Claude Code, opencode, Gemini CLI and Copilot."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from subagents.config.files import merge, read_text, user_path
from subagents.config.foreign_names import model_spellings, our_tools
from subagents.config.front_matter import has_front_matter, split_front_matter
from subagents.config.keys import KeyReport
from subagents.config.restrictions import Block
from subagents.config.schema import Count, Duration
from subagents.config.settings import AGENT_ID
from subagents.errors import ConfigError

MALFORMED = "its file is malformed"

_ALLOW_KEYS = ("tools", "allowedtools")
_RESTRICTING_KEYS = (
    *(*_ALLOW_KEYS, "disallowedtools", "readonly"),
    *("permission", "permissions", "permissionmode"),
)
_KNOWN_KEYS = frozenset(
    {*_RESTRICTING_KEYS, "name", "description", "model", "hooks", "maxturns", "timeoutmins"}
)
_CHANGING_TOOLS = ["write", "edit", "exec"]
# One entry of a list on a line: a name, and perhaps a rule in brackets, which may hold commas.
_ENTRY = re.compile(r"""[^\s,;()\[\]"'“”‘’`]+(?:\s?\([^)]*\)?)?""")
_NAME = re.compile(r"^name *:([^#\n]+)", re.IGNORECASE | re.MULTILINE)
_EXCEPT = re.compile(r"\b(?:except|excluding|but not|without)\b(?![^(]*\))", re.IGNORECASE)


@attrs.frozen
class _Rule:
    """An entry of opencode's `permissions`."""

    action: str
    effect: str
    resource: str = "*"


@attrs.frozen
class AgentFile:
    """One definition: an entry as the config would have it, and the models that it would like."""

    path: Path
    name: str
    entry: dict[str, Any]
    models: tuple[str, ...]
    disabled: bool = False
    problem: str | None = None

    def agent_id(self) -> str:
        """Its name, or else its file's, as an id. Raises `ConfigError`."""
        for name in (self.name, self.path.stem):
            plain = unicodedata.normalize("NFKD", name.lower()).encode("ascii", "ignore").decode()
            if AGENT_ID.fullmatch(slug := re.sub(r"[^a-z0-9_]+", "-", plain).strip("-_")):
                return slug
        raise KeyReport(str(self.path)).error("name", f"it must match {AGENT_ID.pattern}")

    def add_to(self, own: dict[str, Any]) -> tuple[str, ...]:
        """Fill in a config's entry, and give the models that still apply.

        The config's keys override the file's, but instructions and restrictions add up.
        """
        entry, both = merge(self.entry, own), (self.entry, own)
        if texts := [each["instructions"] for each in both if each.get("instructions")]:
            entry["instructions"] = "\n\n".join(texts)
        for key in ("deny", "ask"):
            if names := [name for each in both for name in each.get("tools", {}).get(key, ())]:
                entry["tools"][key] = names
        own.update(entry)
        return () if "model" in own or "model" in own.get("subagents", {}) else self.models


def add_agent_files(
    entries: dict[str, Block], section: dict[str, Any], folder: Path, report: KeyReport
) -> tuple[dict[str, AgentFile], list[str]]:
    """Add what `agents.dirs` and each `instructionsFile` define to `entries`.

    Returns each agent's file, with the models that still apply, and the real paths that were read.
    """
    folders = [folder / user_path(name) for name in section.get("dirs", ())]
    files = _read_folders(folders, report)
    for agent_id, block in entries.items():
        if name := block.raw.get("instructionsFile"):
            files[agent_id] = read_agent_file(folder / user_path(name), report)
    for agent_id, file in files.items():
        block = entries.setdefault(agent_id, Block({}, f"agents.{agent_id}", report))
        files[agent_id] = attrs.evolve(file, models=file.add_to(block.raw))
    paths = [*folders, *(file.path for file in files.values())]
    if name := (defaults := section.get("defaults", {})).get("instructionsFile"):
        shared = read_agent_file(folder / user_path(name), report)
        shared.add_to(defaults)
        paths.append(shared.path)
    # A file in a folder needs no mention, unless it is a link to somewhere else.
    real = [Path(os.path.realpath(path)) for path in paths]
    covered = set(real[: len(folders)])
    return files, [str(path) for path in real if covered.isdisjoint(path.parents)]


def is_agent_file(text: str) -> bool:
    """A task may have front matter too, with a title or a date."""
    keys = r"^(name|description|tools)\s*:"
    return has_front_matter(text) and bool(re.search(keys, text, re.IGNORECASE | re.MULTILINE))


def _read_folders(folders: list[Path], report: KeyReport) -> dict[str, AgentFile]:
    """The agents in these folders and below them, by id. Of two with one id, the first wins."""
    agents: dict[str, AgentFile] = {}
    for folder in folders:
        if not folder.is_dir():
            raise report.error("agents.dirs", f"{folder} is not a folder")
        for path in _markdown_files(folder):
            if (file := _read_listed(path, report)) is None or file.disabled:
                continue
            try:
                agent_id = file.agent_id()
            except ConfigError as error:
                report.warnings.append(f"{error}, so it is left out")
                continue
            if (first := agents.setdefault(agent_id, file)) is not file:
                report.warnings.append(f'{path} is left out: {first.path} is "{agent_id}" too')
    return agents


def _read_listed(path: Path, report: KeyReport) -> AgentFile | None:
    """A malformed file keeps its id, or that would get the defaults and none of its limits."""
    text = ""
    try:
        if has_front_matter(text := read_text(path)):
            return read_agent_file(path, report)
    except ConfigError as error:
        report.warnings.append(f"{error}. Its agent can't be used")
        name = named[1] if (named := _NAME.search(text)) else path.stem.removesuffix(".agent")
        entry = {"description": f"Can't be used: {MALFORMED}.", "tools": {"deny": ["*"]}}
        return AgentFile(path, name, entry, (), problem=f"{MALFORMED} ({error})")
    report.ignored.append(f"{path} (no front matter)")
    return None


def _markdown_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(".md") and not name.startswith("."):
                yield Path(parent, name)


def read_agent_file(path: Path, report: KeyReport) -> AgentFile:
    """Raises `ConfigError`. Variables are not filled in, as instructions often show some."""
    own = KeyReport(str(path))
    try:
        fields, body = split_front_matter(read_text(user_path(path)), _KNOWN_KEYS)
    except ValueError as error:
        raise own.error("front matter", str(error)) from None
    block = Block({key: value for key, value in fields.items() if value != ""}, "", own)
    entry = {"instructions": body, "description": block.take("description", str)}
    turns = block.take("maxturns", Count) or block.take("steps", Count)
    limits = {
        "budget": turns and {"turns": turns},
        "runTimeoutSeconds": (block.take("timeoutmins", Duration) or 0) * 60,
    }
    entry |= {"tools": _tool_lists(block), "subagents": {k: v for k, v in limits.items() if v}}
    models = block.take("model", str | list[str]) or []
    models = [models] if isinstance(models, str) else models
    file = AgentFile(
        path,
        name=block.take("name", str) or path.stem.removesuffix(".agent"),
        entry={key: value for key, value in entry.items() if value},
        models=tuple(spelling for model in models for spelling in model_spellings(model)),
        disabled=bool(block.take("disable", bool)),
    )
    if block.take("isolation", str):
        own.warnings.append("isolation is not applied: ask for a worktree when you spawn it")
    for key in block.raw:
        if meant := difflib.get_close_matches(key, _RESTRICTING_KEYS, n=1, cutoff=0.85):
            raise own.error(key, f'unknown key; did you mean "{meant[0]}"?')
        report.ignored.append(f"{path}: {key}")
    report.warnings += [f"{path}: {warning}" for warning in own.warnings]
    return file


def _tool_lists(block: Block) -> dict[str, list[str]]:
    lists: dict[str, list[str]] = {"allow": [], "alsoAllow": [], "deny": [], "ask": []}
    for key in _ALLOW_KEYS:
        if isinstance(block.raw.get(key), dict):
            # opencode switches tools on and off, and leaves the others as they are.
            switches = block.take(key, dict[str, bool])
            for name, is_on in switches.items():
                if name != "*":
                    lists["alsoAllow" if is_on else "deny"] += our_tools(name)
            if switches.get("*") is False:
                _allow_only(lists, lists["alsoAllow"])
        elif (line := _line(block, key)) is not None:
            names, *left_out = map(_names, _EXCEPT.split(line))
            lists["deny"] += [ours for each in left_out for ours in _denied(each)]
            if not _means_all(names):
                _allow_only(lists, [ours for name in names for ours in _granted(block, key, name)])
    lists["deny"] += _denied(_names(_line(block, "disallowedtools") or ""))
    _add_permissions(block, lists)
    is_plan = block.take("permissionmode", str) == "plan"
    if block.take("readonly", bool) or is_plan:
        lists["deny"] += _CHANGING_TOOLS
    if "PreToolUse" in str(block.raw.get("hooks")):
        block.fail_closed("hooks.PreToolUse", "write, edit and exec are off")
        lists["deny"] += _CHANGING_TOOLS
    return {key: list(dict.fromkeys(names)) for key, names in lists.items() if names}


def _allow_only(lists: dict[str, list[str]], tools: list[str]) -> None:
    lists["allow"] += tools
    lists["deny"] += [] if tools else ["*"]  # an empty `allow` would allow everything


def _add_permissions(block: Block, lists: dict[str, list[str]]) -> None:
    """opencode's rules. One for only some commands or paths counts at its strictest."""
    written = block.take("permission", str | dict[str, Any]) or {}
    rules: dict[str, Any] = {"*": written} if isinstance(written, str) else written
    for each in block.take("permissions", list[_Rule]) or ():
        earlier = rules.get(each.action)
        rules[each.action] = (earlier if isinstance(earlier, dict) else {}) | {
            each.resource: each.effect
        }
    permitted: list[str] = []
    denies_the_rest = False
    for name, rule in rules.items():
        verdicts = list(rule.values()) if isinstance(rule, dict) else [rule]
        tools = ["write", "edit"] if name == "edit" else our_tools(name)
        if all(verdict in ("allow", "ask") for verdict in verdicts):
            permitted += tools
            lists["ask"] += tools if "ask" in verdicts else []
        elif name == "*":
            permitted, denies_the_rest = [], True  # the last rule that matches wins
        else:
            lists["deny"] += tools
            if any(verdict != "deny" for verdict in verdicts):
                block.fail_closed(f"permission.{name}", f"{tools[0]} is off")
    if denies_the_rest:
        if listed := lists["allow"]:
            permitted = [tool for tool in permitted if tool in listed]
        lists["allow"], lists["alsoAllow"] = [], []
        _allow_only(lists, permitted)


def _line(block: Block, key: str) -> str | None:
    written = block.take(key, str | list[str])
    return ",".join(written) if isinstance(written, list) else written


def _names(line: str) -> list[str]:
    return [name for name in _ENTRY.findall(line) if name not in ("-", "and", "for")]


def _denied(names: list[str]) -> list[str]:
    return [ours for name in names for ours in ([name] if "(" in name else our_tools(name))]


def _means_all(names: list[str]) -> bool:
    return "*" in names or " ".join(names).lower() in ("all", "all tools", "inherit", "null", "~")


def _granted(block: Block, key: str, written: str) -> tuple[str, ...]:
    name, _, rule = written.partition("(")
    tools = our_tools(name.strip())
    if tools == ("sessions_spawn",):
        block.report.warnings.append(f'{key}: "{name}" is left out: a sub-agent never spawns')
        return ()
    if rule.strip(" *:)"):
        block.report.warnings.append(
            f'{key}: "{written}" can\'t be applied here, so it is left out'
        )
        return ()
    return tools
