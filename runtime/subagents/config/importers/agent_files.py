"""Agents defined in Markdown, as for Claude Code, opencode, Gemini CLI and Copilot."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from subagents.config.files import merge, read_text, user_path
from subagents.config.importers.agent_file_tools import RESTRICTING_KEYS, tool_lists
from subagents.config.importers.block import Block
from subagents.config.importers.foreign_names import model_spellings
from subagents.config.importers.front_matter import has_front_matter, split_front_matter
from subagents.config.keys import KeyReport, nearest_key
from subagents.config.schema import Count, Duration
from subagents.config.settings import AGENT_ID
from subagents.errors import ConfigError

MALFORMED = "its file is malformed"

_KNOWN_KEYS = frozenset(
    {*RESTRICTING_KEYS, "name", "description", "model", "hooks", "maxturns", "timeoutmins"}
)
_NAME = re.compile(r"^name *:([^#\n]+)", re.IGNORECASE | re.MULTILINE)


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
    The file tools protect those paths, as a child that changed one could grant itself more.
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
    # A folder's path covers the files in it, except those that link to somewhere else.
    real = [Path(os.path.realpath(path)) for path in paths]
    covered = set(real[: len(folders)])
    return files, [str(path) for path in real if covered.isdisjoint(path.parents)]


def is_agent_file(text: str) -> bool:
    """Front matter alone doesn't tell, as a task file may have some with a title or a date."""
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
    """A malformed file still claims its id, or that agent would run without the file's limits."""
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
    entry |= {"tools": tool_lists(block), "subagents": {k: v for k, v in limits.items() if v}}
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
        if meant := nearest_key(str(key), RESTRICTING_KEYS):
            raise own.error(key, f'unknown key; did you mean "{meant}"?')
        report.ignored.append(f"{path}: {key}")
    report.warnings += [f"{path}: {warning}" for warning in own.warnings]
    return file
