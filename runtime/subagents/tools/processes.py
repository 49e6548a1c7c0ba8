"""Running a command so that its output is bounded and none of its processes is left behind."""

import os
import secrets
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import attrs
import trio

from subagents.runloop import open_plain_nursery
from subagents.tools.threads import in_thread

MARK_VARIABLE = "SUBAGENTS_COMMAND_ID"

_CLEANUP_SECONDS = 3
_DRAIN_SECONDS = 0.5


@attrs.define
class Output:
    """The start and the end of a stream, in about `limit` bytes."""

    limit: int
    _head: bytes = b""
    _tail: bytes = b""
    _size: int = 0

    async def collect(self, stream: trio.abc.ReceiveStream) -> None:
        half = self.limit // 2
        async for chunk in stream:
            self._size += len(chunk)
            room = half - len(self._head)
            self._head += chunk[:room]
            self._tail = (self._tail + chunk[room:])[-half:]

    def text(self) -> str:
        lost = self._size - len(self._head) - len(self._tail)
        gap = f"\n[... {lost:,} bytes left out ...]\n".encode() if lost else b""
        return (self._head + gap + self._tail).decode(errors="replace")


async def run_command(
    argv: Sequence[str], cwd: Path, environment: Mapping[str, str], timeout: float, output: Output
) -> int | None:
    """The exit status, or None if time ran out. Raises `OSError` if it can't start.

    However this ends, cancellation included, whatever the command started is killed.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    mark = secrets.token_hex(8)
    reading, writing = os.pipe()
    with closing(trio.lowlevel.FdStream(reading)) as stream:
        try:
            # Not from a worker thread: when that retires, bubblewrap takes it for its parent's end.
            process = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**environment, MARK_VARIABLE: mark},
                stdin=subprocess.DEVNULL,
                stdout=writing,
                stderr=writing,
                start_new_session=True,
            )
        finally:
            os.close(writing)
        started = time.time()
        status = None
        async with open_plain_nursery() as nursery:
            nursery.start_soon(output.collect, stream)
            try:
                with trio.move_on_after(timeout):
                    status = await in_thread(process.wait)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
                    await in_thread(_kill_strays, process, mark, started)
            # The pipe is at its end now, unless a process that we couldn't find holds it.
            nursery.cancel_scope.relative_deadline = _DRAIN_SECONDS
    return status


def _kill_strays(leader: subprocess.Popen[bytes], mark: str, started: float) -> None:
    """Kill what left the process group, as `timeout`, `setsid` and daemons do, and see it go."""
    import psutil

    def kill_if_ours(pid: int) -> bool:
        try:
            process = psutil.Process(pid)
            # The system's start times are coarse.
            if process.create_time() < started - 5 or process.status() == psutil.STATUS_ZOMBIE:
                return False
            if os.getsid(pid) != leader.pid and process.environ().get(MARK_VARIABLE) != mark:
                return False
            process.kill()
        except (psutil.Error, OSError):
            return False
        return True

    deadline = time.monotonic() + _CLEANUP_SECONDS
    while sum(map(kill_if_ours, psutil.pids())) and time.monotonic() < deadline:
        time.sleep(0.005)
    leader.wait()
