"""The Ray actor: an ordinary worker in a trio loop, with a lease.

Records of the `subagents` loggers go to the host. What tools print stays in Ray's logs on the node.
"""

import logging
import os
import pickle
import socket
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import attrs
import trio

from subagents.child.resources import ResourceSpec
from subagents.child.worker import Worker, open_worker
from subagents.cluster import wire
from subagents.cluster.payload import unpack
from subagents.cluster.reaper import leave_reaper
from subagents.domain.text import storable
from subagents.errors import describe
from subagents.protocol.child_messages import FromChild
from subagents.runloop import open_plain_nursery

_RENEWALS_PER_LEASE = 5


class WorkerActor:
    """Ray calls these methods in threads of its own, so a busy loop doesn't cost the lease.

    Ray keeps no order between such calls, so the supervisor has one of each kind in flight. One
    `async def` here would make Ray run them all on an asyncio loop, where they'd block each other.
    """

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._replied_at = self._lease_ends = 0.0
        self._outbox = _Outbox()
        self._loop = _Loop(self._outbox.post)

    def start(self, payload: bytes, folder_name: str, log_level: int) -> wire.Hello:
        """The payload holds keys, and Ray would store it if the constructor took it."""
        name = f"{socket.gethostname()}:{os.getpid()}"
        logger = logging.getLogger("subagents")
        logger.setLevel(log_level)
        logger.addHandler(self._outbox)
        scratch = Path(tempfile.gettempdir()).resolve() / folder_name / uuid.uuid4().hex
        try:
            leave_reaper(scratch)
            worker = self._loop.start(unpack(payload, scratch))
        except Exception as error:
            return wire.Hello(name, describe(error))
        self._replied_at = time.monotonic()
        self._renew_lease()
        threading.Thread(target=self._exit_when_lease_ends, daemon=True).start()
        return wire.Hello(name, sandbox_problem=worker.sandbox_problem)

    def deliver(self, batch: bytes) -> None:
        self._loop.send(wire.TO_WORKER.decode_lines(batch))

    def collect(self) -> bytes:
        """What the children have sent. If there is nothing for a while, an empty batch."""
        self._renew_lease()
        batch = self._outbox.take(self._lease_seconds / _RENEWALS_PER_LEASE)
        self._replied_at = time.monotonic()
        return batch

    def stop(self) -> None:
        self._loop.stop()

    def _renew_lease(self) -> None:
        # A new call proves that our last reply arrived. We count from sending that reply and the
        # supervisor from getting it, so the lease always ends here first.
        self._lease_ends = self._replied_at + self._lease_seconds

    def _exit_when_lease_ends(self) -> None:
        while (left := self._lease_ends - time.monotonic()) > 0:
            time.sleep(left)
        self.stop()
        os._exit(1)  # only an exit stops a tool that runs in a thread


class _Loop:
    """The worker, in a thread of its own."""

    _token: trio.lowlevel.TrioToken
    _nursery: trio.Nursery

    def __init__(self, post: Callable[[FromChild], None]) -> None:
        self._post = post
        self._worker: Future[Worker] = Future()
        self._stopped = threading.Event()

    def start(self, resources: ResourceSpec) -> Worker:
        threading.Thread(target=self._run, args=(resources,), daemon=True).start()
        return self._worker.result()

    def send(self, messages: list[wire.ToWorker]) -> None:
        self._token.run_sync_soon(self._hand_over, messages)

    def stop(self) -> None:
        """Cancel the children, and close their models and tools."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._nursery.cancel_scope.cancel)
        self._stopped.wait(wire.STOP_SECONDS)

    def _run(self, resources: ResourceSpec) -> None:
        try:
            trio.run(self._serve, resources)
        except BaseException as error:
            if self._worker.done():
                logging.critical("the worker failed: %s", resources.config.redact(describe(error)))
                os._exit(1)
            self._worker.set_exception(error)
        self._stopped.set()

    async def _serve(self, resources: ResourceSpec) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with (
            open_plain_nursery() as self._nursery,
            open_worker(resources, self._nursery, self._post) as worker,
        ):
            # While this exists, no sibling's reaper removes the folder that they share.
            await trio.Path(resources.scratch).mkdir(mode=0o700, parents=True)
            self._worker.set_result(worker)
            await trio.sleep_forever()

    def _hand_over(self, messages: list[wire.ToWorker]) -> None:
        if not self._nursery.cancel_scope.cancel_called:
            worker = self._worker.result()
            for message in messages:
                if isinstance(message, wire.NewConfig):
                    config, hidden = pickle.loads(message.pickled), worker.resources.config.hidden
                    hidden.add_configured(config.hidden.configured)
                    worker.reconfigure(attrs.evolve(config, hidden=hidden))
                else:
                    worker.send(message)


class _Outbox(logging.Handler):
    """The children's messages and the worker's log, until the supervisor collects them."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[bytes] = deque()
        self._has_lines = threading.Condition()

    def emit(self, record: logging.LogRecord) -> None:
        self.post(wire.Logged(record.name, record.levelno, storable(self.format(record))))

    def post(self, message: FromChild | wire.Logged) -> None:
        line = wire.encode(message)
        with self._has_lines:
            self._lines.append(line)
            self._has_lines.notify()

    def take(self, seconds: float) -> bytes:
        with self._has_lines:
            self._has_lines.wait_for(lambda: self._lines, seconds)
            return wire.take_batch(self._lines)
