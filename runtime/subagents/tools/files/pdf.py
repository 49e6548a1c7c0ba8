"""A PDF's text, by page. Call these functions in a thread of trio's; cancelling ends their work.

A small PDF can be built to take any amount of time or memory, or to crash its reader. So PDFium
runs in a process of its own, which gets the file and none of the host's secrets.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, NamedTuple

from trio.from_thread import check_cancelled

from subagents.config.schema import MIB
from subagents.domain.text import break_before, one_line, storable
from subagents.tools.shell.processes import host_python

MAX_PDF_BYTES = 64 * MIB
MAX_SECONDS = 10.0
MAX_MEMORY = 512 * MIB

_WORKER = str(Path(__file__).with_name("pdf_worker.py"))
_POLL_SECONDS = 0.02
# Many children may read at once, and each reader can take a core and `MAX_MEMORY`.
_READERS = threading.BoundedSemaphore(min(os.cpu_count() or 1, 4))


class Pages(NamedTuple):
    """The texts of the pages from number `first`, each under its heading, of `total` in all.

    `scanned` has the numbers of those that are mostly an image, with little or no text.
    `problem` says why the last one couldn't be read, if it couldn't.
    """

    texts: list[str]
    first: int
    total: int
    scanned: list[int]
    problem: str | None

    @property
    def next(self) -> int | None:
        after = self.first + len(self.texts)
        return after if after <= self.total else None


def read_part(
    file: IO[bytes], first: int, column: int, most_pages: int, room: int, show: Callable[[str], str]
) -> str:
    """The whole pages that fit in `room`, or else a part of one, and how `read` gets the rest."""
    pages = read_pages(file, first, most_pages, room + column)
    text, *later = map(show, pages.texts)
    if not (text := text[column:]):
        raise OSError("the column is past the end of that page")
    if len(text) > room:
        end = break_before(text, room)
        where = f"offset={first}, column={column + end}"
        return f"{text[:end]}\n[The page goes on. Continue with {where}.]"
    after = first + 1
    for page in later:
        if len(text) + len(page) > room:
            break
        text, after = text + page, after + 1
    return text if after > pages.total else f"{text}[There is more. Continue with offset={after}.]"


def text_of_bytes(data: bytes, most_chars: int) -> str:
    """All of its text, or else more than `most_chars` and a line that says what is missing."""
    pages = pages_of_bytes(data, most_chars)
    rest = f"[The pages from {pages.next} were not read.]" if pages.next else ""
    return "".join(pages.texts) + rest


def pages_of_bytes(data: bytes, most_chars: int) -> Pages:
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return read_pages(file, 1, sys.maxsize, most_chars)


def read_pages(file: IO[bytes], first: int, most_pages: int, most_chars: int) -> Pages:
    """Whole pages, until they pass `most_chars`. Raises `OSError` if they have no text to give."""
    if os.fstat(file.fileno()).st_size > MAX_PDF_BYTES:
        raise OSError(f"the PDF is larger than {MAX_PDF_BYTES // MIB} MiB")
    with _reader_slot():
        output, problem = _run_worker(file, first, most_pages, most_chars)
    answers = [json.loads(line) for line in output.split(b"\n")[:-1]]
    if answers and isinstance(answers[-1], dict):
        problem = answers.pop()["problem"]
    if not answers:
        raise OSError(f"the PDF {problem}")
    total, *pages = answers
    texts = [storable(text) for text, _ in pages]
    scanned = [number for number, (_, looks_scanned) in enumerate(pages, first) if looks_scanned]
    if first > total:
        raise OSError(f"the PDF ends at page {total}, and its offset counts pages")
    after = first + len(texts)
    if not any(texts):
        if problem:
            raise OSError(f"page {after} of the PDF's {total} {problem}")
        where = "" if len(texts) == total else f" on pages {first} to {after - 1} of {total}"
        raise OSError(f"the PDF has no text{where}. It may be scanned, and would then need OCR")
    shown = [
        f"[Page {number} of {total}]\n{_with_remark(text, number in scanned)}\n"
        for number, text in enumerate(texts, first)
    ]
    problem = f"Page {after} of {total} {problem}" if problem and after <= total else None
    if problem:
        shown.append(f"[{problem}.]\n")
    return Pages(shown, first, total, scanned, problem)


def _with_remark(text: str, looks_scanned: bool) -> str:
    if text and looks_scanned:
        return f"{text}\n[The rest is an image, which wasn't read. It may be scanned.]"
    return text or "[No text. It may be scanned.]"


@contextmanager
def _reader_slot() -> Iterator[None]:
    while not _READERS.acquire(timeout=5 * _POLL_SECONDS):
        check_cancelled()
    try:
        yield
    finally:
        _READERS.release()


def _run_worker(file: IO[bytes], *wanted: int) -> tuple[bytes, str | None]:
    """What it printed, and why it was stopped, if it was."""
    library, python = find_spec("pypdfium2"), host_python()
    if not (library and library.origin and python):
        raise OSError("reading a PDF needs a Python program with pypdfium2 installed")
    arguments = Path(library.origin).parents[1], math.ceil(2 * MAX_SECONDS), 2 * MAX_MEMORY, *wanted
    with subprocess.Popen(
        [python, "-I", _WORKER, *map(str, arguments)],
        stdin=file,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
        start_new_session=True,
    ) as worker:
        try:
            problem = _watch(worker)
        finally:
            worker.kill()
        output, errors = worker.communicate()
    if worker.returncode and not problem:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        problem = f"crashed its reader ({one_line(cause, 200) or worker.returncode})"
    return output, problem


def _watch(worker: "subprocess.Popen[bytes]") -> str | None:
    """Wait until the worker exits, or passes a limit, which is then described."""
    import psutil

    deadline = time.monotonic() + MAX_SECONDS
    while time.monotonic() < deadline:
        check_cancelled()
        with suppress(subprocess.TimeoutExpired):
            worker.communicate(timeout=_POLL_SECONDS)
            return None
        with suppress(psutil.Error):
            if psutil.Process(worker.pid).memory_info().rss > MAX_MEMORY:
                return f"needs over {MAX_MEMORY // MIB} MiB of memory to read"
    return f"wasn't read within {MAX_SECONDS:g} s"
