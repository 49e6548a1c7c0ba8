"""`subagents mcp`."""

import hashlib
import itertools
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from subagents.cli.app import App, load_app
from subagents.cli.exits import Stopped, run_async
from subagents.cli.flags import NO_DATABASE, AppFlag, ConfigFlag, DatabaseFlags
from subagents.cli.output.terminal import showing_log
from subagents.cli.own_supervisor import open_in
from subagents.cli.startup import importing
from subagents.cli.state_dirs import StateDir, chosen_dir, mcp_root
from subagents.client.backends.remote.control_socket import open_control
from subagents.client.handles.supervisor import Supervisor
from subagents.config.files import user_path
from subagents.config.settings import Config
from subagents.errors import StateDirInUse, SubagentsError, missing_extra


def mcp(
    *,
    config: ConfigFlag = None,
    app: AppFlag = None,
    state_dir: Annotated[
        Path | None,
        Parameter(help="Where to keep state. Default: a free one for this folder and config."),
    ] = None,
    database: DatabaseFlags = NO_DATABASE,
) -> None:
    if not find_spec("mcp"):  # it is imported only after the client's first answers
        raise SubagentsError(missing_extra("`subagents mcp`", "mcp"))
    with importing():
        from subagents.server.mcp.handshake import serve_stdio

    own = load_app(app).without_sink()
    loaded = own.config(config)
    if chosen := chosen_dir(*own.store(state_dir, database)):
        chosen.outlast_dead_owner()
    opened = open_in(chosen, loaded, own) if chosen else _open_free(loaded, config, own)

    async def main() -> None:
        async with opened as supervisor, open_control(supervisor._backend):
            await serve_stdio(supervisor.requester())
            await supervisor.suspend()

    with suppress(Stopped), showing_log("subagents"):
        run_async(main)


@asynccontextmanager
async def _open_free(config: Config, file: Path | None, app: App) -> AsyncIterator[Supervisor]:
    """Open this project's first free state directory, so that a client gets its runs back.

    Work that is left in a second directory resumes only when two clients are open again.
    """
    project = b"\0".join([bytes(Path.cwd()), bytes(user_path(file).resolve()) if file else b""])
    name = hashlib.sha256(project).hexdigest()[:12]
    async with AsyncExitStack() as stack:
        for number in itertools.count(1):
            with suppress(StateDirInUse):
                opened = open_in(StateDir(mcp_root() / f"{name}-{number}"), config, app)
                supervisor = await stack.enter_async_context(opened)
                break
        yield supervisor
