"""A full disk delays what a run needs set up, as it delays the store's writes."""

import errno
import logging
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from subagents.backoff import Backoff
from subagents.workplaces.git import GitError

T = TypeVar("T")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Git's words for a full disk. `git checkout` says only that it was unable to write.
_GIT_HAS_NO_ROOM = (*(f": {os.strerror(code)}" for code in _NO_ROOM), "unable to write file ")
_WAIT = Backoff(first=0.25, longest=15)

log = logging.getLogger("subagents.runs")


async def retry_while_disk_is_full(run_id: str, write: Callable[[], Awaitable[T]]) -> T:
    """Call `write` again for as long as it fails for lack of room."""
    failures = 0
    while True:
        try:
            return await write()
        except (OSError, GitError) as error:
            if not _is_lack_of_room(error):
                raise
            if (failures := failures + 1) == 1:
                log.warning("run %s waits for room on the disk: %s", run_id, error)
        await trio.sleep(_WAIT.after(failures))


def _is_lack_of_room(error: OSError | GitError) -> bool:
    if isinstance(error, OSError):
        return error.errno in _NO_ROOM
    return any(words in str(error) for words in _GIT_HAS_NO_ROOM)
