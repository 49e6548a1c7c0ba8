"""The Ray actor: an ordinary worker in a trio loop, with a lease."""

import logging
import os
import socket
import tempfile
import threading
import time
import uuid
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import trio

from subagents.actors.child.kit import KitSpec
from subagents.actors.child.worker import Worker, open_worker
from subagents.cluster import wire
from subagents.cluster.reaper import leave_reaper
from subagents.cluster.shipping import unpack
from subagents.core.link import FromChild, ToChild
from subagents.core.text import storable
from subagents.errors import describe
from subagents.runloop import open_plain_nursery

_RENEWALS_PER_LEASE = 5


class WorkerActor:
    """Ray calls these methods in threads of its own, so a busy loop doesn't cost the lease.

    Ray keeps no order between such calls, so the supervisor has one of each kind in flight.
    """

    _token: trio.lowlevel.TrioToken
    _nursery: trio.Nursery
    _worker: Worker

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._outbox: deque[bytes] = deque()
        self._has_mail = threading.Condition()
        self._stopped = threading.Event()
        self._replied_at = self._lease_ends = 0.0

    def start(self, parcel: bytes, folder_name: str, log_level: int) -> wire.Hello:
        """The parcel holds keys. It comes here because Ray stores a constructor's arguments."""
        name = f"{socket.gethostname()}:{os.getpid()}"
        logger = logging.getLogger("subagents")
        logger.setLevel(log_level)
        logger.addHandler(_Forwarder(self))
        scratch = Path(tempfile.gettempdir()).resolve() / folder_name / uuid.uuid4().hex
        opened: Future[None] = Future()
        try:
            leave_reaper(scratch)
            kit = unpack(parcel, scratch)
            threading.Thread(target=self._run_loop, args=(kit, opened), daemon=True).start()
            opened.result()
        except Exception as error:
            return wire.Hello(name, describe(error))
        self._replied_at = time.monotonic()
        self._renew_lease()
        threading.Thread(target=self._hold_to_lease, daemon=True).start()
        return wire.Hello(name, sandbox_problem=self._worker.sandbox_problem)

    def deliver(self, batch: bytes) -> None:
        self._token.run_sync_soon(self._hand_over, wire.TO_WORKER.decode_lines(batch))

    def collect(self) -> bytes:
        """What the children have sent. If there is nothing for a while, an empty batch."""
        self._renew_lease()
        with self._has_mail:
            self._has_mail.wait_for(lambda: self._outbox, self._lease_seconds / _RENEWALS_PER_LEASE)
            batch = wire.take_batch(self._outbox)
        self._replied_at = time.monotonic()
        return batch

    def stop(self) -> None:
        """Cancel the children, and close their models and tools."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._nursery.cancel_scope.cancel)
        self._stopped.wait(wire.STOP_SECONDS)

    def post(self, message: FromChild | wire.Logged) -> None:
        line = wire.encode(message)
        # A host's tool or model can make an ill-typed message. That must fail its own run, here,
        # and not the batch that it shares with others.
        wire.FROM_WORKER.decode(line)
        with self._has_mail:
            self._outbox.append(line)
            self._has_mail.notify()

    def _renew_lease(self) -> None:
        # Counted from our last reply, which a new call shows to have arrived. The supervisor counts
        # from that arrival, so this end always lapses first, however long the calls take.
        self._lease_ends = self._replied_at + self._lease_seconds

    def _hold_to_lease(self) -> None:
        while (left := self._lease_ends - time.monotonic()) > 0:
            time.sleep(left)
        self.stop()
        os._exit(1)  # nothing less stops a tool that runs in a thread

    def _run_loop(self, kit: KitSpec, opened: Future[None]) -> None:
        try:
            trio.run(self._serve, kit, opened)
        except BaseException as error:
            if opened.done():
                logging.critical("the worker failed: %s", kit.config.redact(describe(error)))
                os._exit(1)
            opened.set_exception(error)
        self._stopped.set()

    async def _serve(self, kit: KitSpec, opened: Future[None]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with (
            open_plain_nursery() as self._nursery,
            open_worker(kit, self._nursery, self.post) as self._worker,
        ):
            # While this exists, no sibling's reaper removes the folder that they share.
            await trio.Path(kit.scratch).mkdir(mode=0o700, parents=True)
            opened.set_result(None)
            await trio.sleep_forever()

    def _hand_over(self, messages: list[ToChild]) -> None:
        if not self._nursery.cancel_scope.cancel_called:
            for message in messages:
                self._worker.send(message)


class _Forwarder(logging.Handler):
    def __init__(self, actor: WorkerActor) -> None:
        super().__init__()
        self._actor = actor

    def emit(self, record: logging.LogRecord) -> None:
        self._actor.post(wire.Logged(record.name, record.levelno, storable(self.format(record))))
