"""`exec`: a shell command, in the sandbox if the child is sandboxed."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import attrs
import msgspec

from subagents.config.settings import Config
from subagents.errors import ToolError
from subagents.tools import sandbox
from subagents.tools.decorator import builtin_tool
from subagents.tools.files import result_room
from subagents.tools.processes import Command, Output, host_environment, run_command
from subagents.tools.threads import in_thread
from subagents.tools.tool import Tool, ToolContext
from subagents.tools.workspace import Workspace, explained, open_folder

Seconds = Annotated[float, msgspec.Meta(ge=0)]

_ALIASES = {
    "cmd": "command",
    "cwd": "workdir",
    "timeout_seconds": "timeout",
    "timeout_sec": "timeout",
}


@attrs.frozen
class Shell:
    """The tool that runs commands."""

    config: Config
    protected: Sequence[Path]

    def tools(self) -> list[Tool]:
        return [builtin_tool(self.exec, _ALIASES)]

    async def exec(
        self, context: ToolContext, command: str, timeout: Seconds | None = None, workdir: str = ""
    ) -> str:
        """Run a shell command in the workspace, with no input. Background jobs end with it.

        Args:
            timeout: Seconds.
            workdir: A folder in the workspace.
        """
        if not command.strip() or "\0" in command:
            raise ToolError("command must be a shell command, with no NUL character.")
        own = self.config.agent(context.agent_id).restrictions.exec_seconds
        ceiling = own or self.config.document.tools.exec.timeout_sec
        seconds = min(timeout or ceiling, ceiling)
        output = Output(result_room(self.config, context))
        with explained("run the command in", workdir or "the workspace"):
            argv, cwd, environment = await in_thread(self._prepare, context, command, workdir)
            ready = Command(argv, cwd, environment, contained=bool(context.sandbox))
            status = await run_command(ready, seconds, output)
        text = output.text()
        if status == 0:
            return text or "[No output.]"
        if status is None:
            limit = " (tools.exec.timeoutSec)" if seconds == ceiling else ""
            ending = f"Timed out after {seconds:g} s{limit}, and was killed."
        else:
            ending = f"Exit code {status}." if status > 0 else f"Killed by signal {-status}."
        raise ToolError(f"{text.rstrip()}\n[{ending}]".lstrip("\n"))

    def _prepare(
        self, context: ToolContext, command: str, workdir: str
    ) -> tuple[list[str], Path, dict[str, str]]:
        workspace = Workspace.of(self.config, context, self.protected)
        if workspace.access == "none":
            cwd = Path("/tmp", workdir)
        else:
            cwd = workspace.resolve(workdir) if workdir else workspace.root
            with open_folder(workspace.root, create=True):
                pass
        path = sandbox.ENVIRONMENT["PATH"] if context.sandbox else None
        argv = [shutil.which("bash", path=path) or "/bin/sh", "-c", "--", command]
        if context.sandbox:
            return sandbox.sandboxed(argv, workspace, cwd), Path("/"), sandbox.ENVIRONMENT
        return argv, cwd, host_environment(self.config)
