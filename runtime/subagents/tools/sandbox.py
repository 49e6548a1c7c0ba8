"""The bubblewrap sandbox that a sandboxed child's commands run in."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from subagents.domain.text import one_line
from subagents.errors import ToolError, describe
from subagents.tools.processes import Command, Output, run_command
from subagents.tools.workspace import Workspace

ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
}

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
# Not all of /etc: it holds keys and password hashes, which a host that runs as root could read.
_SETTINGS = (
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "hosts", "localtime"),
    *("os-release", "mime.types", "protocols", "services", "fonts", "ssl/certs", "ssl/openssl.cnf"),
    *("python3*", "perl", "java*"),
)
_ISOLATION = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")
_PROBE_SECONDS = 20


async def sandbox_problem() -> str | None:
    """Why no sandbox can start here, and what to do about it. It tries to start one."""
    output = Output(1000)
    try:
        argv = sandboxed(["true"], Workspace(Path("/"), "none", None, ()), Path("/tmp"))
        status = await run_command(Command(argv, "/", ENVIRONMENT, True), _PROBE_SECONDS, output)
    except ToolError as error:
        return str(error)
    except OSError as error:
        reason = describe(error)
    else:
        if status == 0:
            return None
        reason = output.text() or ("it hung" if status is None else f"exit code {status}")
    return (
        f"bubblewrap can't start ({one_line(reason, 300)}). It needs user namespaces: check the "
        "sysctls user.max_user_namespaces and kernel.unprivileged_userns_clone; on Ubuntu, enable "
        "AppArmor's bwrap-userns-restrict profile; in a container, allow them in seccomp"
    )


def sandboxed(argv: Sequence[str], workspace: Workspace, cwd: Path) -> list[str]:
    """The command line that runs `argv` in the sandbox. Raises `ToolError` without bubblewrap."""
    if sys.platform != "linux":
        raise ToolError('the sandbox needs Linux and bubblewrap; here, set sandbox.mode to "off"')
    if not (bubblewrap := shutil.which("bwrap")):
        raise ToolError(
            "the sandbox needs bubblewrap, and bwrap is not on PATH. Install it with "
            "`apt install bubblewrap` or `dnf install bubblewrap`"
        )
    system = [path for name in _SYSTEM if (path := Path("/", name)).exists()]
    system += [path for pattern in _SETTINGS for path in Path("/etc").glob(pattern)]
    mounts: list[str | Path] = ["--tmpfs", "/tmp"]
    for path in system:
        if path.is_symlink() and path.name in _SYSTEM:
            mounts += ["--symlink", path.readlink(), path]
        else:
            mounts += ["--ro-bind-try", path, path]
    inner = [path for path in workspace.read_paths if path.is_relative_to(workspace.root)]
    outer = [path for path in workspace.read_paths if path not in inner]
    for path in outer:
        mounts += ["--ro-bind-try", path, path]
    visible = [*system, *workspace.read_paths]
    # A read path may hold the workspace, or the protected folder that the workspace is in.
    covers = [*workspace.enclosing, *[workspace.root] * (workspace.access == "none")]
    covered = [path for path in covers if _below(path, outer) and path.is_dir()]
    for path in sorted(covered)[:1]:
        mounts += ["--tmpfs", path]
    if workspace.access != "none":
        bind = "--bind" if workspace.access == "rw" else "--ro-bind"
        for path in (workspace.root, *_folders_above(workspace.root, [*workspace.hidden, *inner])):
            mounts += [bind, path, path]
        visible.append(workspace.root)
    for path in inner:
        mounts += ["--ro-bind-try", path, path]

    masked: list[Path] = []
    for path in sorted(workspace.hidden):
        if _below(path, visible) and not _below(path, masked) and path.exists():
            masked.append(path)
            mounts += ["--tmpfs", path] if path.is_dir() else ["--ro-bind", "/dev/null", path]
    if workspace.attachments:
        mounts += ["--ro-bind-try", workspace.attachments, workspace.attachments]
    mounts += ["--dev", "/dev", "--proc", "/proc"]
    for path in (*filter(Path.is_dir, masked), Path("/proc"), Path("/")):
        mounts += ["--remount-ro", path]
    return [bubblewrap, *_ISOLATION, *map(str, mounts), "--chdir", str(cwd), "--", *argv]


def _below(path: Path, folders: Sequence[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _folders_above(root: Path, guarded: Sequence[Path]) -> list[Path]:
    """These become mount points, which can't be renamed to carry a path away from its mount."""
    above = {folder for path in guarded if path.exists() for folder in path.parents}
    return sorted(folder for folder in above if root in folder.parents)
