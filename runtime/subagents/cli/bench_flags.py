"""The flags of `subagents bench`, by subject, and the checks on their values."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
import msgspec
from cyclopts import Group, Parameter

from subagents.bench.generator import MOST_LIVE_RUNS
from subagents.bench.objectives import HIGHEST_RATE
from subagents.bench.provider_replies import Api
from subagents.bench.script import TOOL, TOOL_BESIDE_OTHERS, Script
from subagents.bench.server_target import PROVIDER_PORT
from subagents.bench.workload import Pattern, Workload
from subagents.cli.flags import AppFlag
from subagents.errors import InvalidRequest

_DAY = 86_400
_USUAL = Workload()
_REAL_MODELS_DRAIN = 300
_FIRST_RATE = 10


def _between(least: float, most: float, default: float | None = None) -> Any:
    def check(_: object, field: "attrs.Attribute[float]", value: float | None) -> None:
        if value is not None and not least <= value <= most:
            raise InvalidRequest(f"{_flag(field.name)} takes a number from {least} to {most:,}")

    return attrs.field(default=default, validator=check)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse_if_given(flags: Any, names: str, why: str) -> None:
    """Raise `InvalidRequest` if any flag in `names`, which are separated by spaces, was changed."""
    for name in names.split():
        if getattr(flags, name) != getattr(attrs.fields(type(flags)), name).default:
            raise InvalidRequest(f"{_flag(name)} {why}")


def _help(text: str) -> Parameter:
    return Parameter(help=text, negative="")


@Parameter(name="*", group=Group("The load", sort_key=1))
@attrs.frozen(kw_only=True)
class LoadFlags:
    rate: Annotated[
        float | None, _help("Runs a second, sent when due whatever the host does: an open loop.")
    ] = _between(0.001, HIGHEST_RATE)
    duration: Annotated[float, _help("Seconds for which runs arrive.")] = _between(
        0.001, 7 * _DAY, _USUAL.duration
    )
    warmup: Annotated[float, _help("Seconds of untimed arrivals before --duration.")] = _between(
        0, _DAY, 0
    )
    arrivals: Annotated[Pattern, _help("With bursts, each second's runs come at once.")] = "poisson"
    runs: Annotated[int, _help("Without --rate: how many runs, in a closed loop.")] = _between(
        1, 10_000_000, _USUAL.runs
    )
    concurrency: Annotated[
        int | None, _help("Runs at a time in a closed loop (100). With no config, also the slots.")
    ] = _between(1, MOST_LIVE_RUNS)
    steer: Annotated[float, _help("The share of spawns that are steered.")] = _between(0, 1, 0)
    kill: Annotated[float, _help("The share of spawns that are killed.")] = _between(0, 1, 0)
    group_size: Annotated[int | None, _help("Spawn the runs in groups of this many.")] = _between(
        1, MOST_LIVE_RUNS
    )
    sessions: Annotated[int, _help("How many requesters share the spawns.")] = _between(1, 10**5, 1)
    tenants: Annotated[int, _help("How many tenants share the spawns.")] = _between(0, 10**5, 0)
    each: Annotated[Path | None, _help("A file of tasks, which are used in turn.")] = None
    drain: Annotated[
        float | None, _help("Spare seconds for the last runs to end: 30, or 300 with real models.")
    ] = _between(0, _DAY)
    events: Annotated[
        bool | None,
        Parameter(
            help="Follow events, to time queue and first_text. Default: in an open loop.",
            negative="--no-events",
        ),
    ] = None
    seed: Annotated[int, _help("It decides the arrivals, steers, kills and failures.")] = _between(
        0, 2**32, 0
    )

    def workload(
        self, *, is_search: bool, target: "TargetFlags", judged: Collection[str | None]
    ) -> Workload:
        """`judged` names the latencies that have an objective, and so must be measured."""
        for name, share in (("steer", self.steer), ("kill", self.kill)):
            if name in judged and not share:
                raise InvalidRequest(f"an --slo for {name} needs --{name}, as in: --{name} 0.1")
        judges_events = "queue" in judged or "first_text" in judged
        if judges_events and self.events is False:
            raise InvalidRequest("an --slo for queue or first_text needs events")
        rate = self.rate or (_FIRST_RATE if is_search else None)
        if rate:
            refuse_if_given(self, "runs", "is for a closed loop; with --rate, give --duration")
        else:
            refuse_if_given(self, "duration warmup arrivals", "needs --rate")
        if self.group_size and self.events is False:
            raise InvalidRequest("--group-size needs events, to see each member's end")
        usual_drain = _REAL_MODELS_DRAIN if target.real_models else _USUAL.drain
        usual_events = bool(rate or self.group_size or target.real_tools or judges_events)
        return Workload(
            rate=rate,
            duration=self.duration,
            warmup=self.warmup,
            arrivals=self.arrivals,
            runs=self.runs,
            concurrency=self.concurrency or _USUAL.concurrency,
            group_size=self.group_size,
            sessions=max(self.sessions, self.tenants),
            steer=self.steer,
            kill=self.kill,
            drain=usual_drain if self.drain is None else self.drain,
            events=usual_events if self.events is None else self.events,
            seed=self.seed,
        )


@Parameter(name="*", group=Group("A played run", sort_key=2))
@attrs.frozen(kw_only=True)
class ScriptFlags:
    turns: Annotated[int, _help("Model calls, with a tool call between each two.")] = _between(
        1, 10_000, 2
    )
    latency: Annotated[float, _help("Seconds before a model call's reply begins.")] = _between(
        0, 120, 0
    )
    tool_time: Annotated[float, _help("Seconds that a tool call takes.")] = _between(0, 3600, 0)
    reply_chars: Annotated[int, _help("The length of a reply.")] = _between(0, 4_000_000, 0)
    pace: Annotated[float, _help("Stream each reply at this many events a second.")] = _between(
        0, 100_000, 0
    )
    failure_rate: Annotated[
        float, _help("The share of model calls that fail, 0 to 1. Each is retried twice.")
    ] = _between(0, 1, 0)
    provider: Annotated[
        Api | None, _help("Play the model from a server on loopback, over TLS, in this protocol.")
    ] = None
    call: Annotated[
        str | None, _help("""With --real-tools, what to call, as in: 'read {"path": "a.txt"}'""")
    ] = None

    def script(self, seed: int, target: "TargetFlags") -> Script:
        tool, arguments = TOOL_BESIDE_OTHERS if target.real_tools or target.url else TOOL, None
        if self.call is not None:
            if not target.real_tools:
                raise InvalidRequest("--call needs --real-tools")
            tool, _, arguments = self.call.strip().partition(" ")
            try:
                msgspec.json.decode(arguments := arguments or "{}", type=dict)
            except (msgspec.MsgspecError, UnicodeError):
                raise InvalidRequest("--call takes a tool's name, then a JSON object") from None
        names = ("turns", "latency", "tool_time", "reply_chars", "pace", "failure_rate")
        given = {name: getattr(self, name) for name in names}
        return Script(tool=tool, arguments=arguments, seed=seed, **given)


@Parameter(name="*", group=Group("The target", sort_key=3))
@attrs.frozen(kw_only=True)
class TargetFlags:
    config: Annotated[Path | None, _help("Your config, whose limits then hold.")] = None
    app: AppFlag = None
    store: Annotated[Literal["durable", "memory"], _help("Where state goes.")] = "durable"
    directory: Annotated[
        Path | None, _help("A folder on the disk to try. Default: the system's temporary folder.")
    ] = None
    database: Annotated[str | None, _help("A PostgreSQL URL, to make a namespace in.")] = (
        attrs.field(default=None, repr=False)
    )
    namespace: Annotated[
        str | None, _help("That namespace's name. It must be new, and is dropped.")
    ] = None
    url: Annotated[str | None, _help("Your server, whose token is in SUBAGENTS_TOKEN.")] = None
    provider_port: Annotated[int, _help("Where the server at --url finds the played model.")] = (
        _between(1, 65_535, PROVIDER_PORT)
    )
    real_models: Annotated[bool, _help("Call your models. It needs --total-usd.")] = False
    total_usd: Annotated[float | None, _help("The most that real models may cost.")] = _between(
        0.0001, 1_000_000
    )
    real_tools: Annotated[bool, _help("Give the runs your tools.")] = False

    def check(self) -> None:
        if self.real_models and self.total_usd is None:
            raise InvalidRequest("--real-models needs --total-usd, the most that it may spend")
        if not self.real_models:
            refuse_if_given(self, "total_usd", "is for --real-models")
        if self.url is not None:
            refuse_if_given(
                self, "config app store directory database", "can't be given with --url"
            )
        else:
            refuse_if_given(self, "provider_port", "is for --url")
        if self.store == "memory":
            refuse_if_given(self, "directory database", "is for --store durable")
        if not self.database:
            refuse_if_given(self, "namespace", "needs --database")


@Parameter(name="*", group=Group("The results", sort_key=4))
@attrs.frozen(kw_only=True)
class ResultFlags:
    slo: Annotated[
        tuple[str, ...],
        Parameter(
            help='An objective, such as "run.p99<5s". Exit 1 if it is missed.',
            negative="",
            show_default=False,
        ),
    ] = ()
    find_max: Annotated[bool, _help("Search for the highest rate that meets --slo.")] = False
    baseline: Annotated[Path | None, _help("An earlier --json. Exit 1 on a regression.")] = None
    tolerance: Annotated[float, _help("By what share a figure may be worse than --baseline.")] = (
        _between(0, 100, 0.3)
    )
    report: Annotated[Path | None, _help("Write a page with plots to this file.")] = None
    json: Annotated[bool, Parameter(help="Print one JSON object.")] = False
