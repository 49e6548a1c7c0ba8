"""A group's counts and cost, in words."""

from subagents.domain.figures import dollars
from subagents.domain.groups import GroupInfo
from subagents.domain.lifecycle import Status


def counts(group: GroupInfo) -> str:
    others = {"failed": group.failed, "killed": group.killed, "running": group.running}
    others["waiting"] = group.waiting
    parts = [f"{group.succeeded:,} of {group.total:,} succeeded"]
    parts += [f"{number:,} {word}" for word, number in others.items() if number]
    return f"{', '.join(parts)}; cost {dollars(group.cost)}"


def summary(group: GroupInfo, flags: str = "") -> str:
    line = f"subagents: group {group.group_id}: {counts(group)}"
    if group.status is Status.SUCCESS:
        return line
    return f"{line}. To try the rest again, run: subagents retry {group.group_id[:8]}{flags}"
