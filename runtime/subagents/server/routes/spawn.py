"""`POST /runs`, and what it shares with the spawn of a group."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from subagents.client.backend import Backend
from subagents.client.handles.requester import Requester
from subagents.client.handles.spawn_options import SpawnKeywords
from subagents.client.handles.supervisor import Supervisor
from subagents.client.session_tools.arguments import camel
from subagents.domain.options import TypedSpawnOptions
from subagents.domain.runs import RunInfo
from subagents.domain.text import one_line
from subagents.errors import Forbidden, InvalidRequest
from subagents.policy.runtimes import check_named_by_model
from subagents.server.routes.route import Arguments, Reply, Route

# The start of a refusal that is about one option, which it calls by its Python name.
_OPTION = re.compile(r"\A(task \d+: )?[\w.\[\]]+: ")


class _Attachment(Arguments, frozen=True):
    name: str
    content: str
    encoding: str = "utf8"
    mime_type: str | None = None


def _spawn_struct() -> type[Arguments]:
    """The request's struct is made from `spawn`'s keywords, so a new one needs no code here."""
    types = {field.name: field.type for field in msgspec.structs.fields(TypedSpawnOptions)}
    types["attachments"] = list[_Attachment]
    options = [(name, types.get(name, Any) | None, None) for name in SpawnKeywords.__annotations__]
    own: list[Any] = [("task", str), ("session_key", str, "main"), ("route", Any, None)]
    made: Any = msgspec.defstruct("Spawn", own + options, bases=(Arguments,), frozen=True)
    return made  # type: ignore[no-any-return]


_Spawn = _spawn_struct()


def spawn_route(backend: Backend) -> Route:
    async def spawn(asked: Any) -> Reply:
        requester = requester_for(backend, asked.session_key, asked.route)
        check_runtime(backend, requester, asked.runtime)
        options = {n: msgspec.to_builtins(getattr(asked, n)) for n in SpawnKeywords.__annotations__}
        with options_in_camel_case():
            run = await requester.spawn(asked.task, **options)
        return {"run": await run.info(), "warnings": run.warnings}

    return Route("POST", "/runs", spawn, _Spawn, {"run": RunInfo, "warnings": list[str]})


def requester_for(backend: Backend, session_key: str, route: Any) -> Requester:
    """A route that names a channel would post with the host's own credentials."""
    if backend.scope is not None and isinstance(route, dict) and "channel" in route:
        raise Forbidden("only the operator can give a route that names a channel")
    return Supervisor(backend).requester(session_key, route=route)


def check_runtime(backend: Backend, requester: Requester, runtime: object) -> None:
    """A tenant's token may name only the functions that a model may."""
    if backend.scope is not None and isinstance(runtime, str):
        check_named_by_model(backend.config, [runtime.strip()], requester._caller.agent_id, runtime)


@contextmanager
def options_in_camel_case() -> Iterator[None]:
    """Have a refusal name an option as the request did."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(_OPTION.sub(lambda found: camel(found[0]), str(error))) from None


def keywords(given: dict[str, Any], where: str, *others: str) -> dict[str, Any]:
    """Options as `sessions_spawn` spells them, under their Python names."""
    found = {}
    for written, value in given.items():
        name = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", written)
        if name not in SpawnKeywords.__annotations__ and name not in others:
            raise InvalidRequest(f'{where}: there is no option "{one_line(written, 80)}"')
        if name in found:
            raise InvalidRequest(f'{where}: the option "{camel(name)}" is given twice')
        found[name] = value
    return found
