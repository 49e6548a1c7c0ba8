"""Getting an agent ready for a prompt: the handshake, a new or reopened session, and its mode."""

import attrs
import trio

from subagents.child.acp import messages
from subagents.child.acp.connection import Connection
from subagents.child.acp.messages import AgentFailed, Hello, Opened, RpcError
from subagents.child.acp.recorder import Memory
from subagents.config.schema import Acp
from subagents.domain.text import one_line

# The modes in which known agents ask before they change anything, the strictest first.
_ASKING_MODES = ("read-only", "default", "ask")
# How long to wait for the first message, once the agent has printed something else.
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
    modes: dict[str, str | None]

    @property
    def quirks(self) -> Quirks:
        return _QUIRKS.get(self.hello.agent_info.name if self.hello.agent_info else "", Quirks())


async def open_session(
    connection: Connection, settings: Acp, mode: str | None, folder: str, memory: Memory
) -> Session:
    """Reopen the session in `memory`, or make one if it has none. Raises `AgentFailed`."""
    with trio.move_on_after(settings.start_timeout_seconds):
        hello = await _initialize(connection)
        opened = await _new_or_reopened(connection, hello, folder, memory.session)
        if not (session_id := memory.session or opened.session_id):
            raise AgentFailed("broke the protocol in session/new: it gave no sessionId")
        # A reopened session may have gone back to its default mode.
        modes = opened.mode_settings() or memory.modes
        await _set_mode(connection, modes, session_id, mode)
        option = next(iter(opened.options("model")), None)
        model = option.current_value if option else opened.models and opened.models.current_model_id
        model = one_line(str(model or ""), 100) or None
        return Session(connection, hello, session_id, model, modes)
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


async def _new_or_reopened(
    connection: Connection, hello: Hello, folder: str, known_id: str | None
) -> Opened:
    methods, params = ["session/new"], {"cwd": folder, "mcpServers": []}
    if known_id:
        methods, params = hello.agent_capabilities.reopen_methods, params | {"sessionId": known_id}
    problem = "can't load a session"
    for method in methods:
        response = await _response_to(connection, await connection.request(method, params))
        if not (error := response.error):
            return messages.read(response.result or {}, Opened, method)
        if not known_id or error.code == messages.AUTH_REQUIRED:
            raise refusal(method, error, hello)
        problem = f"could not load its session: {error}"
    raise SessionLost(problem)


async def _set_mode(
    connection: Connection, offered: dict[str, str | None], session_id: str, wanted: str | None
) -> None:
    if wanted and wanted not in offered:
        choices = one_line(", ".join(offered), 200) or "none"
        raise AgentFailed(f'has no mode "{wanted}" (it has: {choices})')
    mode = wanted or next((mode for mode in _ASKING_MODES if mode in offered), None)
    # Where there is also an "agent" mode, as in Cursor, "ask" can only answer questions.
    if mode is None or (not wanted and mode == "ask" and "agent" in offered):
        return
    method, params = "session/set_mode", {"modeId": mode}
    if (setting := offered[mode]) is not None:
        method, params = "session/set_config_option", {"configId": setting, "value": mode}
    request = await connection.request(method, {"sessionId": session_id, **params})
    if error := (await _response_to(connection, request)).error:
        raise refusal(method, error, None)


async def _response_to(connection: Connection, request: int) -> messages.Incoming:
    """Wait for a response. Earlier messages are dropped, such as history that a load replays."""
    while True:
        message = await connection.receive()
        if message.method is None and message.id == request:
            return message
        await connection.decline(message)
