"""What of a sandbox's settings this machine can enforce, and by what means."""

import sys

from subagents.config.schema import Sandbox
from subagents.tools.shell.sandbox.cgroup import delegated_cgroup
from subagents.tools.shell.sandbox.limits import Limits, kernel_counts_processes
from subagents.tools.shell.sandbox.network import python_program
from subagents.tools.shell.sandbox.seccomp import has_mode_filter
from subagents.tools.shell.sandbox.usage import can_watch_processes

_NO_WAY_TO_LIMIT = "no cgroup is delegated to us, and /proc doesn't list a process's children"


def unenforceable(settings: Sandbox) -> str | None:
    """Why this machine can't do what these settings ask for. Default limits don't count."""
    asked = {"memoryMb": settings.limits.memory_mb, "processes": settings.limits.processes}
    if (key := next((key for key in asked if asked[key]), None)) and not _can_limit():
        return f"sandbox.limits.{key} can't be enforced here: {_NO_WAY_TO_LIMIT}"
    if settings.network.allow_hosts and not python_program():
        return "sandbox.network.allowHosts can't be used here: its proxy needs /usr/bin/python3"
    return None


def in_force(settings: Sandbox) -> list[str]:
    """A line for each thing that binds a run with these settings."""
    limits, network = Limits.of(settings.limits), settings.network
    if sys.platform == "linux" and delegated_cgroup():
        for_memory = for_processes = "by a cgroup"
    elif can_watch_processes():
        for_memory = "by a watcher, as no cgroup is delegated to us"
        for_processes = "by a watcher" + " and RLIMIT_NPROC" * kernel_counts_processes()
    else:
        for_memory = for_processes = "not enforced"
    hosts = ", ".join(network.allow_hosts) or "none"
    if network.allow_hosts and network.allow_networks:
        hosts += f"; at public addresses, or in {', '.join(network.allow_networks)}"
    if_smaller = "" if settings.limits.tmp_mb else " or half the free disk"
    return [
        f"workspaceAccess: {settings.workspace_access}",
        f"allowHosts: {hosts}",
        f"memoryMb: {limits.memory_mb}, {for_memory}",
        f"processes: {limits.processes}, {for_processes}",
        f"tmpMb: {limits.tmp_mb}{if_smaller}, by a watcher",
    ]


def missing_guards() -> list[str]:
    """What every sandbox lacks on this machine."""
    missing = []
    if not _can_limit():
        missing.append(f"a sandbox's memory and processes are not limited: {_NO_WAY_TO_LIMIT}")
    if not has_mode_filter():
        missing.append("a sandbox can make set-user-id files on this kind of processor")
    return missing


def _can_limit() -> bool:
    return can_watch_processes() or bool(delegated_cgroup())
