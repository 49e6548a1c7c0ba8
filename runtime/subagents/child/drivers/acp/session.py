"""Getting an agent ready for a prompt: the handshake, a new or loaded session, and its mode."""

from typing import Any, TypeVar

import attrs
import trio

from subagents.child.drivers.acp import messages
from subagents.child.drivers.acp.connection import Connection
from subagents.child.drivers.acp.messages import AgentFailed, Hello, Opened, RpcError
from subagents.config.schema import Acp
from subagents.domain.text import one_line

T = TypeVar("T")

# The modes in which known agents ask before they change anything, the strictest first.
_ASKING_MODES = ("read-only", "default")
# After a line that is no message, how long a first message may take.
_BANNER_SECONDS = 10


class SessionLost(AgentFailed):
    """The agent can't load the session that it had."""


@attrs.frozen
class Quirks:
    """Where an agent departs from the protocol, or from what the others do."""

    # It counts its cost from zero in each process, though the protocol's is the whole session's.
    restarts_cost: bool = False
    # A cancel during a model call erases the whole turn from its history, tool calls and all.
    forgets_cancelled_turn: bool = False


# By the name that an agent gives itself.
_QUIRKS = {
    "@agentclientprotocol/claude-agent-acp": Quirks(restarts_cost=True),
    "gemini-cli": Quirks(forgets_cancelled_turn=True),
}


@attrs.frozen
class Session:
    """A session that is ready for a prompt."""

    connection: Connection
    hello: Hello
    id: str
    model: str | None

    @property
    def quirks(self) -> Quirks:
        return _QUIRKS.get(self.hello.agent_info.name if self.hello.agent_info else "", Quirks())


async def open_session(
    connection: Connection, settings: Acp, mode: str | None, folder: str, known_id: str | None
) -> Session:
    """Load the session `known_id`, or with None make one. Raises `AgentFailed`."""
    with trio.move_on_after(settings.start_timeout_seconds):
        hello = await _initialize(connection)
        opened = await _new_or_load(connection, hello, folder, known_id)
        if not (session_id := known_id or opened.session_id):
            raise AgentFailed("broke the protocol in session/new: it gave no sessionId")
        # A loaded session may have gone back to its default mode.
        await _set_mode(connection, opened, session_id, mode)
        option = opened.option("model")
        model = option.current_value if option else opened.models and opened.models.current_model_id
        return Session(connection, hello, session_id, one_line(str(model or ""), 100) or None)
    seconds = settings.start_timeout_seconds
    raise connection.failure(f"was not ready in {seconds:g}s (acp.startTimeoutSeconds)")


def refusal(method: str, error: RpcError, hello: Hello | None) -> AgentFailed:
    if error.code != messages.AUTH_REQUIRED:
        return AgentFailed(f"failed {method}: {error}")
    ways = ", ".join(way.name or way.id for way in hello.auth_methods) if hello else ""
    offered = f" It offers: {one_line(ways, 200)}." if ways else ""
    return AgentFailed(
        f"needs a login ({error}).{offered} Log in with the agent's own command, or put its key "
        "in its env in the config"
    )


async def _initialize(connection: Connection) -> Hello:
    # We offer no files and no terminal, so the agent uses its own.
    params = {"protocolVersion": messages.PROTOCOL_VERSION, "clientCapabilities": {}}
    request = await connection.request("initialize", params)
    response = None
    while response is None:
        had_strays = bool(connection.stray_line)
        with trio.move_on_after(_BANNER_SECONDS if had_strays else 0.5):
            response = await _response_to(connection, request)
        if response is None and had_strays:
            raise connection.failure("doesn't speak ACP")
    if response.error:
        raise refusal("initialize", response.error, None)
    hello = messages.read(response.result, Hello, "initialize")
    if hello.protocol_version != messages.PROTOCOL_VERSION:
        raise AgentFailed(
            f"speaks version {hello.protocol_version} of ACP, and we speak "
            f"{messages.PROTOCOL_VERSION}"
        )
    return hello


async def _new_or_load(
    connection: Connection, hello: Hello, folder: str, known_id: str | None
) -> Opened:
    method, params = "session/new", {"cwd": folder, "mcpServers": []}
    if known_id:
        if not hello.agent_capabilities.load_session:
            raise SessionLost("can't load a session")
        method, params = "session/load", params | {"sessionId": known_id}
    response = await _response_to(connection, await connection.request(method, params))
    if (error := response.error) and known_id and error.code != messages.AUTH_REQUIRED:
        raise SessionLost(f"could not load its session: {error}")
    if error:
        raise refusal(method, error, hello)
    return messages.read(response.result or {}, Opened, method)


async def _set_mode(
    connection: Connection, opened: Opened, session_id: str, wanted: str | None
) -> None:
    params: dict[str, Any]
    if opened.modes:
        offered = [mode.id for mode in opened.modes.available_modes]
        method, params, key = "session/set_mode", {}, "modeId"
    else:
        option = opened.option("mode")
        offered = [str(choice.get("value")) for choice in option.options] if option else []
        method, params, key = (
            "session/set_config_option",
            {"configId": option and option.id},
            "value",
        )
    if wanted and wanted not in offered:
        choices = one_line(", ".join(offered), 200) or "none"
        raise AgentFailed(f'has no mode "{wanted}" (it has: {choices})')
    if mode := wanted or next((mode for mode in _ASKING_MODES if mode in offered), None):
        request = await connection.request(method, {"sessionId": session_id, key: mode, **params})
        if error := (await _response_to(connection, request)).error:
            raise refusal(method, error, None)


async def _response_to(connection: Connection, request: int) -> messages.Incoming:
    """What comes before it is dropped, such as the history that a load replays."""
    while True:
        message = await connection.receive()
        if message.method is None and message.id == request:
            return message
        await connection.decline(message)
