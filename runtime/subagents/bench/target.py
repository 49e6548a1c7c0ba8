"""What the generator asks of whatever it puts under load."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from subagents.bench.ledger import Ledger


class Spawned(NamedTuple):
    """A run or a group. `handle` is the target's own."""

    id: str
    handle: Any = None


class Resources(NamedTuple):
    """The CPU time that a process has used, and its resident memory."""

    cpu_seconds: float
    memory_bytes: float


class Target(Protocol):
    """It tells its `ledger` of each announce and event. Its methods raise `SubagentsError`.

    Its files are in `folder`, if that isn't the system's temporary one. With real models, a
    spawn is allowed `cost_margin` times the highest cost of one so far.
    """

    ledger: Ledger
    description: str
    folder: Path | None
    cost_margin: float

    async def spawn(self, session: int, task: str, usd: float | None) -> Spawned:
        """`usd` is the run's budget."""

    async def spawn_group(self, session: int, tasks: Sequence[str], usd: float | None) -> Spawned:
        """`usd` is the whole group's budget."""

    async def members(self, group: Spawned, count: int) -> list[str]: ...

    async def steer(self, run_id: str, message: str) -> bool:
        """False if the run had ended."""

    async def kill(self, run_id: str) -> bool:
        """It takes a group's id too. False if that had ended."""

    async def watch(self, run: Spawned) -> None:
        """Called when events are off, to see that the ledger hears of this run's end."""

    async def finish(self, unfinished: Sequence[str]) -> None:
        """Stop these runs and groups, and see the last announces acknowledged."""

    async def resources(self) -> Resources | None:
        """The CPU time and memory of the supervisor's process, if they can be read."""
