"""The bubblewrap sandbox that a sandboxed child's commands run in."""

import math
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import IO

import attrs
import trio

from subagents.domain.text import one_line
from subagents.env import current_env
from subagents.errors import ToolError, describe
from subagents.runloop import run_blocking
from subagents.tools.files.workspace import Workspace
from subagents.tools.shell.environment import UNATTENDED
from subagents.tools.shell.processes import Command, Output, open_process, run_command
from subagents.tools.shell.sandbox.mount_sources import MountSources
from subagents.tools.shell.sandbox.mounts import Guarded, mount_options
from subagents.tools.shell.sandbox.seccomp import has_mode_filter, mode_filter

GIT_CONFIG = Path("/etc/gitconfig")
ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "GIT_CONFIG_SYSTEM": str(GIT_CONFIG),
    **UNATTENDED,
}

# `--share-net` keeps the run's own network namespace, which has only a loopback.
_ISOLATION = ("--unshare-all", "--share-net", "--die-with-parent", "--cap-drop", "ALL")
_PROBE_SECONDS = 20


@attrs.frozen
class Shared:
    """What the sandboxes of one run have in common: a `/tmp`, and namespaces with a loopback.

    Each command still has its own processes and mounts, so that all it started ends with it.
    """

    tmp: Path | None
    namespaces: dict[str, int]
    until_end: ExitStack
    # `guard.py` keeps these from one command to the next. `notes` are for the model.
    reserved: set[Path] = attrs.Factory(set)
    own_repositories: set[Path] = attrs.Factory(set)
    unchanged_for_git: set[Path] = attrs.Factory(set)
    notes: list[str] = attrs.Factory(list)


@asynccontextmanager
async def open_shared(tmp: Path | None) -> AsyncIterator[Shared]:
    """Raises `ToolError` or `OSError`. With no `tmp`, each command gets an empty one."""
    # It only makes the namespaces, which then last for as long as we have them open.
    maker = [_program("bwrap", "bubblewrap"), "--unshare-user-try", "--unshare-net"]
    maker += ["--dev-bind", "/", "/", "--", "/bin/sh", "-c", "echo $$; read _"]
    if tmp:
        await run_blocking(_make_folder, tmp)
    with ExitStack() as opened:
        async with open_process(Command(maker, "/", ENVIRONMENT, contained=True)) as process:
            assert process.stdout and process.stderr
            if not (pid := (await process.stdout.receive_some()).strip()).isdigit():
                await (complaint := Output(1000)).collect(process.stderr)
                raise OSError(complaint.text() or "it gave no reason")
            namespaces = {}
            for kind in ("user", "net"):
                descriptor = os.open(f"/proc/{int(pid)}/ns/{kind}", os.O_RDONLY)
                opened.callback(os.close, descriptor)
                # Root may have no user namespace to give, and one's own can't be entered.
                if kind == "net" or not _is_our_user_namespace(descriptor):
                    namespaces[kind] = descriptor
        yield Shared(tmp, namespaces, opened)


async def sandbox_problem() -> str | None:
    """Why no sandbox can start here, and what to do about it. It tries to start one."""
    output, status = Output(1000), None
    try:
        with trio.move_on_after(current_env().real_seconds(_PROBE_SECONDS)):
            async with open_shared(None) as shared:
                nowhere = Workspace(Path("/"), "none", None, (), read_paths=(Path("/usr"),))
                modes = shared.until_end.enter_context(filter_for(nowhere))
                shared.until_end.callback((sources := MountSources()).close)
                command = sandboxed(
                    ["true"], nowhere, Path("/tmp"), shared, Guarded(), modes, sources
                )
                status = await run_command(command, math.inf, output)
    except ToolError as error:
        return str(error)
    except OSError as error:
        reason = describe(error)
    else:
        if status == 0:
            return None
        reason = output.text() or ("it hung" if status is None else f"exit code {status}")
    if "bind-fd" in reason:
        return "this bubblewrap lacks --bind-fd; install 0.10, or your system's security update"
    return (
        f"bubblewrap can't start ({one_line(reason, 300)}). It needs user namespaces: check the "
        "sysctls user.max_user_namespaces and kernel.unprivileged_userns_clone; on Ubuntu, enable "
        "AppArmor's bwrap-userns-restrict profile; in a container, allow them in seccomp"
    )


def sandboxed(
    argv: Sequence[str],
    workspace: Workspace,
    cwd: Path,
    shared: Shared,
    guarded: Guarded,
    modes: IO[bytes],
    sources: MountSources,
) -> Command:
    """The command that runs `argv` in the sandbox. Raises `ToolError` without bubblewrap.

    `modes` comes from `filter_for`. Close it and `sources` once the command has started.
    """
    line = [*entering(shared), _program("bwrap", "bubblewrap"), *_ISOLATION]
    descriptors = [*shared.namespaces.values(), *guarded.replaced.values()]
    if has_mode_filter():
        line += ["--seccomp", str(modes.fileno())]
        descriptors.append(modes.fileno())
    line += mount_options(workspace, shared.tmp, guarded, sources)
    line += ["--chdir", str(cwd), "--", *argv]
    descriptors += sources.descriptors
    return Command(line, "/", ENVIRONMENT, contained=True, descriptors=descriptors)


def entering(shared: Shared) -> list[str]:
    """The start of a command line that runs in the run's namespaces, given their descriptors."""
    kinds = [f"--{kind}=/proc/self/fd/{number}" for kind, number in shared.namespaces.items()]
    return [_program("nsenter", "util-linux"), "--preserve-credentials", *kinds, "--"]


def filter_for(workspace: Workspace) -> IO[bytes]:
    """The system call filter that keeps a command from making set-id files.

    In a set-group-id workspace every folder has that bit, and `chmod` and `cp` must pass it on.
    """
    forbidden = stat.S_ISUID | stat.S_ISGID
    if workspace.root.exists():
        forbidden &= ~(workspace.root.stat().st_mode & stat.S_ISGID)
    return unnamed_file(mode_filter(forbidden) if has_mode_filter() else b"")


def unnamed_file(data: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def _program(name: str, package: str) -> str:
    if sys.platform != "linux":
        raise ToolError('the sandbox needs Linux and bubblewrap; here, set sandbox.mode to "off"')
    if not (found := shutil.which(name)):
        raise ToolError(
            f"the sandbox needs {package}, and {name} is not on PATH. Install it with "
            f"`apt install {package}` or `dnf install {package}`"
        )
    return found


def _is_our_user_namespace(descriptor: int) -> bool:
    return Path("/proc/self/ns/user").readlink() == Path(f"/proc/self/fd/{descriptor}").readlink()


def _make_folder(tmp: Path) -> None:
    tmp.parent.mkdir(mode=0o700, exist_ok=True)
    tmp.mkdir(mode=0o700, exist_ok=True)
