"""MCP servers in other products' form: an `mcpServers` block, or a file such as `.mcp.json`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from subagents.config.files import (
    PROJECT_VARIABLES,
    Includes,
    merge,
    read_text,
    substitute,
    user_path,
)
from subagents.config.importers.block import Block
from subagents.config.keys import KeyReport
from subagents.config.schema import Document, McpServer
from subagents.errors import ConfigError

_ADDRESS_KEYS = ("command", "url", "httpUrl", "serverUrl")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*=[ \t]*(?:"((?:\\.|[^"\\])*)"|'([^']*)'|(.*))""",
    re.MULTILINE,
)
# JSON has no comments, so people write them as keys.
_NOT_SERVERS = ("$", "_", "//")
# A file in one of these belongs to the project above it.
_SETTINGS_FOLDERS = (".vscode", ".cursor", ".gemini", ".claude", ".roo")
_FILTERS = {
    **dict.fromkeys(("includeTools", "tools"), "include"),
    **dict.fromkeys(("excludeTools", "disabledTools"), "exclude"),
}


def take_servers(raw: dict[str, Any]) -> Any:
    """Remove and return a config's `mcpServers`, or all of it if it is only a map of servers."""
    if "mcpServers" in raw:
        return raw.pop("mcpServers")
    if not holds_only_servers(raw):
        return {}
    servers = _bare_map(raw.get("servers")) or _bare_map(raw)
    raw.clear()
    return servers


def with_variables(
    raw: dict[str, Any], folder: Path, environ: Mapping[str, str], unset: set[str]
) -> Any:
    """A config with its variables filled in. `mcp` takes the forms that editors' files use too."""
    for_servers = {**_variables_for(folder, {}), **environ}
    return {
        key: substitute(section, for_servers, unset, "server")
        if key == "mcp"
        else substitute(section, environ, unset)
        for key, section in raw.items()
    }


def holds_only_servers(content: dict[str, Any]) -> bool:
    """Whether this is a file such as `.mcp.json`, with nothing of a config's in it."""
    has_ours = content.keys() & set(Document.__struct_encode_fields__)
    servers = "mcpServers" in content or _bare_map(content.get("servers")) or _bare_map(content)
    return bool(servers) and not has_ours


def _bare_map(value: Any) -> dict[str, Any]:
    entries = {k: v for k, v in value.items() if k != "$schema"} if isinstance(value, dict) else {}
    are_servers = (isinstance(v, dict) and v.keys() & set(_ADDRESS_KEYS) for v in entries.values())
    return entries if all(are_servers) else {}


@attrs.frozen
class ServerImporter:
    """Adds such servers to `mcp.servers`. The names of variables that aren't set go in `unset`."""

    report: KeyReport
    includes: Includes
    environ: Mapping[str, str]
    unset: set[str]

    def add_to(self, raw: dict[str, Any], inline: Any, folder: Path) -> None:
        """`mcp.servers` overrides what is imported, key by key. Otherwise the first wins."""
        servers = self._convert(inline, folder, self.report)
        for name in raw.get("mcp", {}).get("files", ()):
            path = folder / user_path(name)
            report = KeyReport(str(path))
            content = self.includes.read(path)
            if not isinstance(content, dict):
                raise report.error("", "expected an object")
            written = content.get("mcpServers", content.get("servers", content))
            for key, server in self._convert(written, path.parent, report).items():
                if servers.setdefault(key, server) is not server:
                    report.warnings.append(f'the server "{key}" is left out: it is defined earlier')
            self.report.warnings += [f"{path}: {warning}" for warning in report.warnings]
        if servers:
            section = raw.setdefault("mcp", {})
            section["servers"] = merge(servers, section.get("servers", {}))
        for name, server in raw.get("mcp", {}).get("servers", {}).items():
            self._add_env_file(Block(server, f"mcp.servers.{name}", self.report), folder)

    def _add_env_file(self, block: Block, folder: Path) -> None:
        """The server's own `env` wins. A missing file only warns, as Git often ignores these."""
        if not (name := block.take("envFile", str)) or block.raw.get("enabled") is False:
            return
        path = folder / user_path(name)
        try:
            block.raw["env"] = _variables_in(read_text(path)) | block.raw.get("env", {})
        except ConfigError as error:
            self.report.warnings.append(f"{block.path}.envFile is left out: {error}")
        else:
            self.includes.files.append(os.path.realpath(path))  # to keep its keys from children

    def _convert(self, written: Any, folder: Path, report: KeyReport) -> dict[str, Any]:
        if not isinstance(written, dict):
            raise report.error("mcpServers", "expected an object with an entry for each server")
        project = folder.parent if folder.name in _SETTINGS_FOLDERS else folder
        variables = _variables_for(project, self.environ)
        servers = {}
        for name, server in written.items():
            if name.startswith(_NOT_SERVERS) and isinstance(server, str):
                continue
            if not isinstance(server, dict):
                raise report.error(f"mcpServers.{name}", "expected an object")
            filled = substitute(server, variables, self.unset, "editor")
            block = Block(filled, f"mcpServers.{name}", report)
            servers[name] = _in_our_keys(block, project)
            # What is ignored is reported later, under `mcp.servers`.
            KeyReport(report.source).check(servers[name], McpServer, block.path)
        return servers


def _variables_for(project: Path, environ: Mapping[str, str]) -> dict[str, str]:
    built_in = dict.fromkeys(PROJECT_VARIABLES, str(project)) | {"userHome": str(user_path("~"))}
    return {**environ, **built_in}


def _variables_in(text: str) -> dict[str, str]:
    """Parse a `.env` file. Only a value in double quotes has escapes, and none is expanded."""
    return {
        name: re.sub(r'\\([n"\\])', lambda escape: escape[1].replace("n", "\n"), double)
        or single
        or re.split(r"(?:^|\s)#", bare)[0].strip()
        for name, double, single, bare in _ASSIGNMENT.findall(text)
    }


def _in_our_keys(block: Block, project: Path) -> dict[str, Any]:
    server = block.raw
    if url := block.take("httpUrl", str) or block.take("serverUrl", str):
        server["url"] = url
    if transport := block.take("type", str):
        server.setdefault("transport", transport.strip().lower())
    for theirs, ours in _FILTERS.items():
        if names := block.take(theirs, list[str]):
            server["toolFilter"] = merge(server.get("toolFilter", {}), {ours: names})
    if args := block.take("args", list[str | int | float]):
        server["args"] = [str(arg) for arg in args]
    if env_file := block.take("envFile", str):
        server["envFile"] = str(project / user_path(env_file))
    if "command" in server:
        server["cwd"] = str(project / user_path(block.take("cwd", str) or ""))
    return server
