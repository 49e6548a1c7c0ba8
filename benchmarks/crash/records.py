"""What the host tells the ledger, one JSON line each. A `ticket` is the host's name for a spawn."""

from typing import Any

from msgspec import Struct


class _Record(Struct, frozen=True, tag=True):
    pass


class Opening(_Record, frozen=True):
    """The host has started, and is about to open its state directory."""


class Asked(_Record, frozen=True):
    ticket: str
    requester: str
    route: Any


class Accepted(_Record, frozen=True):
    ticket: str
    run_id: str


class Steered(_Record, frozen=True):
    """A steer was acknowledged."""

    ticket: str
    text: str


class Saw(_Record, frozen=True):
    """The model got a request, with these messages from the user after the task."""

    ticket: str
    steers: list[str]


class Questioned(_Record, frozen=True):
    """The host has seen a question. `call` names the call that asked."""

    call: str
    id: str


class Deciding(_Record, frozen=True):
    """The host is about to settle a call's question, with "approve", "deny" or an answer."""

    call: str
    verdict: str


class Settled(_Record, frozen=True):
    """That was acknowledged."""

    call: str
    verdict: str


class Told(_Record, frozen=True):
    """The model got this result for a call that asks."""

    call: str
    text: str


class Refused(_Record, frozen=True):
    """The model failed a request, as it was down or rate limited."""


class Effect(_Record, frozen=True):
    """A tool did its work. `call` names one call that the model made."""

    tool: str
    call: str


class Ended(_Record, frozen=True):
    """An outcome, as a waiter, the sink or the last look at the store had it."""

    ticket: str
    run_id: str
    status: str
    result: str
    notes: tuple[str, ...]


class Announced(_Record, frozen=True):
    ticket: str
    id: str
    requester: str
    route: Any


class Stored(_Record, frozen=True):
    """After the last restart, the store has an outcome for this run."""

    ticket: str
    reason: str | None


class GroupAccepted(_Record, frozen=True):
    ticket: str
    group_id: str
    size: int


class DependentAccepted(_Record, frozen=True):
    """A run that comes after the group with this ticket."""

    ticket: str
    run_id: str


class MemberAsked(_Record, frozen=True):
    """The model got a request from a member of a group."""

    ticket: str
    member: str
    session_key: str


class DependentAsked(_Record, frozen=True):
    """The model got a request from a dependent, which held the results of members that ended so."""

    ticket: str
    statuses: list[str]


class GroupAnnounced(_Record, frozen=True):
    ticket: str
    id: str
    text: str


class GroupStored(_Record, frozen=True):
    """After the last restart, the store has these outcomes for a group's members."""

    ticket: str
    statuses: list[str]


class DependentStored(_Record, frozen=True):
    ticket: str


GroupRecord = (GroupAccepted | MemberAsked | GroupAnnounced | GroupStored) | (
    DependentAccepted | DependentAsked | DependentStored
)
Record = (
    GroupRecord
    | (Opening | Asked | Accepted | Steered | Saw | Effect | Ended | Announced | Stored)
    | (Questioned | Deciding | Settled | Told | Refused)
)
