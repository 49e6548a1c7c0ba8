"""The embedded engine. Each model is loaded once, in a worker process that all runs share.

Native code can't be interrupted, and writes to the terminal. In a process of its own it never
holds up the event loop, its crash is one failed call, and stopping it takes one signal.
"""

import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from subagents.config.files import user_path
from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn
from subagents.forks import keep_from_forks
from subagents.lines import LineSplitter
from subagents.models.classify import lacks_descriptors
from subagents.models.meter import Meter
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.quirks import Target
from subagents.models.transport.network_settings import environment_for_python
from subagents.models.wire import chat
from subagents.models.wire.chat_reply import ChatReply
from subagents.models.wire.reply import signs_of_life
from subagents.models.wire.text_tools import CALL_TAG

_WORKER = Path(__file__).with_name("worker.py")
_FAULT = re.compile(r"(?:Error|Exception): .*|panicked at .*\n.*")
_BAR_CELLS = 20


class _Status(msgspec.Struct):
    """A line that the worker sends before the reply. The last has `ready` or `error`."""

    downloaded: int = 0
    total: int = 0
    ready: bool = False
    error: str = ""


class LocalEngines:
    """The worker of each local model that has been called."""

    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}

    async def complete(
        self, request: ModelRequest, target: Target, on_text: Callable[[str], None], meter: Meter
    ) -> AssistantTurn:
        worker = self._workers.get(target.info.id)
        if worker is None or worker.process.poll() is not None:
            if worker:
                worker.stop()
            worker = self._workers[target.info.id] = _Worker(target.info.id)
        return await worker.complete(_build_body(request, target), request, on_text, meter)

    async def aclose(self) -> None:
        for worker in self._workers.values():
            await trio.to_thread.run_sync(worker.stop)


def _build_body(request: ModelRequest, target: Target) -> dict[str, Any]:
    """The engine's arguments, which are Chat Completions' with a few renamed."""
    body = chat.build_body(request, target)
    tools = [msgspec.json.encode(tool).decode() for tool in body.get("tools", ())]
    return {
        "messages": [{"role": m["role"], "content": _content(m)} for m in body["messages"]],
        "tool_schemas": tools or None,
        "max_tokens": target.info.max_tokens or target.quirks.default_max_tokens,
        # Thinking takes minutes on a CPU, so it is off until asked for.
        "enable_thinking": request.thinking not in (None, "off"),
        **target.quirks.local_sampling,
        **({} if target.temperature is None else {"temperature": target.temperature}),
    }


def _content(message: dict[str, Any]) -> Any:
    """The engine drops `tool_calls` from a history, so they go as Qwen and its like write them."""
    calls = [
        f'{CALL_TAG}\n{{"name": "{f["name"]}", "arguments": {f["arguments"]}}}\n</tool_call>'
        for f in (call["function"] for call in message.get("tool_calls", ()))
    ]
    return "\n".join(filter(None, [message["content"], *calls])) if calls else message["content"]


class _Worker:
    """One connection to its socket is one call, and closing the connection cancels the call."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._cells_drawn = -1
        source = user_path(model) if model.startswith("~") else model
        self._folder = tempfile.TemporaryDirectory(prefix="subagents-")
        self._address = Path(self._folder.name, "socket")
        self._log = Path(self._folder.name, "log")
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("wb") as log:
            listener.bind(str(self._address))
            listener.listen(socket.SOMAXCONN)
            # It exits when its input closes, so it can't outlive us. In a session of its own, it
            # doesn't get the terminal's Ctrl-C. -P keeps this folder's modules off its path.
            self.process = subprocess.Popen(
                [sys.executable, "-P", _WORKER, source, str(listener.fileno())],
                env=environment_for_python(Path(self._folder.name)),  # it may download the model
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        assert self.process.stdin
        keep_from_forks(self.process.stdin.fileno())

    async def complete(
        self,
        body: dict[str, Any],
        request: ModelRequest,
        on_text: Callable[[str], None],
        meter: Meter,
    ) -> AssistantTurn:
        reply = meter.reply = ChatReply(on_text, request.max_reply_bytes)
        try:
            async with await trio.open_unix_socket(self._address) as stream:
                keep_from_forks(stream.socket.fileno())
                async with signs_of_life(on_text):
                    await self._wait_until_loaded(stream)
                await stream.send_all(msgspec.json.encode(body) + b"\n")
                async for chunk in stream:
                    reply.feed(bytes(chunk))
            if not reply.is_whole:
                raise self._stopped()
            turn = reply.finish()
            # The engine may stream a call's opening tag as text, before it sees what follows.
            return replace(turn, text=turn.text.partition(CALL_TAG)[0]) if turn.calls else turn
        except (OSError, trio.BrokenResourceError) as error:
            if lacks_descriptors(error):
                raise
            raise self._stopped() from None
        except ModelError as error:
            error.usage = reply.usage
            raise

    def stop(self) -> None:
        with self.process:
            self.process.kill()
        self._folder.cleanup()

    async def _wait_until_loaded(self, stream: trio.SocketStream) -> None:
        lines = LineSplitter()
        async for chunk in stream:
            for line in lines.feed(chunk):
                status = msgspec.json.decode(line, type=_Status)
                if status.error:
                    raise ModelError(status.error)
                if status.ready:
                    return
                self._draw_progress(status)
        raise self._stopped()

    def _draw_progress(self, status: _Status) -> None:
        cells = _BAR_CELLS * status.downloaded // status.total
        if cells <= self._cells_drawn or sys.stderr is None:
            return
        new_quarter = cells // 5 > self._cells_drawn // 5
        self._cells_drawn = cells
        bar = ("#" * cells).ljust(_BAR_CELLS, ".")
        size = f"{status.downloaded / 1e6:,.0f} of {status.total / 1e6:,.0f} MB"
        # A live display that has taken over the stream shows only whole lines.
        in_place = sys.stderr.isatty() and sys.stderr is sys.__stderr__ and cells < _BAR_CELLS
        if in_place or new_quarter:
            line = f"Downloading {self._model} [{bar}] {size}"
            print(line, end="\r" if in_place else "\n", file=sys.stderr, flush=True)

    def _stopped(self) -> ModelError:
        log = self._log.read_text(errors="replace") if self._log.exists() else ""
        faults = _FAULT.findall(log) or ["it was killed, perhaps for lack of memory"]
        return ModelError(f"the embedded engine stopped: {faults[-1]}", Failure.UNAVAILABLE)
