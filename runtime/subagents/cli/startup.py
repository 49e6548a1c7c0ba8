"""The first moments of a command. This is imported before anything slow, so it imports little."""

import gc
import os
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

BY_SIGNAL = 128
# macOS refuses a soft limit above the second, whatever its hard limit says.
_WANTED_OPEN_FILES = (65_536, 10_240)
_COLLECTOR_THRESHOLDS = (50_000, 20, 100)


@contextmanager
def importing() -> Iterator[None]:
    """Wraps a command's imports. They leave nothing to clean up, so a signal just exits.

    An exception won't do, as libraries that are being imported wrap it, or print it and go on.
    Garbage collection is off meanwhile, as it would take a fifth of the time.
    """
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, _exit) for number in numbers}
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for number, handler in previous.items():
            signal.signal(number, handler)


def collect_garbage_less_often() -> None:
    """Runs leave no cycles, and a full collection with thousands live would stall them all."""
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)


def raise_file_limit() -> None:
    """Each live stream holds a descriptor, and shells start with room for as few as 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_OPEN_FILES:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


def _exit(number: int, _: object) -> None:
    with suppress(OSError):
        os.write(2, f"subagents: stopped by {signal.Signals(number).name}\n".encode())
    os._exit(BY_SIGNAL + number)
