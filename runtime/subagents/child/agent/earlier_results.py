"""Quotes the results of the runs named in `after`, for a child that has no tool to read them."""

from pathlib import Path

from subagents.child.link import RunFailed
from subagents.child.resources import ChildResources, ToolSet
from subagents.domain.attachments import common_turn, heading, quoted
from subagents.domain.groups import RESULTS_NAME
from subagents.domain.history import has_replied
from subagents.domain.lifecycle import Reason
from subagents.domain.transcript import Entry, Note, UserTurn
from subagents.policy.tool_names import READING_TOOLS
from subagents.protocol.child_messages import Start
from subagents.runloop import run_blocking

# Text takes three or four bytes for a token, so this leaves room for the task and the reply.
_BYTES_PER_TOKEN_OF_WINDOW = 2


async def earlier_result_entries(
    start: Start, folder: Path, tool_set: ToolSet, resources: ChildResources
) -> list[Entry]:
    """What to add before the first model call. Raises `RunFailed` if they can't be shown."""
    if has_replied(start.history) or not tool_set.tools.keys().isdisjoint(READING_TOOLS):
        return []
    said = [entry.text for entry in start.history if isinstance(entry, UserTurn)]
    files = [
        folder / file.name
        for file in start.files
        if RESULTS_NAME.fullmatch(file.name)
        and not any(f"\n{heading(file.name)}\n" in f"\n{text}" for text in said)
    ]
    if not files:
        return []
    room = resources.config.agent(start.spec.agent_id).subagents.max_task_bytes
    if window := await resources.backends.context_window(start.spec.models[0], may_load=True):
        room = min(room, window * _BYTES_PER_TOKEN_OF_WINDOW)
    if (size := await run_blocking(_total_size, files)) <= room:
        text = await run_blocking(_quote, files)
        return [common_turn(text) if start.spec.group else UserTurn(text)]
    problem = (
        f"results that it comes after are {size:,} bytes, where {room:,} can be quoted "
        "(by its model's window and subagents.maxTaskBytes), and it has no read tool"
    )
    if not any(tool.origin in ("host", "mcp") for tool in tool_set.tools.values()):
        raise RunFailed(Reason.DEPENDENCY, f"the {problem}")
    return [Note(f"The {problem}")]  # one of the host's tools may read them


def _total_size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _quote(files: list[Path]) -> str:
    return "\n\n".join(quoted(file.name, file.read_text("utf-8", "replace")) for file in files)
