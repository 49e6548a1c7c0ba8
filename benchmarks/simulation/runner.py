"""Runs one history, and shrinks one that fails."""

import gc
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import attrs
import trio
import trio.testing
from msgspec import structs

from benchmarks.simulation.history import History
from benchmarks.simulation.host import Host
from benchmarks.simulation.record import Record, Violation
from benchmarks.simulation.world import World
from subagents.domain import lifecycle
from subagents.env import use_env
from subagents.store.sqlite.database import open_database

# A path's length is in prompts, and so decides when a context is summarised.
_ROOT_LENGTH = 160


@attrs.frozen
class Result:
    digest: str
    faults: Counter[str]
    edges: Counter[str]
    violation: Violation | None
    trace: list[str] | None


def all_edges() -> list[str]:
    return [_edge(state, trigger) for state, moves in lifecycle.MOVES.items() for trigger in moves]


def _edge(state: object, trigger: object) -> str:
    return f"{state or 'new'}: {trigger}"


def simulate(history: History, *, keeps_trace: bool = False) -> Result:
    async def main() -> Record:
        with open_database(None) as database, _folder() as root:
            use_env(world := World(history, database))
            world.record.lines = [] if keeps_trace else None
            host = Host(world, root)
            with _logging_to(host), _counting_edges(world):
                await host.play()
            return world.record

    # trio has no public way to seed its scheduler. Its own Hypothesis plugin sets these two.
    seeded: Any = {"_ALLOW_DETERMINISTIC_SCHEDULING": True, "_r": Random(history.seed)}
    with patch.multiple("trio._core._run", **seeded), _without_collections():
        record = trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    digest = record.digest.hexdigest()
    return Result(digest, record.faults, record.edges, record.violation, record.lines)


@contextmanager
def _without_collections() -> Iterator[None]:
    """The runtime has weak caches, so the moment of a collection would change what it reads."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def shrink(history: History, rule: str) -> History:
    """A history that breaks the same rule, and from which no step or option can be dropped."""

    def still_fails(candidate: History) -> bool:
        violation = simulate(candidate).violation
        return violation is not None and violation.rule == rule

    size = len(history.steps) // 2
    while size:
        start, before = len(history.steps) - size, history
        while start > -size:
            steps = history.steps[: max(start, 0)] + history.steps[start + size :]
            if still_fails(shorter := structs.replace(history, steps=steps)):
                history = shorter
            start -= size
        size = size // 2 if size > 1 or history == before else 1
    for simpler in _with_a_default(history):
        if still_fails(candidate := simpler(history)):
            history = candidate
    return history


def _with_a_default(history: History) -> Iterator[Any]:
    """Functions that each put one option of a history back to its default."""

    def defaults(data: Any) -> list[dict[str, Any]]:
        fields = [
            f for f in structs.fields(data) if not f.required and f.name not in ("steps", "seed")
        ]
        return [{f.name: f.default} for f in fields if getattr(data, f.name) != f.default]

    def in_step(index: int, change: dict[str, Any], h: History) -> History:
        step = structs.replace(h.steps[index], **change)
        return structs.replace(h, steps=(*h.steps[:index], step, *h.steps[index + 1 :]))

    for change in defaults(history):
        yield lambda h, change=change: structs.replace(h, **change)
    for change in defaults(history.settings):
        yield lambda h, c=change: structs.replace(h, settings=structs.replace(h.settings, **c))
    for index, step in enumerate(history.steps):
        for change in defaults(step):
            yield lambda h, index=index, change=change: in_step(index, change, h)


@contextmanager
def _folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as temporary:
        root = f"{Path(temporary).resolve()}/".ljust(_ROOT_LENGTH, "x")
        for name in ("work", "state"):
            Path(root, name).mkdir(parents=True)
        yield root


@contextmanager
def _logging_to(host: Host) -> Iterator[None]:
    logger, handler = logging.getLogger("subagents"), logging.Handler()
    with ExitStack() as stack:
        stack.enter_context(patch.object(handler, "emit", host.on_log))
        stack.enter_context(patch.multiple(logger, handlers=[handler], propagate=False))
        yield


@contextmanager
def _counting_edges(world: World) -> Iterator[None]:
    next_state = lifecycle.next_state

    def counted(state: Any, trigger: Any) -> Any:
        world.record.edges[_edge(state, trigger)] += 1
        return next_state(state, trigger)

    with patch.object(lifecycle, "next_state", counted):
        yield
