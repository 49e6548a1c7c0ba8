"""An agent's process, and JSON-RPC over its standard streams."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import msgspec
import trio

from subagents.child.acp.messages import METHOD_NOT_FOUND, AgentFailed, Incoming
from subagents.config.schema import MIB
from subagents.domain.output import is_too_deep
from subagents.domain.text import one_line
from subagents.env import current_env
from subagents.lines import LineSplitter
from subagents.models.wire.surrogates import rejoined, with_stand_ins
from subagents.runloop import open_plain_nursery
from subagents.tools.shell.processes import Command, Process, open_process

_MAX_LINE_BYTES = 32 * MIB
_QUEUED_MESSAGES = 64
_KEPT_ERROR_BYTES = 2000
# Some agents print a banner first. One that prints more lines than this in a row is broken.
_MAX_STRAY_LINES = 100
_EXIT_SECONDS = 2

_INCOMING = msgspec.json.Decoder(Incoming)


class Connection:
    """A running agent. Only one task may send and receive; others read its output meanwhile."""

    def __init__(self, process: Process, stall_seconds: float) -> None:
        # Set once the agent will send no more, though messages may still be queued.
        self.has_ended = trio.Event()
        # The first line of its output that was not a JSON-RPC message.
        self.stray_line: str | None = None
        self._process, self._stall_seconds = process, stall_seconds
        self._queue, self._incoming = trio.open_memory_channel[Incoming](_QUEUED_MESSAGES)
        self._last_id = 0
        self._errors = b""
        self._errors_ended = trio.Event()
        self._cause = ""

    async def request(self, method: str, params: dict[str, Any]) -> int:
        """Send a request, and give the id that its response will have."""
        self._last_id += 1
        await self._send({"id": self._last_id, "method": method, "params": params})
        return self._last_id

    async def notify(self, method: str, params: dict[str, Any]) -> None:
        await self._send({"method": method, "params": params})

    async def respond(self, request: Incoming, result: dict[str, Any]) -> None:
        await self._send({"id": request.id, "result": result})

    async def decline(self, message: Incoming) -> None:
        """Answer a request for something that we don't offer. Other messages need no answer."""
        if message.method and message.id is not None:
            error = {"code": METHOD_NOT_FOUND, "message": "Method not found"}
            await self._send({"id": message.id, "error": error})

    async def receive(self) -> Incoming:
        """The next message, or `AgentFailed` if the agent has ended. Cancelling loses none."""
        try:
            return await self._incoming.receive()
        except trio.EndOfChannel:
            raise self.failure() from None

    def failure(self, what: str = "") -> AgentFailed:
        """An error that says `what` happened, or why the agent ended, and what it printed."""
        parts = [what or self._cause]
        if self.stray_line:
            parts.append(f'it printed "{self.stray_line}", which is not ACP')
        if errors := " ".join(self._errors.decode(errors="replace").split()):
            parts.append(f"its stderr ends: {errors}")
        return AgentFailed("; ".join(parts))

    async def hang_up(self) -> None:
        """Close the agent's input, and give it a moment to store its session and exit."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        with trio.move_on_after(_EXIT_SECONDS):
            async for _ in self._incoming:
                pass

    async def _send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin is not None
        # If the agent has exited, the next `receive` says why.
        with trio.move_on_after(self._stall_seconds) as wait, suppress(trio.BrokenResourceError):
            line = msgspec.json.encode({"jsonrpc": "2.0", **message}) + b"\n"
            await self._process.stdin.send_all(line)
        if wait.cancelled_caught:
            raise self.failure(f"read nothing for {self._stall_seconds:g}s (stallSeconds)")

    async def _read_messages(self) -> None:
        with self._queue:
            self._cause = await self._queue_lines() or await self._describe_exit()
            self.has_ended.set()

    async def _queue_lines(self) -> str | None:
        """Queue messages until the output ends. Returns the problem if it isn't valid."""
        assert self._process.stdout is not None
        lines, strays = LineSplitter(), 0
        async for chunk in self._process.stdout:
            for line in lines.feed(chunk):
                if message := self._parse(line):
                    strays = 0
                    await self._queue.send(message)
                elif (strays := strays + 1) > _MAX_STRAY_LINES:
                    return f"printed over {_MAX_STRAY_LINES} lines that are not messages"
            if len(lines.unfinished) > _MAX_LINE_BYTES:
                return f"sent a line of over {_MAX_LINE_BYTES} bytes"
        if message := self._parse(lines.unfinished):
            await self._queue.send(message)
        return None

    def _parse(self, line: bytearray) -> Incoming | None:
        with suppress(ValueError, RecursionError):
            if not is_too_deep((message := _decode(line)).params):
                return message
        self.stray_line = self.stray_line or one_line(line[:800].decode(errors="replace"), 200)
        return None

    async def _describe_exit(self) -> str:
        with trio.move_on_after(_EXIT_SECONDS):
            status = await self._process.wait()
            await self._errors_ended.wait()
            return f"exited with code {status}" if status >= 0 else f"died of signal {-status}"
        return "closed its output"

    async def _read_errors(self) -> None:
        assert self._process.stderr is not None
        async for chunk in self._process.stderr:
            self._errors = (self._errors + chunk)[-_KEPT_ERROR_BYTES:]
        self._errors_ended.set()


def _decode(line: bytearray) -> Incoming:
    try:
        return _INCOMING.decode(line)
    except ValueError:
        # An agent in JavaScript that shortens a text can leave half of a character.
        return _INCOMING.decode(rejoined(with_stand_ins(bytes(line)).decode(errors="replace")))


@asynccontextmanager
async def open_connection(command: Command, stall_seconds: float) -> AsyncIterator[Connection]:
    """Leaving kills the agent and all that it started. Raises `AgentFailed` if it can't start."""
    async with AsyncExitStack() as stack:
        try:
            process = await stack.enter_async_context(current_env().part(open_process)(command))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise AgentFailed(f'can\'t be started as "{command.argv[0]}": {cause}') from None
        connection = Connection(process, stall_seconds)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(connection._read_messages)
            nursery.start_soon(connection._read_errors)
            yield connection
            nursery.cancel_scope.cancel()
