"""What a run's result must pass before it counts, and how far a run has got with that."""

from collections.abc import Sequence

from msgspec import Struct

from subagents.domain.text import one_line
from subagents.domain.transcript import Checked, Entry, Message, Started

# The start of the call id of a verifier's command.
CHECK_ID = "verify-"


class Verification(Struct, frozen=True, gc=False, omit_defaults=True):
    """One of the host's verifiers by `name`, or a `command`.

    A command that `is_guarded` came from a model or a tenant, so it is treated as an `exec` call.
    """

    attempts: int
    name: str | None = None
    command: str | None = None
    is_guarded: bool = False

    @property
    def title(self) -> str:
        if self.command:
            return f"the command `{one_line(self.command, 200)}`"
        return f'the verifier "{self.name}"'


class Checks(Struct, frozen=True, gc=False, omit_defaults=True):
    """A run's rejected results, and all its steps of verification, which number its commands."""

    rejections: int = 0
    steps: int = 0


NO_CHECKS = Checks()


def accepted_reply(history: Sequence[Entry]) -> Message | None:
    """The latest message, if a verifier has accepted it."""
    is_accepted = False
    for entry in reversed(history):
        if isinstance(entry, Message):
            return entry if is_accepted else None
        is_accepted |= isinstance(entry, Checked) and entry.is_accepted
    return None


def since_rejection(history: tuple[Entry, ...], run_id: str) -> tuple[Entry, ...]:
    """A function's history without the starts of its rejected tries, so that it starts afresh."""
    verdicts = (at for at, e in enumerate(history) if isinstance(e, Checked) and not e.is_accepted)
    end, started = max(verdicts, default=0), Started(run_id)
    return (*(entry for entry in history[:end] if entry != started), *history[end:])
