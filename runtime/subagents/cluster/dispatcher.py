"""Which worker has which child, and what waits while none can take it."""

import logging
import math
import pickle
from collections.abc import Callable

import attrs
import trio
from msgspec.structs import replace

from subagents.cluster.remote import RemoteWorker
from subagents.cluster.wire import NewConfig
from subagents.config.settings import Config
from subagents.domain.lifecycle import Status
from subagents.domain.runs import Ending
from subagents.protocol.child_messages import (
    DiscardScratch,
    Exited,
    ForgetTenant,
    FromChild,
    Lost,
    PauseScopes,
    Start,
    Stop,
    ToChild,
    WatchText,
)

# A run's id and attempt.
_Child = tuple[str, int]

log = logging.getLogger("subagents.cluster")


@attrs.define
class _Waiting:
    """A child that no worker can take yet, and the messages that have come for it."""

    start: Start
    # Its deadline is the run's timeout, and it is cancelled when the wait ends.
    scope: trio.CancelScope
    messages: list[ToChild] = attrs.Factory(list)


class Dispatcher:
    """The cluster as a `Placement`."""

    def __init__(self, nursery: trio.Nursery, post: Callable[[FromChild], None]) -> None:
        self._nursery, self._post = nursery, post
        # The workers that take new children, and how many each has.
        self.loads: dict[RemoteWorker, int] = {}
        self._worker_of: dict[_Child, RemoteWorker] = {}
        self._waiting: dict[_Child, _Waiting] = {}
        self._watch = WatchText(False)
        self._paused = PauseScopes(frozenset())
        self._new_config: NewConfig | None = None

    @property
    def sandbox_problem(self) -> str | None:
        """Set while there are workers, and the sandbox works on none of them."""
        if not self.loads or not all(worker.sandbox_problem for worker in self.loads):
            return None
        worker = next(iter(self.loads))
        return f"no worker can start one. On {worker.name}, {worker.sandbox_problem}"

    def send(self, message: ToChild) -> None:
        if isinstance(message, WatchText):
            self._watch = message
        elif isinstance(message, PauseScopes):
            self._paused = message
        if isinstance(message, WatchText | PauseScopes | ForgetTenant | DiscardScratch):
            for worker in self.loads:
                worker.send(message)
            return
        child = (message.run_id, message.attempt)
        if isinstance(message, Start):
            if not self._place(message):
                self._hold(message)
        elif owner := self._worker_of.get(child):
            owner.send(message)
        elif isinstance(message, Stop):
            self._end_wait(child, None)
        elif waiting := self._waiting.get(child):
            waiting.messages.append(message)

    def reconfigure(self, config: Config) -> None:
        self._new_config = NewConfig(pickle.dumps(config))
        for worker in self.loads:
            worker.send(self._new_config)

    def receive(self, message: FromChild) -> None:
        if isinstance(message, Exited):
            worker = self._worker_of.pop((message.run_id, message.attempt))
            self.loads[worker] -= 1
        self._post(message)

    def join(self, worker: RemoteWorker) -> None:
        self.loads[worker] = 0
        worker.send(self._watch)
        worker.send(self._paused)
        if self._new_config:  # a new worker starts with the config from before any reload
            worker.send(self._new_config)
        for child, waiting in list(self._waiting.items()):
            left = max(0, waiting.scope.deadline - trio.current_time())
            if self._place(replace(waiting.start, seconds_left=None if left == math.inf else left)):
                self._waiting.pop(child).scope.cancel()
                for message in waiting.messages:
                    self.send(message)

    def withdraw(self, worker: RemoteWorker) -> int:
        """Give this worker no more children. Returns how many it has."""
        return self.loads.pop(worker)

    def give_up(self, worker: RemoteWorker) -> None:
        """Hand a withdrawn worker's runs back to the supervisor."""
        for child in [child for child, owner in self._worker_of.items() if owner is worker]:
            del self._worker_of[child]
            self._post(Lost(*child))

    def _place(self, start: Start) -> bool:
        able = (w for w in self.loads if not (start.spec.sandbox and w.sandbox_problem))
        if (worker := min(able, key=self.loads.__getitem__, default=None)) is None:
            return False
        self._worker_of[start.run_id, start.attempt] = worker
        self.loads[worker] += 1
        worker.send(start)
        return True

    def _hold(self, start: Start) -> None:
        need = "a worker with a sandbox" if start.spec.sandbox else "a worker"
        log.warning("run %s is waiting for %s", start.run_id, need)
        child, scope = (start.run_id, start.attempt), trio.CancelScope()
        if start.seconds_left is not None:
            scope.deadline = trio.current_time() + start.seconds_left
        self._waiting[child] = _Waiting(start, scope)
        self._nursery.start_soon(self._time_out, child, scope)

    async def _time_out(self, child: _Child, scope: trio.CancelScope) -> None:
        with scope:
            await trio.sleep_forever()
        self._end_wait(child, Ending(Status.TIMEOUT, error="it was waiting for a worker"))

    def _end_wait(self, child: _Child, ending: Ending | None) -> None:
        if waiting := self._waiting.pop(child, None):
            waiting.scope.cancel()
            self._post(Exited(*child, ending))
