"""From the keywords that Python code gives a spawn to its checked options."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, TypedDict

import msgspec

from subagents.client.handles.checks import check_finite
from subagents.client.session_tools import arguments
from subagents.client.spawn_arguments import typed_options
from subagents.config.schema import Thinking
from subagents.domain.handoff import Handoff
from subagents.domain.metadata import checked_metadata
from subagents.domain.options import (
    Attachment,
    Budget,
    HostSpawnOptions,
    RunUpdate,
    TypedSpawnOptions,
)
from subagents.domain.output_types import OutputType, OutputTypes
from subagents.domain.runs import AnnouncePolicy, Cleanup, Mode, OnLimit
from subagents.domain.text import storable
from subagents.errors import InvalidRequest


class SpawnKeywords(TypedDict, total=False):
    """The options of `Requester.spawn`. None is the same as leaving one out."""

    label: str | None
    agent_id: str | None
    model: str | None
    task_type: str | None
    thinking: Thinking | None
    run_timeout_seconds: float | None
    cleanup: Cleanup | None
    thread: bool | None
    mode: Mode | None
    sandbox: Literal["inherit", "require"] | None
    attachments: Sequence[Attachment | Mapping[str, Any]] | None
    announce: AnnouncePolicy | None
    tools: Sequence[str] | None
    output_schema: Any
    budget: Budget | Mapping[str, float] | None
    idempotency_key: str | None
    cwd: str | os.PathLike[str] | None
    runtime: str | None
    after: Sequence[Any] | None
    allow_failures: bool | None
    worktree: bool | None
    worktree_base_ref: str | None
    priority: int | None
    start_at: float | datetime | None
    on_limit: OnLimit | None
    retries: int | None
    row: Mapping[str, Any] | None
    metadata: Mapping[str, str] | None
    verify: str | Mapping[str, Any] | None


def spawn_options(
    task: str | Handoff, options: Mapping[str, Any], types: OutputTypes
) -> tuple[TypedSpawnOptions, OutputType | None]:
    """The options, and `output_schema` if it was a type. Raises `InvalidRequest`."""
    values: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
    values["task"] = task.render() if isinstance(task, Handoff) else task
    if "cwd" in values and isinstance(values["cwd"], os.PathLike):
        values["cwd"] = os.fspath(values["cwd"])
    if "idempotency_key" in values:
        _check_key(values["idempotency_key"])
    if "metadata" in values:
        values["metadata"] = dict(checked_metadata(values["metadata"]))
    if "row" in values:
        values["row"] = _encoded_row(values["row"])
    output_type = None
    if "output_schema" in values:
        if isinstance(values["output_schema"], Mapping):
            check_finite("output_schema", values["output_schema"])
        else:
            output_type = types.add(values["output_schema"])
            values["output_schema"] = output_type.schema
    for name, kind in (("attachments", Attachment), ("budget", Budget)):
        if name in values:
            values[name] = _as_plain(values[name], kind)
    if "after" in values:
        earlier = values["after"]
        values["after"] = list(
            map(_id_of, earlier if isinstance(earlier, list | tuple) else [earlier])
        )
    if isinstance(start_at := values.get("start_at"), datetime):
        if start_at.utcoffset() is None:
            raise InvalidRequest("start_at: the datetime must have a time zone")
        values["start_at"] = max(0, start_at.timestamp())
    checked = arguments.convert(values, HostSpawnOptions)
    return typed_options(checked, output_type and output_type.key), output_type


def run_update(**given: Any) -> RunUpdate:
    """Raises `InvalidRequest`."""
    return arguments.convert({**given, "budget": _as_plain(given["budget"], Budget)}, RunUpdate)


def _encoded_row(row: Mapping[str, Any]) -> str:
    try:
        return msgspec.json.encode({**row}).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"row: it must be a mapping of JSON data ({error})") from None


def _check_key(key: object) -> None:
    if isinstance(key, str) and storable(key) != key:  # two keys could be stored as one
        raise InvalidRequest("idempotency_key: it has a lone surrogate")


def _id_of(earlier: object) -> object:
    """The id of an entry of `after`, which is a handle of any kind, an outcome or an id."""
    return getattr(earlier, "group_id", None) or getattr(earlier, "run_id", earlier)


def _as_plain(value: Any, kind: type[Attachment | Budget]) -> Any:
    """Our own structs as mappings, since a constructor checks nothing and conversion does."""
    if isinstance(value, list | tuple):
        return [_as_plain(item, kind) for item in value]
    if isinstance(value, kind):
        return {name: getattr(value, name) for name in value.__struct_fields__}
    if isinstance(value, Mapping):
        return {"mime_type" if key == "mimeType" else key: item for key, item in value.items()}
    return value
