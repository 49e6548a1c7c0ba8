"""The places where runs are kept, on a server or in a state directory, and naming those runs."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import attrs
from cyclopts import Parameter

from subagents.cli.client import Client, not_running, open_client
from subagents.cli.flags import DATABASE_VARIABLE, DatabaseFlags
from subagents.cli.output.terminal import tell, warn
from subagents.cli.state_dirs import StateDir, chosen_dir, mcp_root, numbered_dirs, server_dir
from subagents.client.backends.offline import OfflineBackend
from subagents.client.queries import GetGroup, SearchRuns
from subagents.client.targets import SHOWN_MATCHES, Finder, check_unambiguous
from subagents.domain.groups import GroupInfo
from subagents.domain.runs import RunInfo
from subagents.domain.text import casefold_label, one_line, storable
from subagents.domain.views import RunSearch
from subagents.errors import InvalidRequest, NotFound, StoreError
from subagents.server.address import TOKEN_VARIABLE, Address, checked_token

_MOST_MATCHES = 1000

Target = Annotated[str, Parameter(help="A run id or its start, a label, a session key or `last`.")]


@Parameter(name="*")
@attrs.frozen(kw_only=True)
class PlaceFlags(DatabaseFlags):
    """The flags that say where the runs are."""

    state_dir: Annotated[
        Path | None, Parameter(help="The state directory, if not a default one.")
    ] = None
    url: Annotated[str | None, Parameter(help="A server, whose token is in SUBAGENTS_TOKEN.")] = (
        None
    )


ANYWHERE = PlaceFlags()


@attrs.frozen
class Found:
    """A run, and the place that has it."""

    place: Client
    run: RunInfo


@contextmanager
def open_places(flags: PlaceFlags, default: Path | None = None) -> Iterator[list[Client]]:
    """The place that was named, or else `default`, or else each default one that holds state."""
    wheres: list[StateDir | Address]
    if flags.url:
        _require_only_url(flags)
        wheres = [server_address(flags.url)]
    elif chosen := chosen_dir(flags.state_dir, flags):
        wheres = [chosen]
    elif default:
        wheres = [StateDir(default)]
    else:
        defaults = [server_dir(), *mcp_root().glob("*/"), *(d.path for d in numbered_dirs())]
        wheres = [StateDir(folder) for folder in defaults if _has_state(folder)]
    with ExitStack() as stack:
        yield [stack.enter_context(open_client(where)) for where in wheres]


def _require_only_url(flags: PlaceFlags) -> None:
    """--url overrides SUBAGENTS_DATABASE, which is set on a standby's machine too."""
    if flags.state_dir:
        raise InvalidRequest("give --url or --state-dir, not both")
    is_inherited = flags.database == os.environ.get(DATABASE_VARIABLE)
    if (flags.database and not is_inherited) or flags.namespace != ANYWHERE.namespace:
        raise InvalidRequest("give --url, or --database and --namespace, not both")
    if flags.database:
        warn(f"using the server at --url, and not {DATABASE_VARIABLE}")


def server_address(url: str) -> Address:
    if not (token := os.environ.get(TOKEN_VARIABLE)):
        raise InvalidRequest(f"--url needs the server's token in {TOKEN_VARIABLE}")
    full = url if "://" in url else f"http://{url}"
    return Address(full.partition("#")[0].rstrip("/"), checked_token(token, TOKEN_VARIABLE))


def _has_state(folder: Path) -> bool:
    """One directory that can't be read mustn't hide the others."""
    if (store := OfflineBackend.of_folder(folder)).exists():
        try:
            store.check_readable()
            return True
        except StoreError as error:
            warn(str(error))
    return False


def by_preference(places: Sequence[Client]) -> list[list[Client]]:
    """Places in ranks: running servers, live commands, then stopped stores. No rank is empty."""
    ranks = {place: 0 if place.has_server else 1 if place.is_live else 2 for place in places}
    return [[p for p in places if ranks[p] == rank] for rank in sorted(set(ranks.values()))]


def at_work(places: Sequence[Client], flags: PlaceFlags) -> list[Client]:
    """What a command with no target is about: the place that was named, or the first at work."""
    first = next(iter(by_preference(places)), [])
    named = places[0].directory if flags.state_dir or flags.database else None
    if first and (first[0].is_live or (named and named.store.exists())):
        return first
    raise not_running(named or StateDir(server_dir()))


def resolve(places: Sequence[Client], targets: Sequence[str], *, prefer: bool) -> list[Found]:
    """The runs that ids or their starts, session keys, labels or `last` name.

    With `prefer`, a target is looked for in each rank of `by_preference` in turn.
    """
    ranks = by_preference(places) if prefer else [list(places)]
    found = [_resolve(map(_run_finder, ranks), written, "run") for written in targets]
    return list({each.run.run_id: each for each in found}.values())


def resolve_group(places: Sequence[Client], target: str) -> Found:
    """A retry keeps its group's label, so a label means the latest group that has it."""
    groups = sorted(((p, g) for p in places for g in p.groups()), key=lambda x: x[1].created_at)

    def those(fits: Callable[[GroupInfo], bool], most: int) -> list[Found]:
        fitting = [(place, group.group_id) for place, group in groups if fits(group)]
        return [Found(place, place.info(id)) for place, id in fitting[-most:]]

    finder = Finder(
        with_id_prefix=lambda start: those(lambda g: g.group_id.startswith(start), SHOWN_MATCHES),
        with_label=lambda label: those(
            lambda g: casefold_label(g.label or "") == casefold_label(label), 1
        ),
        newest=lambda: those(lambda g: True, 1),
    )
    return _resolve([finder], target, "group")


def group_of(found: Found) -> GroupInfo | None:
    """None if it is a run, and not a group."""
    try:
        return found.place.query(GetGroup(found.run.run_id)).info
    except NotFound:
        return None


def _resolve(finders: Iterable[Finder[Found]], written: str, kind: str) -> Found:
    """The one match of the first finder that has any."""
    target = storable(written.strip())
    for finder in finders:
        if matches := finder.matches(target):
            runs = [match.run for match in reversed(matches)]
            check_unambiguous(target, {run.run_id: run.label or run.task for run in runs})
            return matches[0]
    raise InvalidRequest(f'no {kind} matches "{one_line(target, 120)}"; see `subagents list`')


def _run_finder(places: list[Client]) -> Finder[Found]:
    def search(wanted: RunSearch, limit: int = _MOST_MATCHES) -> list[Found]:
        query = SearchRuns(wanted, limit)
        found = [Found(place, run) for place in places for run in place.runs(query)]
        return sorted(found, key=lambda each: each.run.created_at)

    def with_label(label: str) -> list[Found]:
        """A label means its session's latest run. A live session wins over an ended one."""
        runs = search(RunSearch(label=label))
        latest = list({each.run.session_key: each for each in runs}.values())
        return [each for each in latest if not each.run.status.ended] or latest

    return Finder(
        with_id_prefix=lambda start: search(RunSearch(id_prefix=start)),
        with_label=with_label,
        newest=lambda: search(RunSearch(with_groups=False), 1)[-1:],
        of_session=lambda key: search(RunSearch(session_key=key, with_groups=False), 1),
    )


def tell_how_to_go_on(place: Client) -> None:
    """Say that a change to a stopped store takes effect only when that is opened again."""
    if (directory := place.directory) and not (place.is_live or directory.store.lease_holder()):
        if not directory.has_job:
            tell(f"subagents: stored. It takes effect when {place} is next opened")
        elif not directory.is_settled():
            tell(f"subagents: stored. To go on, run: {directory.resume_command}")
