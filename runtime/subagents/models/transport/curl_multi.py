"""Runs libcurl's transfers under trio: one task waits on all of their sockets at once."""

import math
import selectors
import time
from collections.abc import Callable
from contextlib import suppress

import pycurl
import trio
from trio.lowlevel import enable_ki_protection

from subagents.runloop import run_blocking

OnEnd = Callable[[pycurl.error | None], None]

_WANTED = {
    pycurl.POLL_IN: selectors.EVENT_READ,
    pycurl.POLL_OUT: selectors.EVENT_WRITE,
    pycurl.POLL_INOUT: selectors.EVENT_READ | selectors.EVENT_WRITE,
}
_READY = {
    selectors.EVENT_READ: pycurl.CSELECT_IN,
    selectors.EVENT_WRITE: pycurl.CSELECT_OUT,
    selectors.EVENT_READ | selectors.EVENT_WRITE: pycurl.CSELECT_IN | pycurl.CSELECT_OUT,
}
# Waking costs more than reading an event. So with this many transfers, the sockets are read on a
# tick, which delays an event by no more than its length.
_MANY_TRANSFERS = 16
_TICK_SECONDS = 0.01
# Yield this often, or a burst of TLS handshakes would hold up the host's tasks.
_TURN_SECONDS = 0.002
_KEPT_CONNECTIONS = 10_000
_CLOSING_SECONDS = 0.25


class CurlMulti:
    """Transfers that share connections, TLS sessions and certificates."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        try:
            self._multi = pycurl.CurlMulti()
        except BaseException:
            self._selector.close()
            raise
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch_socket)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._set_timer)
        self._multi.setopt(pycurl.M_MAXCONNECTS, _KEPT_CONNECTIONS)
        self._transfers: dict[pycurl.Curl, OnEnd] = {}
        self._timer = trio.CancelScope()
        self._alive, self._is_closed = trio.CancelScope(), False
        # It belongs to no run, and it ends at `aclose`.
        trio.lowlevel.spawn_system_task(self._drive, name="subagents HTTP transport")

    @enable_ki_protection
    def start(self, handle: pycurl.Curl, on_end: OnEnd) -> None:
        self._multi.add_handle(handle)
        self._transfers[handle] = on_end

    @enable_ki_protection
    def stop(self, handle: pycurl.Curl) -> None:
        """If the transfer is still under way, close its connection. Its `on_end` isn't called."""
        if self._transfers.pop(handle, None):
            self._multi.remove_handle(handle)

    @enable_ki_protection
    async def aclose(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._alive.cancel()
        self._fail_all(pycurl.error(pycurl.E_ABORTED_BY_CALLBACK, "the transport was closed"))
        self._selector.close()
        # libcurl waits for any name lookup that is still under way, so that is left to a thread.
        with trio.move_on_after(_CLOSING_SECONDS, shield=True):
            await run_blocking(self._multi.close, abandon=True)

    @property
    def _descriptor(self) -> int:
        """An epoll or a kqueue is itself readable when any of its sockets is ready."""
        descriptor: int = self._selector.fileno()  # type: ignore[attr-defined,unused-ignore]
        return descriptor

    async def _drive(self) -> None:
        with self._alive:
            while not self._is_closed:
                with self._timer:
                    while not self._is_closed:
                        if await self._serve_sockets() and len(self._transfers) >= _MANY_TRANSFERS:
                            await trio.sleep(_TICK_SECONDS)
                        else:
                            await trio.lowlevel.wait_readable(self._descriptor)
                self._timer = trio.CancelScope()  # before libcurl sets its next deadline
                self._act(pycurl.SOCKET_TIMEOUT, 0)

    async def _serve_sockets(self) -> bool:
        """Give libcurl each socket that is ready. True if some were readable and none writable."""
        ready, seen = self._selector.select(0), 0
        turn_ends = time.perf_counter() + _TURN_SECONDS
        for key, events in ready:
            seen |= events
            self._act(key.fd, _READY[events])
            if time.perf_counter() > turn_ends:
                await trio.lowlevel.cancel_shielded_checkpoint()
                turn_ends = time.perf_counter() + _TURN_SECONDS
        if self._is_closed:  # closed meanwhile, so there is nothing to wait on
            await trio.lowlevel.checkpoint()
        return seen == selectors.EVENT_READ

    def _act(self, socket: int, events: int) -> None:
        if self._is_closed:
            return
        try:
            if self._multi.socket_action(socket, events)[1] < len(self._transfers):
                self._report_endings()
        except pycurl.error as error:  # from a system task, it would end the host's `trio.run`
            self._fail_all(error)

    def _report_endings(self) -> None:
        _, succeeded, failed = self._multi.info_read()
        for handle in succeeded:
            self._end(handle, None)
        for handle, code, message in failed:
            self._end(handle, pycurl.error(code, message))

    def _end(self, handle: pycurl.Curl, error: pycurl.error | None) -> None:
        on_end = self._transfers[handle]
        with suppress(pycurl.error):
            self.stop(handle)
        on_end(error)

    def _fail_all(self, error: pycurl.error) -> None:
        for handle in list(self._transfers):
            self._end(handle, error)

    def _watch_socket(self, wanted: int, socket: int, *_: object) -> None:
        if self._is_closed:
            return
        with suppress(KeyError):
            self._selector.unregister(socket)
        if wanted in _WANTED:
            self._selector.register(socket, _WANTED[wanted])

    def _set_timer(self, milliseconds: int) -> None:
        if not self._is_closed:
            seconds = math.inf if milliseconds < 0 else milliseconds / 1000
            self._timer.deadline = trio.current_time() + seconds
