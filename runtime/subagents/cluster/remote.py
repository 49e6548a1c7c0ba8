"""The supervisor's end of one worker: its calls to Ray, none of which is made on the loop."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
import trio
from ray.exceptions import ActorDiedError, RayError

from subagents.cluster import wire
from subagents.cluster.actor import WorkerActor
from subagents.config.schema import Ray
from subagents.errors import ConfigError
from subagents.protocol.child_messages import FromChild
from subagents.runloop import in_thread, open_plain_nursery, wait_future

_RETRY_SECONDS = 0.25
_MARGIN_SECONDS = 1


def actor_factory(settings: Ray, runtime_env: dict[str, Any]) -> Callable[[], Any]:
    """Raises `ValueError` or `TypeError` for a request that Ray doesn't accept."""
    actor_class: Any = ray.remote(WorkerActor)
    configured = actor_class.options(
        num_cpus=settings.num_cpus,
        num_gpus=settings.num_gpus,
        memory=settings.memory,
        resources=settings.resources,
        runtime_env=runtime_env,
        scheduling_strategy="SPREAD",
        max_concurrency=3,  # deliver, collect and stop
        max_restarts=0,  # a restarted actor would have forgotten its children
        enable_task_events=False,
    )
    return partial(configured.remote, settings.lease_seconds)


class RemoteWorker:
    """One actor, from its start to its end. A replacement is another of these."""

    name: str
    sandbox_problem: str | None

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._actor: Any = None
        self._heard_at: float | None = None
        self._outbox: deque[bytes] = deque()
        self._idle = trio.lowlevel.ParkingLot()

    async def start(self, create: Callable[[], Any], payload: bytes, folder_name: str) -> None:
        """Waits for as long as the cluster has no room. Call `stop` however this ends."""
        # Ray ends an actor whose handle is dropped, as this one is if we are cancelled.
        self._actor = await _use_ray(create)
        level = logging.getLogger("subagents").getEffectiveLevel()
        hello: wire.Hello = await self._call("start", payload, folder_name, level)
        if hello.problem:
            raise ConfigError(hello.problem)
        self.name, self.sandbox_problem = hello.name, hello.sandbox_problem
        self._heard_at = trio.current_time()

    def send(self, message: wire.ToWorker) -> None:
        self._outbox.append(wire.encode(message))
        self._idle.unpark_all()

    async def serve(self, receive: Callable[[FromChild], None]) -> None:
        """Pass messages both ways. Raises `RayError` or `TimeoutError` once the worker is lost."""
        async with open_plain_nursery(first_only=True) as nursery:
            nursery.start_soon(self._deliver)
            while True:
                batch = await self._call_within_lease("collect")
                self._heard_at = trio.current_time()
                for message in wire.FROM_WORKER.decode_lines(batch):
                    if isinstance(message, wire.Logged):
                        logger = logging.getLogger(message.logger)
                        logger.log(message.level, "worker %s: %s", self.name, message.text)
                    else:
                        receive(message)

    async def wait_until_gone(self) -> None:
        """Return once a lost worker has no child left: it says so, it died, or its lease ended.

        Silence proves nothing, and a run must not resume beside its own earlier attempt.
        """
        assert self._heard_at is not None
        seconds = self._lease_seconds + wire.STOP_SECONDS + _MARGIN_SECONDS
        with trio.move_on_at(self._heard_at + seconds):
            while not await self._ask_to_stop():  # noqa: ASYNC110 - only asking again can tell
                await trio.sleep(_RETRY_SECONDS)
        self._heard_at = None

    async def stop(self) -> None:
        """End the actor, within a few seconds, even when cancelled."""
        if self._heard_at is not None:
            with trio.move_on_after(wire.STOP_SECONDS + _MARGIN_SECONDS, shield=True):
                await self._ask_to_stop()
        if self._actor is not None:
            with trio.move_on_after(_MARGIN_SECONDS, shield=True), suppress(RayError, ValueError):
                await _use_ray(partial(ray.kill, self._actor))

    async def _ask_to_stop(self) -> bool:
        try:
            await self._call("stop")
        except RayError as error:
            return isinstance(error, ActorDiedError)
        return True

    async def _deliver(self) -> None:
        while True:
            if not self._outbox:
                await self._idle.park()
            await self._call_within_lease("deliver", wire.take_batch(self._outbox))

    async def _call_within_lease(self, method: str, *arguments: object) -> Any:
        with trio.move_on_after(self._lease_seconds):
            return await self._call(method, *arguments)
        raise TimeoutError(f"no answer for {self._lease_seconds:g}s (leaseSeconds)")

    async def _call(self, method: str, *arguments: object) -> Any:
        submit = getattr(self._actor, method).remote
        return await wait_future(await _use_ray(lambda: submit(*arguments).future()))


async def _use_ray(action: Callable[[], Any]) -> Any:
    """Even submitting a call can block, as a large argument waits for room in the object store."""

    def act() -> Any:
        if not ray.is_initialized():  # or Ray would start a cluster of its own, on the host
            raise RayError("the host has shut Ray down")
        return action()

    return await in_thread(act)
