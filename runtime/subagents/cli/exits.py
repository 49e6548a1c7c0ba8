"""How a command ends: every expected way to stop becomes one line and an exit code."""

import re
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, NoReturn, TypeVar

from cyclopts import CycloptsError

from subagents.cli.output.terminal import reserved_stdout, tell
from subagents.cli.startup import BY_SIGNAL
from subagents.errors import SubagentsError

if TYPE_CHECKING:
    import trio

T = TypeVar("T")

OK = 0
FAILED = 1
UNUSABLE = 2
WAITING = 3

# An error may quote a URL that was given in the wrong place. Read as a path, it has one slash.
_DATABASE_URL = re.compile(r"\bpostgres(ql)?(\+\w+)?:/(?!/user:password@host)\S*[^\s'\"\].,]")


class Stopped(KeyboardInterrupt):
    """A signal ended the command. Whoever knows what was left can say so with `add_note`."""

    def __init__(self, number: int) -> None:
        self.number = number


class Signals:
    """The signal that is stopping `run_async`, if any, and an event for a second."""

    def __init__(self, second: "trio.Event") -> None:
        self.first: int | None = None
        self.second = second


SIGNALS: ContextVar[Signals | None] = ContextVar("signals", default=None)


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a whole command. Only a bug gets out of here as an exception."""
    previous = signal.signal(signal.SIGTERM, _raise_stopped)
    try:
        return command() or OK
    except BaseException as raised:
        return report(raised)
    finally:
        signal.signal(signal.SIGTERM, previous)


def report(raised: BaseException) -> int:
    """Tell the user why the work stopped, and give the exit code. A bug is raised again."""
    error = raised
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    match error:
        case SubagentsError() | CycloptsError():
            line, code = "error: " + _DATABASE_URL.sub("postgresql://...", str(error)), UNUSABLE
        case KeyboardInterrupt():
            number = error.number if isinstance(error, Stopped) else signal.SIGINT
            line, code = f"stopped by {signal.Signals(number).name}", BY_SIGNAL + number
        case BrokenPipeError():
            line, code = "stopped, as the output was closed", BY_SIGNAL + signal.SIGPIPE
        case _:
            raise raised
    with suppress(OSError):
        tell(". ".join([f"subagents: {line}", *getattr(raised, "__notes__", ())]))
    return code


def run_async(main: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """Run an async function. SIGINT, SIGTERM or SIGHUP cancels it, and then raises `Stopped`."""
    import trio  # here, as several commands never need it

    from subagents.runloop import open_plain_nursery

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)

    async def until_signalled() -> T:
        SIGNALS.set(received := Signals(trio.Event()))
        with trio.open_signal_receiver(*numbers) as signals:

            async def listen() -> None:
                received.first = await anext(signals)
                work.cancel()
                await anext(signals)
                received.second.set()

            async with open_plain_nursery() as nursery:
                nursery.start_soon(listen)
                try:
                    with trio.CancelScope() as work:
                        return await main(*arguments)
                finally:
                    nursery.cancel_scope.cancel()
        raise Stopped(received.first or signal.SIGINT)

    with reserved_stdout():
        return trio.run(until_signalled)


def _raise_stopped(number: int, _: object) -> NoReturn:
    raise Stopped(number)
