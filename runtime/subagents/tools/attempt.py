"""What tools share for the length of one attempt of a run."""

import logging
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import attrs
import trio

from subagents.domain.transcript import Entry, Note
from subagents.errors import ToolError, describe
from subagents.future import Future

T = TypeVar("T")

log = logging.getLogger("subagents.tools")


class ChildLink(Protocol):
    def keep_in_memory(self) -> AbstractContextManager[None]: ...

    def record(self, *entries: Entry) -> None: ...


@attrs.frozen
class WorktreePaths:
    """A run's worktree, the checkout that it is a copy of, and the Git directories it uses."""

    root: Path
    checkout: Path
    git_dirs: tuple[Path, ...]

    def copies_of(self, paths: Iterable[Path]) -> tuple[Path, ...]:
        """Where those of `paths` that are in the checkout are in the worktree."""
        inside = (path for path in paths if path.is_relative_to(self.checkout))
        return tuple(self.root / path.relative_to(self.checkout) for path in inside)


@attrs.define
class _Held:
    value: Future[Any] = attrs.Factory(Future)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    closed: trio.Event = attrs.Factory(trio.Event)


@attrs.define(eq=False)
class AttemptScope:
    """Holds things, such as processes, that outlast a tool call and must end with the attempt.

    Each is held by a task of its own, so it ends even if the driver resists a kill. `private_tmp`
    is a sandbox's `/tmp`. `changed_files` are those that file tools changed since the last step.
    What is held may add `notes` for the outcome as it ends.
    """

    _nursery: trio.Nursery
    _link: ChildLink
    private_tmp: Path | None = None
    worktree: WorktreePaths | None = None
    changed_files: list[str] = attrs.Factory(list)
    notes: list[str] = attrs.Factory(list)
    _held: dict[Hashable, _Held] = attrs.Factory(dict)
    _is_over: bool = False

    async def hold(self, key: Hashable, opener: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """What `opener` gives. It is entered at the first call with this key, and left at the end.

        Raises what entering raised, and then the next call tries again. Cancelling stops only
        the wait.
        """
        if self._is_over:
            await trio.lowlevel.checkpoint_if_cancelled()  # a kill is no fault of the caller's
            raise ToolError("The run has ended.")
        if (held := self._held.get(key)) is None:
            held = self._held[key] = _Held()
            self._nursery.start_soon(self._keep, key, held, opener)
        return cast("T", await held.value.wait())

    def note(self, text: str) -> None:
        """Add to the run's Notes."""
        self._link.record(Note(text))

    def keep_in_memory(self) -> AbstractContextManager[None]:
        """Inside this, a run that waits for a model or an answer doesn't end its attempt."""
        return self._link.keep_in_memory()

    def cancel(self) -> None:
        self._is_over = True
        for held in self._held.values():
            held.scope.cancel()

    async def aclose(self) -> None:
        """End all that is held, and wait for that even when cancelled."""
        self.cancel()
        for held in list(self._held.values()):
            with trio.CancelScope(shield=True):
                await held.closed.wait()

    async def _keep(
        self, key: Hashable, held: _Held, opener: Callable[[], AbstractAsyncContextManager[Any]]
    ) -> None:
        try:
            with held.scope:
                async with opener() as value:
                    held.value.succeed(value)
                    await trio.sleep_forever()
        except Exception as error:
            if held.value.done:
                log.error("%s failed: %s", key, describe(error))
            held.value.fail(error)
        finally:
            held.value.fail(ToolError("The run has ended."))
            del self._held[key]
            held.closed.set()
