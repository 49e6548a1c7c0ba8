"""The `sessions_spawn` tool: one sub-agent, or a group of them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import astuple, replace

from subagents.domain.groups import GroupTerms
from subagents.domain.options import SpawnOptions
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest
from subagents.policy import groups, runtimes
from subagents.protocol.requests import Caller
from subagents.session_tools import arguments
from subagents.session_tools.schemas import TOOLS, SpawnCall, ToolReply
from subagents.session_tools.targeting import resolve
from subagents.session_tools.unsupported import refuse_unsupported
from subagents.supervisor.ref import SupervisorRef
from subagents.supervisor.spawning import spawn_group


async def spawn(ref: SupervisorRef, caller: Caller, call: SpawnCall) -> ToolReply:
    after = [(await resolve(ref, caller, target, owned=True)).spec.run_id for target in call.after]
    options = SpawnOptions(
        *astuple(replace(call, after=tuple(after)))[: len(SpawnOptions.__struct_fields__)]
    )
    runtimes.check_named_by_model(ref.config, ref.functions, caller.agent_id, options.runtime)
    if call.tasks:
        return await _spawn_group(ref, caller, options, call.tasks)
    ticket = await ref.spawn(caller, options)
    spec = ticket.spec
    return {
        "status": "accepted",
        "runId": spec.run_id,
        "childSessionKey": spec.session_key,
        "mode": spec.mode,
        "resolvedModel": next(iter(spec.models), None),
        "runTimeoutSeconds": spec.timeout,
        "warnings": list(ticket.warnings),
    }


async def _spawn_group(
    ref: SupervisorRef, caller: Caller, options: SpawnOptions, tasks: tuple[Any, ...]
) -> ToolReply:
    shared = groups.for_members(options)

    def member(item: object) -> SpawnOptions:
        """The schema asks for text, but a model may well give each task options of its own."""
        own = replace(shared, task=item) if isinstance(item, str) else _with_own(shared, item)
        runtimes.check_named_by_model(ref.config, ref.functions, caller.agent_id, own.runtime)
        return replace(
            own,
            task=f"{options.task}\n\n{own.task}".strip(),
            label=own.label or one_line(own.task, 60),
        )

    terms = GroupTerms(len(tasks), counts_members=True)
    ticket = await spawn_group(
        ref, caller, [partial(member, item) for item in tasks], options, terms
    )
    return {
        "status": "accepted",
        "groupId": ticket.spec.run_id,
        "count": len(tasks),
        "note": "Use groupId as a target to wait for, read or kill them all.",
        "warnings": list(ticket.warnings),
    }


def _with_own(shared: SpawnOptions, item: object) -> SpawnOptions:
    if not isinstance(item, Mapping):
        raise InvalidRequest("it must be text")
    values = dict(item)
    refuse_unsupported(values)
    own, _ = arguments.parse(SpawnOptions, values, TOOLS["sessions_spawn"].synonyms)
    unset = SpawnOptions("")
    fields = (name for name in own.__struct_fields__ if getattr(own, name) != getattr(unset, name))
    return replace(shared, **{"task": "", **{name: getattr(own, name) for name in fields}})
