"""Printing. Whatever a child or a file says reaches the terminal as text, and never as a code."""

import json
import logging
import sys
from typing import TextIO

import msgspec

from subagents.core.text import printable


def say(text: str = "") -> None:
    """A result, on standard output."""
    _write(text, sys.stdout)


def tell(text: str) -> None:
    """Anything that isn't a result, on standard error."""
    _write(text, sys.stderr)


def warn(text: str) -> None:
    tell(f"subagents: warning: {text}")


def json_line(value: object) -> str:
    """One line of JSON, in ASCII so that it is as safe on a terminal as in a pipe."""
    return json.dumps(msgspec.to_builtins(value))


def show_log(*names: str) -> None:
    """Print the warnings and errors of these loggers."""
    for name in names:
        logging.getLogger(name).addHandler(_Warner(logging.WARNING))


class _Warner(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


def _write(text: str, stream: TextIO) -> None:
    # The terminal's encoding may lack some of a model's characters.
    encoding = stream.encoding or "utf-8"
    stream.write(printable(text).encode(encoding, "replace").decode(encoding) + "\n")
    stream.flush()
