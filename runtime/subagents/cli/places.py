"""Where another process's runs are, on a server or in a state directory, and naming them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import attrs
import msgspec
from msgspec.structs import replace

from subagents.cli.client import Client, connect
from subagents.cli.state_dirs import mcp_root, numbered_dirs, server_dir
from subagents.cli.terminal import warn
from subagents.config.files import user_path
from subagents.domain import session_keys
from subagents.domain.runs import RunInfo
from subagents.domain.text import folded, one_line, storable
from subagents.domain.transcript import Message, repair
from subagents.errors import InvalidRequest, StoreError, SubagentsError
from subagents.server.address import MAX_ROWS, TOKEN_VARIABLE, Address, checked_token, find
from subagents.server.transcripts import readable
from subagents.store.records import RunRow
from subagents.store.sqlite.database import has_database, open_reader

_SHOWN_MATCHES = 10


@attrs.frozen
class Place:
    """A state directory, its server, or both. Only the directory lists archived runs."""

    folder: Path | None
    client: Client | None

    def runs(self, limit: int) -> list[RunInfo]:
        """Every unfinished run, and the `limit` that ended last."""
        rows = []
        if self.folder:
            with open_reader(self.folder) as reader:
                records = reader.unfinished_runs(limit=MAX_ROWS)
                records += reader.list_runs(limit=limit, include_archived=True)
            rows = [_stored(record) for record in records]
        if self.client:
            rows += self.client.runs()
        return list({run.run_id: run for run in rows}.values())

    def by_id(self, start: str) -> list[RunInfo]:
        """Runs of any age whose id begins so. A server alone needs the whole id."""
        if self.folder:
            with open_reader(self.folder) as reader:
                records = reader.runs_with_prefix(None, start, _SHOWN_MATCHES)
            return [_stored(record) for record in records]
        with suppress(InvalidRequest):
            return [self.client.run(start)] if self.client and len(start) == 36 else []
        return []

    def transcript(self, run: RunInfo) -> tuple[RunInfo, list[Message]]:
        """The run as it is now, and its session's messages."""
        if self.client:
            run = self.client.run(run.run_id)
            messages = self.client.get(f"/runs/{run.run_id}/transcript")["messages"]
            return run, msgspec.convert(messages, list[Message])
        assert self.folder
        with open_reader(self.folder) as reader:
            record = reader.run(run.run_id)
            latest = reader.latest_run(run.session_key)
            if record is None or latest is None:
                raise InvalidRequest(f"run {run.run_id} is no longer kept")
            entries = reader.history(record.session)
        whole = repair(entries, leave_open=latest.outcome is None)
        return _stored(record), [readable(message) for message in whole]


def _stored(record: RunRow) -> RunInfo:
    info = record.info()
    return info if record.outcome else replace(info, detail=info.detail or "unfinished")


@contextmanager
def open_places(state_dir: Path | None, url: str | None) -> Iterator[list[Place]]:
    """The place that was named, or else every default directory that holds state."""
    with ExitStack() as stack:
        if url:
            yield [stack.enter_context(open_server(state_dir, url))[0]]
            return
        defaults = [server_dir(), *mcp_root().glob("*/"), *(d.path for d in numbered_dirs())]
        places = []
        for folder in [user_path(state_dir)] if state_dir else filter(_has_state, defaults):
            address = find(folder)
            places.append(Place(folder, stack.enter_context(connect(address)) if address else None))
        yield places


def _has_state(folder: Path) -> bool:
    """One directory that can't be read mustn't hide the others."""
    if has_database(folder):
        try:
            with open_reader(folder):
                return True
        except StoreError as error:
            warn(str(error))
    return False


@contextmanager
def open_server(state_dir: Path | None, url: str | None) -> Iterator[tuple[Place, Client]]:
    """The server that was named, or else the default one. Raises `SubagentsError` if none runs."""
    folder, address = None, None
    if url and state_dir:
        raise InvalidRequest("give --url or --state-dir, not both")
    if url:
        if not (token := os.environ.get(TOKEN_VARIABLE)):
            raise InvalidRequest(f"--url needs the server's token in {TOKEN_VARIABLE}")
        full = url if "://" in url else f"http://{url}"
        address = Address(full.partition("#")[0].rstrip("/"), checked_token(token, TOKEN_VARIABLE))
    elif not (address := find(folder := user_path(state_dir or server_dir()))):
        raise SubagentsError(f"no server is running on {folder}; start one with `subagents serve`")
    with connect(address) as client:
        yield Place(folder, client), client


def resolve(places: Sequence[Place], targets: Sequence[str]) -> list[tuple[Place, RunInfo]]:
    """The runs that ids or their starts, session keys, labels or `last` name."""
    known = {run.run_id: (place, run) for place in places for run in place.runs(1000)}
    found = []
    for written in targets:
        target = storable(written.strip())
        start = session_keys.first_run_id(target).lower()
        older = {r.run_id: (place, r) for place in places if start for r in place.by_id(start)}
        rows = older | known
        found.append(rows[_pick([run for _, run in rows.values()], target).run_id])
    return list({run.run_id: (place, run) for place, run in found}.values())


def _pick(runs: list[RunInfo], target: str) -> RunInfo:
    runs = sorted(runs, key=lambda run: run.created_at)
    # Of a session's runs, its key and its label mean the latest.
    latest = {run.session_key: run for run in runs}.values()
    labelled = [r for r in latest if r.label and folded(r.label) == folded(target)]
    matches = (
        [run for run in latest if run.session_key == target]
        or [run for run in labelled if not run.status.ended]
        or labelled
        or (runs[-1:] if target.lower() == "last" else [])
        or [run for run in runs if target and run.run_id.startswith(target.lower())]
    )
    if len(matches) == 1:
        return matches[0]
    if not matches:
        raise InvalidRequest(f'no run matches "{one_line(target, 120)}"; see `subagents list`')
    names = [f'{r.run_id} "{one_line(r.label or r.task, 40)}"' for r in matches[-_SHOWN_MATCHES:]]
    raise InvalidRequest(
        f'"{one_line(target, 120)}" is ambiguous; use a run id: {", ".join(names)}'
    )
