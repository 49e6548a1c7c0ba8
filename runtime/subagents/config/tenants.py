"""Loading `tenants` and `server.tokens`."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from subagents.config.files import user_path
from subagents.config.hosts import check_hosts
from subagents.config.keys import KeyReport
from subagents.config.schema import Server, Tenant, Tenants
from subagents.config.settings import AGENT_ID, UNSET_VARIABLE


def resolved_tenants(section: dict[str, Any], folder: Path, report: KeyReport) -> Tenants:
    """Each entry with the defaults applied, and real paths. Raises `ConfigError`.

    `workspace` isn't inherited: in the defaults, it is where every tenant's own folder goes.
    """

    def resolved(raw: dict[str, Any], path: str) -> Tenant:
        tenant = msgspec.convert(raw, Tenant, strict=False)
        check_hosts(tenant.allow_hosts or (), f"{path}.allowHosts", report)
        if not tenant.workspace:
            return tenant
        if unset := UNSET_VARIABLE.search(tenant.workspace):
            raise report.error(f"{path}.workspace", f"the variable {unset[1]} is not set")
        return replace(tenant, workspace=os.path.realpath(folder / user_path(tenant.workspace)))

    defaults, entries = section.get("defaults", {}), {}
    for name, entry in section.get("entries", {}).items():
        _check_id(name, path := f"tenants.entries.{name}", report)
        entries[name] = resolved(defaults | {"workspace": None} | entry, path)
    return Tenants(resolved(defaults, "tenants.defaults"), entries)


def check_tokens(server: Server, report: KeyReport) -> None:
    seen = {server.token.strip()} if isinstance(server.token, str) else set()
    for index, confined in enumerate(server.tokens):
        path = f"server.tokens[{index}]"
        _check_id(confined.tenant, f"{path}.tenant", report)
        if not isinstance(confined.token, str):
            report.warnings.append(f"{path}.token can't be read, so it opens nothing")
            continue
        token = confined.token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise report.error(f"{path}.token", "a token is one line of ASCII, and not empty")
        if token in seen:
            raise report.error(f"{path}.token", "it is the same as another token")
        seen.add(token)


def _check_id(name: object, path: str, report: KeyReport) -> None:
    if not (isinstance(name, str) and AGENT_ID.fullmatch(name)):
        raise report.error(path, f'the id "{name}" must match {AGENT_ID.pattern}')
