"""`exec` and `process`: shell commands, in the sandbox if the child is sandboxed."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import attrs
import msgspec

from subagents.bounded_cache import BoundedCache
from subagents.config.schema import SandboxLimits
from subagents.config.settings import Config
from subagents.env import current_env
from subagents.errors import ToolError
from subagents.policy.tools import tool_policy
from subagents.runloop import import_off_loop, in_thread
from subagents.tools.decorator import builtin_tool
from subagents.tools.files.lookalikes import refuse_lookalike
from subagents.tools.files.workspace import Workspace, explained, open_folder
from subagents.tools.parameters import Natural
from subagents.tools.shell.background import Background, BackgroundCommand, open_background
from subagents.tools.shell.environment import host_environment
from subagents.tools.shell.processes import Command, Output, run_command
from subagents.tools.shell.sandbox import bubblewrap
from subagents.tools.shell.sandbox.guard import Sandboxes
from subagents.tools.shell.sandbox.limits import open_limiter
from subagents.tools.shell.sandbox.network import using_proxy
from subagents.tools.shell.sandbox.support import unenforceable
from subagents.tools.tool import (
    MAX_KEPT_BYTES,
    StillWaiting,
    Tool,
    ToolContext,
    attempt_of,
    result_room,
)

Seconds = Annotated[float, msgspec.Meta(ge=0)]

_EXEC_ALIASES = {
    "cmd": "command",
    "cwd": "workdir",
    "timeout_seconds": "timeout",
    "timeout_sec": "timeout",
    "run_in_background": "background",
    "is_background": "background",
}
_PROCESS_ALIASES = {"id": "sessionId", "input": "data", "chars": "data", "text": "data"}
# Long enough to see that a command failed at once, as a server does whose port is taken.
_START_SECONDS = 0.5
_POLL_SECONDS = 1
_LOG_LINES = 200


@attrs.frozen
class Shell:
    """The tools that run commands."""

    config: Config
    protected: Sequence[Path]
    sandboxes: Sandboxes
    # By run, so that one which left memory to wait can still read how its commands ended.
    _commands: BoundedCache[str, dict[str, BackgroundCommand]] = attrs.Factory(BoundedCache)

    def tools(self) -> list[Tool]:
        return [
            builtin_tool(self.exec, _EXEC_ALIASES),
            builtin_tool(self.process, _PROCESS_ALIASES),
        ]

    async def exec(
        self,
        context: ToolContext,
        command: str,
        timeout: Seconds | None = None,
        workdir: str = "",
        background: bool | None = None,
    ) -> str:
        """Run a shell command in the workspace. All that it starts ends with it.

        Args:
            timeout: Seconds.
            workdir: A folder in the workspace.
            background: Keep it running, as for a server, and return a sessionId for process.
        """
        if not command.strip() or "\0" in command:
            raise ToolError("command must be a shell command, with no NUL character.")
        agent = self.config.agent(context.agent_id)
        if context.tenant and not (context.sandbox or agent.declines_sandbox):
            # A reload has granted the shell, or asked for the sandbox, since this attempt began.
            raise ToolError("A tenant's commands need a sandbox, and this run began without one.")
        ceiling = agent.restrictions.exec_seconds or self.config.document.tools.exec.timeout_sec
        seconds = min(timeout or ceiling, ceiling)
        explain = partial(_explain, seconds, seconds == ceiling)
        room = result_room(context)
        with explained("run the command in", workdir or "the workspace"):
            if background:
                if not tool_policy(self.config, agent, None).permits("process", "builtin"):
                    raise ToolError("Background commands are off, as the process tool is denied.")
                # Models add `&` from habit, and the shell's exit would take the job with it.
                ready = await self._prepare(context, f"trap wait EXIT; {command}", workdir)
                # Its output is a pipe, so Python would hold back what it prints until it exits.
                ready = attrs.evolve(
                    ready, environment={"PYTHONUNBUFFERED": "1", **ready.environment}
                )
                running = await self._background(context)
                started = await running.start(command, ready, seconds, partial(explain, ready))
                await started.wait_for_end(_START_SECONDS)
                return f"sessionId: {started.id}\n{_new_output_and_state(started, room)}"
            output = Output(MAX_KEPT_BYTES - 1000)
            ready = await self._prepare(context, command, workdir)
            status = await current_env().part(run_command)(ready, seconds, output)
        notes = await _take_notes(context)
        if status == 0 and not ready.faults:
            return (output.text() or "[No output.]") + notes
        raise ToolError(f"{output.text().rstrip()}{notes}\n[{explain(ready, status)}]".lstrip("\n"))

    async def process(
        self,
        context: ToolContext,
        action: Literal["list", "poll", "log", "write", "kill"],
        sessionId: str = "",
        data: str = "",
        eof: bool | None = None,
        offset: Natural | None = None,
        limit: Natural | None = None,
        timeout: Seconds | None = None,
    ) -> str | StillWaiting:
        """Manage background commands. poll gives new output. They all end when you finish.

        Args:
            data: write: the input, with any newline.
            eof: write: then close the input.
            offset: log: first line, from 1. Default: the last lines.
            timeout: poll: seconds to wait for it to exit.
        """
        running, room = await self._background(context), result_room(context)
        if action == "list":
            return running.listing()
        command = running.find(sessionId)
        if action == "log":
            return f"{command.log.page(offset, limit or _LOG_LINES, room)}\n[{command.state}]"
        if action == "kill":
            await command.kill()
        elif action == "write":
            await command.write(data, bool(eof))
            return f"Wrote {len(data)} characters{', and closed the input' * bool(eof)}."
        elif timeout is None:
            await command.wait_for_output(_POLL_SECONDS)
        else:
            await command.wait_for_end(timeout)
        news = _new_output_and_state(command, room) + await _take_notes(context)
        return news if command.ending or timeout == 0 else StillWaiting(news)

    async def _background(self, context: ToolContext) -> Background:
        attempt = attempt_of(context)
        commands = self._commands.get(context.run_id, {})
        running = await attempt.hold("background", partial(open_background, attempt, commands))
        self._commands[context.run_id] = running.commands
        return running

    async def _prepare(self, context: ToolContext, command: str, workdir: str) -> Command:
        if not context.sandbox:
            off_loop = current_env().part(in_thread)
            return await off_loop(self._command, context, command, workdir, None)
        attempt, settings = attempt_of(context), self.config.agent(context.agent_id).sandbox
        if problem := unenforceable(settings):
            raise ToolError(problem)
        shared = await _shared(context)

        def limits() -> SandboxLimits:
            return self._config_in_force().agent(context.agent_id).sandbox.limits

        opener = partial(open_limiter, limits, attempt.note, shared.tmp)
        limiter = await attempt.hold("limits", opener)
        hosts = settings.network.allow_hosts
        port = await self._proxy_port(context, shared) if hosts else None
        ready = await in_thread(self._command, context, command, workdir, shared)
        if port:
            ready = await in_thread(using_proxy, ready, port, hosts, shared.tmp)
        return limiter.limited(ready)

    async def _proxy_port(self, context: ToolContext, shared: bubblewrap.Shared) -> int:
        await import_off_loop("subagents.tools.shell.sandbox.proxy")
        from subagents.tools.shell.sandbox.proxy import open_proxy

        attempt, whose = attempt_of(context), (context.agent_id, context.tenant)
        opener = partial(open_proxy, shared, self._config_in_force, *whose, attempt.note)
        return (await attempt.hold("proxy", opener)).port

    def _config_in_force(self) -> Config:
        """A run's limiter and proxy outlast this `Shell`, which a reload replaces."""
        return self.sandboxes.config or self.config

    def _command(
        self, context: ToolContext, command: str, workdir: str, shared: bubblewrap.Shared | None
    ) -> Command:
        workspace = Workspace.of(self.config, context, self.protected)
        if workspace.access == "none":
            cwd = Path("/tmp", workdir)
        else:
            cwd = workspace.resolve(workdir) if workdir else workspace.root
            if workdir:
                refuse_lookalike(workspace, cwd)
            with open_folder(workspace.root, create=True):
                pass
        path = bubblewrap.ENVIRONMENT["PATH"] if shared else None
        argv = [shutil.which("bash", path=path) or "/bin/sh", "-c", "--", command]
        if shared:
            return self.sandboxes.command(
                argv, self.config, workspace, cwd, shared, is_tenant=bool(context.tenant)
            )
        return Command(argv, cwd, host_environment(self.config))


async def _shared(context: ToolContext) -> bubblewrap.Shared:
    attempt = attempt_of(context)
    return await attempt.hold("sandbox", partial(bubblewrap.open_shared, attempt.private_tmp))


async def _take_notes(context: ToolContext) -> str:
    """What the sandbox has done about the run's commands since the model was last told."""
    notes = (await _shared(context)).notes if context.sandbox else []
    text = "".join(f"\n{note}" for note in notes)
    notes.clear()
    return text


def _explain(seconds: float, is_ceiling: bool, command: Command, status: int | None) -> str:
    if command.faults:
        return " ".join(command.faults)
    if status is None:
        limit = " (tools.exec.timeoutSec)" if is_ceiling else ""
        return f"Timed out after {seconds:g} s{limit}, and was killed."
    return f"Exit code {status}." if status >= 0 else f"Killed by signal {-status}."


def _new_output_and_state(command: BackgroundCommand, room: int) -> str:
    return f"{command.log.take_new(room).rstrip()}\n[{command.state}]".lstrip("\n")
