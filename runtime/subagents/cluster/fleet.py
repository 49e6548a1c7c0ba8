"""Keeps the configured number of workers alive."""

import logging
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio
from ray.exceptions import RayError

from subagents.child.resources import ResourceSpec
from subagents.cluster.connection import connect
from subagents.cluster.dispatcher import Dispatcher
from subagents.cluster.payload import pack
from subagents.cluster.remote import RemoteWorker, actor_factory
from subagents.config.schema import Ray
from subagents.config.settings import Config
from subagents.domain.text import head_and_tail
from subagents.errors import ConfigError, describe
from subagents.runloop import in_thread, open_plain_nursery

# How long to wait for the other workers. Runs never move, so the first would keep a whole burst.
_STRAGGLER_SECONDS = 10
_LONGEST_RETRY_SECONDS = 30

log = logging.getLogger("subagents.cluster")


class Fleet:
    """Starts the workers, and replaces each one that is lost."""

    def __init__(
        self,
        settings: Ray,
        create: Callable[[], Any],
        payload: bytes,
        dispatcher: Dispatcher,
        nursery: trio.Nursery,
        config: Config,
    ) -> None:
        self._settings, self._create, self._payload = settings, create, payload
        self._dispatcher, self._nursery, self._config = dispatcher, nursery, config
        self._folder_name = f"subagents-{uuid.uuid4().hex}"
        self._opening: trio.CancelScope | None = None
        self._problem: str | None = None

    async def open(self, deadline: float) -> None:
        """Start the workers, and wait for all or, failing that, some. Raises `ConfigError`."""
        settings = self._settings
        with trio.move_on_at(deadline) as self._opening:
            for _ in range(settings.workers):
                self._nursery.start_soon(self._run_worker)
            await trio.sleep_forever()
        self._opening, ready = None, len(self._dispatcher.loads)
        if self._problem:
            raise ConfigError(self._problem)
        if not ready:
            raise ConfigError(
                f"no worker started within {settings.connect_timeout_seconds:g}s "
                "(connectTimeoutSeconds). Check with `ray status` that a node has room for one "
                "(numCpus, numGpus, memory, resources); a runtimeEnv may need longer to install"
            )
        if ready < settings.workers:
            log.warning("%d of %d workers have started; the rest may join", ready, settings.workers)

    async def _run_worker(self, delay: float = 0) -> None:
        """One worker's life. Its successor starts as soon as it fails."""
        await trio.sleep(delay)
        dispatcher, worker = self._dispatcher, RemoteWorker(self._settings.lease_seconds)
        try:
            if not await self._start(worker):
                self._nursery.start_soon(
                    self._run_worker, min(2 * delay or 1, _LONGEST_RETRY_SECONDS)
                )
                return
            try:
                await worker.serve(dispatcher.receive)
            except (RayError, TimeoutError) as error:
                runs, why = dispatcher.withdraw(worker), self._explain(error)
                log.warning("worker %s was lost, with %d runs: %s", worker.name, runs, why)
            self._nursery.start_soon(self._run_worker)
            await worker.wait_until_gone()
        finally:
            await worker.stop()
        dispatcher.give_up(worker)

    async def _start(self, worker: RemoteWorker) -> bool:
        try:
            await worker.start(self._create, self._payload, self._folder_name)
        except Exception as error:
            problem = f"a worker could not start: {self._explain(error)}"
            if self._opening:
                self._problem = problem
                self._opening.cancel()
            else:
                log.error("%s", problem)
            return False
        log.info("worker %s has started", worker.name)
        if worker.sandbox_problem and self._config.has_sandbox:
            log.warning(
                "worker %s takes no sandboxed runs: %s", worker.name, worker.sandbox_problem
            )
        self._dispatcher.join(worker)
        if opening := self._opening:
            is_last = len(self._dispatcher.loads) == self._settings.workers
            patience = 0 if is_last else _STRAGGLER_SECONDS
            opening.deadline = min(opening.deadline, trio.current_time() + patience)
        return True

    def _explain(self, error: Exception) -> str:
        # Ray puts a whole traceback between the kind of failure and its cause.
        return " ".join(head_and_tail(self._config.redact(describe(error)), 700).split())


@asynccontextmanager
async def open_fleet(
    resources: ResourceSpec, settings: Ray, deadline: float, dispatcher: Dispatcher
) -> AsyncIterator[None]:
    """Raises `ConfigError` by `deadline`. Leaving ends the workers, even when cancelled."""
    payload = await in_thread(pack, resources)
    async with connect(settings, deadline) as runtime_env, open_plain_nursery() as nursery:
        try:
            create = await in_thread(actor_factory, settings, runtime_env)
        except (ValueError, TypeError) as error:
            raise ConfigError(f"Ray refuses these settings: {error}") from None
        await Fleet(settings, create, payload, dispatcher, nursery, resources.config).open(deadline)
        yield
        nursery.cancel_scope.cancel()
