"""Looks on the disk for the folder that a spawn names, since admission itself does no I/O."""

import os

from subagents.config.files import user_path
from subagents.config.settings import Config
from subagents.domain.options import SpawnOptions
from subagents.domain.runs import Location
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest, Refused
from subagents.policy import folders, runtimes

_MAX_PATH = 4096


def locate(
    config: Config, state_dir: str | None, requester_agent: str, options: SpawnOptions
) -> Location | Refused:
    """A refusal is returned for admission to raise, as a repeated idempotency key comes first."""
    try:
        agent = config.agent(runtimes.choose(config, requester_agent, options)[1])
        workspace, written = agent.workspace or config.current_dir, options.cwd or "."
        if len(written) > _MAX_PATH or not written.isprintable():
            raise InvalidRequest(f'cwd "{one_line(written, 80)}" is not a path')
        folder = os.path.realpath(workspace / user_path(written))
        folders.check_allowed("cwd", folder, agent, workspace, state_dir)
        # A cluster's workspaces may be on its nodes alone.
        is_there = config.document.cluster.ray or os.path.isdir(folder)  # noqa: PTH112
        if not is_there and folder != workspace:
            raise InvalidRequest(f"cwd {folder} is not a folder")
        return Location(None if folder == workspace else folder)
    except Refused as refusal:
        return refusal
