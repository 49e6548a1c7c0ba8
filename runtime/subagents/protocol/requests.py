"""What the host may ask of the supervisor. No child can import this module."""

import uuid
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from subagents.config.schema import Thinking
from subagents.config.settings import Config
from subagents.domain.groups import GroupTerms
from subagents.domain.options import SpawnOptions
from subagents.domain.runs import KILLED, Admitted, Ending, File, Location, RunSpec
from subagents.domain.tenants import tenant_of
from subagents.domain.transcript import Entry, Verdict
from subagents.errors import Refused


class Caller(Struct, frozen=True):
    """Who asks. `route` is JSON text, and `model` the model that the caller itself runs on.

    `payer` is the requester whose daily budget it spends, if that isn't its own.
    Both that and `key` include the tenant; see `domain/tenants.py`. `result_chars` is how much
    of the children's results one reply of a session tool holds.
    """

    key: str
    agent_id: str
    route: str | None = None
    model: str | None = None
    inside_child: bool = False
    payer: str | None = None
    result_chars: int = 24_000
    # The OpenTelemetry span that it is in; see `RunSpec.span`.
    span: str | None = None

    @property
    def tenant(self) -> str | None:
        return tenant_of(self.key)


class _Request(Struct, frozen=True, tag=True):
    pass


class Origin(Struct, frozen=True):
    """What a fork starts from."""

    spec: RunSpec
    entries: tuple[Entry, ...]
    files: tuple[File, ...]


class Spawn(_Request, frozen=True):
    """Start a session. Answered with its run, once that is stored."""

    caller: Caller
    options: SpawnOptions
    location: Location | Refused = Location()
    # False for a model's spawn, and for one with a tenant's token.
    by_operator: bool = False
    origin: Origin | None = None


class SpawnGroup(_Request, frozen=True):
    """Store a group whose members have been admitted. Answered with its own run, once stored."""

    caller: Caller
    group: RunSpec
    terms: GroupTerms
    members: tuple[Admitted, ...]
    warnings: tuple[str, ...] = ()


class Continue(_Request, frozen=True):
    """Steer a session's unfinished run, or else start its next.

    Answered with that run, or with `StillEnding`.
    """

    caller: Caller
    session_key: str
    text: str


class Brief(Struct, frozen=True):
    """What a lead is asked. Its `id` keeps its children apart from any other lead's."""

    goal: str
    agent_id: str | None = None
    model: str | None = None
    thinking: Thinking | None = None
    timeout: float = 0
    id: str = field(default_factory=lambda: str(uuid.uuid4()))


class Lead(_Request, frozen=True):
    """Start a lead's run from `history`. With none, resume it, unless it has ended."""

    spec: RunSpec
    history: tuple[Entry, ...]


class Steer(_Request, frozen=True):
    """Answered with True once stored, or False if the run has ended."""

    spec: RunSpec
    text: str
    interrupt: bool = False


class Kill(_Request, frozen=True):
    """Answered once the run's outcome is stored, with whether this is what ended it."""

    run_id: str
    ending: Ending = KILLED


class KillGroup(_Request, frozen=True):
    """Answered once it is stored that the group stops, with False if that was already so."""

    group_id: str


class Pause(_Request, frozen=True):
    """Pause or resume a run or a group. Answered once that is stored, with whether it changed."""

    run_id: str
    on: bool
    by_operator: bool


class PauseScope(_Request, frozen=True):
    """The same for a tenant, or for `ALL_TENANTS`."""

    scope: str
    on: bool


class Update(_Request, frozen=True):
    """Change these fields of `spec`, and give a group new `terms`.

    Answered False if it is too late, and None if `spec` is no longer the latest.
    """

    spec: RunSpec
    fields: Mapping[str, Any]
    terms: GroupTerms | None = None


class StoreRequest(_Request, frozen=True):
    """Answered once the store has the model request that a run has in flight, if any."""

    run_id: str


class Settle(_Request, frozen=True):
    """Settle a question of `requester`'s, or with None anyone's. Answered False if too late."""

    requester: str | None
    question_id: str
    verdict: Verdict
    text: str = ""


class Describe(_Request, frozen=True):
    """Answered with what the supervisor knows of these runs that their rows don't say."""

    specs: tuple[RunSpec, ...]


class Measure(_Request, frozen=True):
    """Answered with a snapshot of how busy the supervisor is, or with a `tenant` of its part."""

    tenant: str | None = None


class Reload(_Request, frozen=True):
    """Put a config that has been checked in force. Answered once it is."""

    config: Config


class MarkErasing(_Request, frozen=True):
    """Refuse a tenant's new runs, or stop doing so. If it `is_erased`, forget it too."""

    tenant: str
    on: bool
    is_erased: bool = False


class Drain(_Request, frozen=True):
    """Answered once no run can go further, with whether a question may still be open.

    The answer is None if the supervisor is suspended.
    """

    deny_questions: bool = False


class Suspend(_Request, frozen=True):
    """Answered once every run has stopped and been stored, ready to resume.

    Calls in flight get `grace` seconds to finish. With None, only tool calls get a few.
    """

    grace: float | None = None


Request = (
    Spawn
    | SpawnGroup
    | KillGroup
    | Continue
    | Lead
    | Steer
    | Kill
    | Pause
    | PauseScope
    | Update
    | StoreRequest
    | Settle
    | Describe
    | Measure
    | Reload
    | MarkErasing
    | Drain
    | Suspend
)
