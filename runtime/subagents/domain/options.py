"""A spawn's options, as Python and the `sessions_spawn` tool both give them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from subagents.config.schema import Amount, ThinkingSetting
from subagents.domain.runs import AnnouncePolicy, Cleanup, Mode, OnLimit

StoredCount = Annotated[int, Meta(ge=1, le=2**63 - 1)]  # the most that a database holds
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

# The last day of the year 9999, in seconds since the epoch.
END_OF_CALENDAR = 253_402_214_400


def about(description: str) -> Meta:
    """A description that a parent model reads in the tool's schema."""
    return Meta(description=description)


class Attachment(Struct, frozen=True, forbid_unknown_fields=True):
    """A read-only file for a child.

    Attributes:
        name: The file's name, without a folder.
        content: Bytes, or text in the given `encoding`.
        encoding: "utf8" or "base64". It applies only to text.
        mime_type: It is accepted, but not used: the runtime works out the file's type.
    """

    name: str
    content: Annotated[Any, Meta(extra_json_schema={"type": "string"})]
    encoding: Literal["utf8", "base64"] = "utf8"
    mime_type: str | None = None


class Budget(Struct, frozen=True, forbid_unknown_fields=True):
    """Caps for one run. None leaves a cap as it is, and a spawn can only lower the config's.

    Attributes:
        turns: The most replies from its model.
        tokens: The most input and output tokens, together.
        usd: The most that its model calls may cost. Each of its models must have a price.
    """

    turns: StoredCount | None = None
    tokens: StoredCount | None = None
    usd: Amount | None = None


class Verify(Struct, frozen=True, forbid_unknown_fields=True):
    command: Annotated[str | None, about("A shell command that must exit 0.")] = None
    name: Annotated[str | None, about("Or one of the host's verifiers.")] = None
    attempts: StoredCount = 3


class SpawnOptions(Struct, frozen=True, forbid_unknown_fields=True):
    task: Annotated[
        str,
        about("All that the sub-agent is told: the goal, the context, and what to report."),
    ]
    label: Annotated[str | None, about("A short name, also usable as a target.")] = None
    agent_id: Annotated[str | None, about("An id from agents_list. Default: your own.")] = None
    model: Annotated[str | None, about("An alias or provider/model.")] = None
    task_type: Annotated[str | None, about("A configured route, which picks the model.")] = None
    thinking: ThinkingSetting | None = None
    run_timeout_seconds: Annotated[Amount | None, about("Stops the run. 0 is no limit.")] = None
    cleanup: Annotated[Cleanup, about("delete erases the transcript afterwards.")] = "keep"
    thread: Annotated[bool, about("Bind the sub-agent to a new chat thread.")] = False
    mode: Annotated[
        Mode | None, about("session stays available for sessions_send after each reply.")
    ] = None
    sandbox: Annotated[
        Literal["inherit", "require"], about("require refuses an unsandboxed sub-agent.")
    ] = "inherit"
    attachments: Annotated[tuple[Attachment, ...], about("Given as read-only files.")] = ()
    announce: Annotated[AnnouncePolicy, about("When you are told of the result.")] = "always"
    tools: Annotated[tuple[str, ...] | None, about("Limit the sub-agent to these tools.")] = None
    output_schema: Annotated[
        dict[str, Any] | None, about("A JSON Schema that the result must satisfy.")
    ] = None
    budget: Annotated[
        Budget | None, about("Caps for one run. They can only lower the configured ones.")
    ] = None
    idempotency_key: Annotated[
        str | None, about("Repeating a key with the same task returns the first run.")
    ] = None
    cwd: Annotated[str | None, about("The folder to work in. Default: the workspace.")] = None
    runtime: Annotated[str | None, about("Another kind of sub-agent; see agents_list.")] = None
    after: Annotated[
        tuple[str, ...], about("Start once these have ended, with their results.")
    ] = ()
    allow_failures: bool = False
    worktree: Annotated[
        bool,
        about(
            "Work on a new Git branch in a copy of the repository at HEAD. Use it when "
            "sub-agents change code in parallel. The result names the branch, not yet merged."
        ),
    ] = False
    worktree_base_ref: Annotated[str | None, about("Start from this ref instead.")] = None
    verify: Annotated[
        Verify | str | None, about("A check that the result must pass. It works on until it does.")
    ] = None


class HostSpawnOptions(SpawnOptions, frozen=True):
    """With the options that no model is offered. `start_at` is seconds since the epoch."""

    priority: Priority | None = None
    start_at: Annotated[float, Meta(ge=0, le=END_OF_CALENDAR)] | None = None
    on_limit: OnLimit = "fail"
    retries: Annotated[int, Meta(ge=0, le=100)] = 0
    row: str | None = None
    metadata: dict[str, str] | None = None


class TypedSpawnOptions(HostSpawnOptions, frozen=True, omit_defaults=True):
    """From Python, where `output_schema` was made from the type that has this key."""

    output_type: str | None = None


class RunUpdate(Struct, frozen=True, forbid_unknown_fields=True):
    """What to change of a run. None leaves it as it is, also in a `budget`."""

    model: str | None = None
    thinking: ThinkingSetting | None = None
    budget: Budget | None = None
    run_timeout_seconds: Amount | None = None
    priority: Priority | None = None


class GroupUpdate(Struct, frozen=True, forbid_unknown_fields=True):
    """What to change of a group. None leaves it as it is."""

    total_usd: Amount | None = None
    max_concurrent: StoredCount | None = None
    priority: Priority | None = None
