"""The file of `--out`, which is written whole, and replaces only what the same job wrote.

To know its own files, a job keeps a receipt for each: an empty file in the state directory,
whose name is a digest of the job's id, the path and the content.
"""

import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from subagents.cli.client import Client
from subagents.cli.output.terminal import tell
from subagents.cli.state_dirs import StateDir, state_root
from subagents.client.queries import ListGroups, ListResults
from subagents.config.files import user_path
from subagents.domain.lifecycle import Status
from subagents.domain.results_table import Format, ResultsPage, Table
from subagents.domain.views import NO_LIMIT
from subagents.errors import InvalidRequest

_FORMATS: dict[str, Format] = {".csv": "csv", ".jsonl": "jsonl"}
_RECEIPTS = "subagents.outputs"

ReadPage = Callable[[tuple[int, ...]], ResultsPage]


def check_new(out: Path) -> Path:
    """Refuse now what would keep a new job's results from being written. Gives the whole path."""
    path = _checked(out)
    if os.path.lexists(path):
        raise _not_ours(path)
    return path


def check_for_group(place: Client, group_id: str, out: Path) -> Path:
    """The same, for a job that may have written the file before."""
    _receipt_of_existing(path := _checked(out), _receipts(place), _reader(place, group_id)(()))
    return path


def write_for_group(place: Client, group_id: str, out: Path) -> bool:
    """Gives whether every row is a success."""
    return _write(_checked(out), _receipts(place), _reader(place, group_id))


def write_for_job(directory: StateDir, ended_group: str | None = None) -> Path | None:
    """Write the `--out` of the directory's command, if it has one, and give its path.

    With `ended_group`, nothing is written unless that is the command's own group.
    """
    job, store = directory.read_job(), directory.store
    if not (job and job.out and store.exists()):
        return None
    try:
        groups = [group.info for group in store.query_now(ListGroups(None, NO_LIMIT))]
        own = [group.group_id for group in groups if group.created_at >= (job.began_at or 0)][-1:]
        if not own or ended_group not in (None, *own):
            return None
        path, receipts = Path(os.fsdecode(job.out)), directory.path / _RECEIPTS
        try:
            _write(path, receipts, lambda cursor: store.query_now(ListResults(own[0], cursor)))
        except InvalidRequest as error:
            command = f"subagents result {own[0][:8]} --out FILE{directory.flags}"
            error.add_note(f"The results are kept. To write them elsewhere, run: {command}")
            raise
    finally:
        store.close()
    return path


def _reader(place: Client, group_id: str) -> ReadPage:
    return lambda cursor: place.query(ListResults(group_id, cursor))


def _receipts(place: Client) -> Path:
    return (place.directory.path if place.directory else state_root()) / _RECEIPTS


def _checked(out: Path) -> Path:
    if out.suffix.lower() not in _FORMATS:
        raise InvalidRequest("--out takes a file whose name ends in .csv or .jsonl")
    path = user_path(out).absolute()
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InvalidRequest(f"--out: {path.parent} is not a folder that can be written to")
    return path


def _write(path: Path, receipts: Path, read: ReadPage) -> bool:
    def pages() -> Iterator[ResultsPage]:
        page = read(())
        while page.rows:
            yield page
            page = read(page.cursor)

    first, statuses = read(()), Counter[Status]()
    table = Table(first.output_schema, _FORMATS[path.suffix.lower()])
    for page in pages():
        table.measure(page.rows)
    try:
        with tempfile.TemporaryDirectory(prefix=f".{path.name[:40]}.", dir=path.parent) as folder:
            with (draft := Path(folder, "draft")).open("wb") as file:
                file.write(table.start())
                for page in pages():
                    file.write(table.lines(page.rows))
                    statuses.update(row.status for row in page.rows)
                file.flush()
                os.fsync(file.fileno())
            old = _receipt_of_existing(path, receipts, first)
            new = _receipt(path, draft, receipts, first)
            receipts.mkdir(mode=0o700, parents=True, exist_ok=True)
            new.touch()
            with suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
        if old and old != new:
            old.unlink()
    except OSError as error:
        raise InvalidRequest(f"{path} can't be written: {error.strerror}") from None
    count = statuses.total()
    tell(f"subagents: wrote {count:,} row{'s' * (count != 1)} to {path}")
    return count == statuses[Status.SUCCESS]


def _receipt_of_existing(path: Path, receipts: Path, page: ResultsPage) -> Path | None:
    if not os.path.lexists(path):
        return None
    if not (path.is_file() and (receipt := _receipt(path, path, receipts, page)).exists()):
        raise _not_ours(path)
    return receipt


def _receipt(path: Path, content: Path, receipts: Path, page: ResultsPage) -> Path:
    with content.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(page.original_id.encode() + bytes(path.resolve()))
    return receipts / digest.hexdigest()


def _not_ours(path: Path) -> InvalidRequest:
    return InvalidRequest(
        f"{path} exists, and is not as this job wrote it. Move it, or choose another --out"
    )
