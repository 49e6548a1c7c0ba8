"""Keeps our locks, sockets and pipes out of the host's forks, such as a process pool's workers.

A fork gets a copy of every descriptor. It would then hold a lock after we had released it or died,
and keep a connection open after a kill had closed it.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Each descriptor, and what it referred to, since its number is used again once it is closed.
_private: dict[int, tuple[int, int]] = {}


def keep_from_forks(descriptor: int) -> None:
    """Have forks drop their copy of this socket or pipe. Its owner closes it as usual."""
    identity = _identity(descriptor)
    if identity[1]:  # some systems don't number their sockets, so we couldn't know it again
        _private[descriptor] = identity


@contextmanager
def exclusive_lock(descriptor: int, *, wait: bool = True) -> Iterator[None]:
    """Lock an open file for this process alone. Raises `BlockingIOError` if it may not `wait`."""
    owner = os.getpid()
    keep_from_forks(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:
            # Closing isn't enough, as a fork that has only just begun still has its copy.
            if os.getpid() == owner:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        _private.pop(descriptor, None)


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _let_go() -> None:
    """In a new fork, point each of our descriptors at /dev/null.

    Closing one would free its number, which the fork's copy of its owner may yet close again.
    """
    if not _private:
        return
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor, identity in _private.items():
        with suppress(OSError):
            if _identity(descriptor) == identity:
                os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
    _private.clear()


os.register_at_fork(after_in_child=_let_go)
