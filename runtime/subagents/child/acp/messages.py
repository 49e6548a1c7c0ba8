"""The parts of the Agent Client Protocol, version 1, that we read. Other fields are ignored."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from subagents.child.link import RunFailed
from subagents.domain.lifecycle import Reason
from subagents.domain.text import one_line
from subagents.domain.transcript import Tokens, Usage

T = TypeVar("T")

PROTOCOL_VERSION = 1
AUTH_REQUIRED = -32000
METHOD_NOT_FOUND = -32601


class AgentFailed(RunFailed):
    """Ends the run. The driver puts the agent's name before the text, to make a sentence."""

    def __init__(self, text: str) -> None:
        super().__init__(Reason.AGENT_ERROR, text)


class _Part(Struct, frozen=True, rename="camel"):
    pass


class RpcError(_Part, frozen=True):
    """Why a request failed."""

    code: int = 0
    message: str = ""
    data: Any = None

    def __str__(self) -> str:
        return one_line(f"{self.message} {self.data or ''}", 400)


class Incoming(_Part, frozen=True):
    """A request, which has a `method` and an `id`; a notification; or a response."""

    jsonrpc: str
    id: int | str | None = None
    method: str | None = None
    params: Any = None
    result: Any = None
    error: RpcError | None = None


class Named(_Part, frozen=True):
    """A mode, a way to log in, or the agent itself."""

    id: str = ""
    name: str = ""


class PromptCapabilities(_Part, frozen=True):
    """What a prompt may hold besides text."""

    image: bool = False


class SessionCapabilities(_Part, frozen=True):
    """What a session can do. Any object, even an empty one, means that it is offered."""

    resume: dict[str, Any] | None = None


class Capabilities(_Part, frozen=True):
    """The optional things that an agent can do."""

    load_session: bool = False
    prompt_capabilities: PromptCapabilities = PromptCapabilities()
    session_capabilities: SessionCapabilities | None = None

    @property
    def reopen_methods(self) -> list[str]:
        """The ways to go on with a session. A resume comes first, as it replays no history."""
        can_resume = self.session_capabilities and self.session_capabilities.resume is not None
        offered = {"session/resume": can_resume, "session/load": self.load_session}
        return [method for method, is_offered in offered.items() if is_offered]


class Hello(_Part, frozen=True):
    """The result of `initialize`."""

    protocol_version: int
    agent_capabilities: Capabilities = Capabilities()
    auth_methods: tuple[Named, ...] = ()
    agent_info: Named | None = None


class Modes(_Part, frozen=True):
    """The modes that a session can be put in."""

    available_modes: tuple[Named, ...] = ()


class Models(_Part, frozen=True):
    """The older way for a session to name its model."""

    current_model_id: str | None = None


class Choice(_Part, frozen=True):
    """A value that a setting can have, or a group of such."""

    value: Any = None
    options: "tuple[Choice, ...] | None" = None


class ConfigOption(_Part, frozen=True):
    """One of a session's settings, such as its mode or its model."""

    id: str
    category: str | None = None
    current_value: Any = None
    options: tuple[Choice, ...] | None = None

    @property
    def values(self) -> list[str]:
        choices = (each for choice in self.options or () for each in choice.options or (choice,))
        return [choice.value for choice in choices if isinstance(choice.value, str)]


class Opened(_Part, frozen=True):
    """The result of `session/new`, or of reopening a session, which gives no id."""

    session_id: str | None = None
    modes: Modes | None = None
    models: Models | None = None
    config_options: tuple[ConfigOption, ...] | None = None

    def options(self, category: str) -> list[ConfigOption]:
        """The settings in a category. A category is optional, so a matching id counts too."""
        return [o for o in self.config_options or () if category in (o.category, o.id)]

    def mode_settings(self) -> dict[str, str | None]:
        """Each mode on offer, with the id of its setting, or None for `session/set_mode`."""
        settings = {v: o.id for o in reversed(self.options("mode")) for v in o.values}
        modes = self.modes.available_modes if self.modes else ()
        return {**settings, **{mode.id: None for mode in modes}}


class TokenCounts(_Part, frozen=True):
    """What one prompt used."""

    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    total_tokens: Tokens | None = None
    thought_tokens: Tokens | None = None
    cached_read_tokens: Tokens | None = None
    cached_write_tokens: Tokens | None = None

    def as_usage(self) -> Usage:
        """Only the total shows whether cached and thought tokens are counted in the other two."""
        read, written = self.cached_read_tokens or 0, self.cached_write_tokens or 0
        taken, given = self.input_tokens + read + written, self.output_tokens
        if not self.total_tokens:
            return Usage(taken, given + (self.thought_tokens or 0), read, written)
        if taken + given > self.total_tokens:
            taken = self.input_tokens
        return Usage(taken, max(given, self.total_tokens - taken), read, written)


class Stopped(_Part, frozen=True):
    """The result of `session/prompt`."""

    stop_reason: str
    usage: TokenCounts | None = None


class Block(_Part, frozen=True):
    """A piece of content. Only text is kept."""

    text: str = ""


class TextChunk(_Part, frozen=True):
    """A piece of the agent's reply."""

    content: Block
    message_id: str | None = None


class Money(_Part, frozen=True):
    """A session's cost so far."""

    amount: float
    currency: str


class UsageUpdate(_Part, frozen=True):
    """An update on what the session has used."""

    cost: Money | None = None


class CallContent(_Part, frozen=True):
    """What a call shows: a block of content, or a change to a file."""

    content: Block | None = None
    path: str | None = None
    old_text: str | None = None
    new_text: str | None = None


class Location(_Part, frozen=True):
    """A file that a call touches."""

    path: str


class CallUpdate(_Part, frozen=True):
    """An update on one of the agent's tool calls. None leaves a field as it was."""

    tool_call_id: str
    name: str | None = None
    title: str | None = None
    kind: str | None = None
    status: str | None = None
    raw_input: Any = None
    raw_output: Any = None
    content: tuple[CallContent, ...] | None = None
    locations: tuple[Location, ...] | None = None


class PermissionOption(_Part, frozen=True):
    """One of the answers that a permission request offers."""

    option_id: str
    kind: str


class PermissionRequest(_Part, frozen=True):
    """The parameters of `session/request_permission`."""

    tool_call: CallUpdate
    options: tuple[PermissionOption, ...]


class SessionUpdate(_Part, frozen=True):
    """The parameters of `session/update`. `update["sessionUpdate"]` names its kind."""

    session_id: str
    update: dict[str, Any]


def read(value: Any, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise AgentFailed(f"broke the protocol in {what}: {error}") from None
