"""Running the command as a user would, in a folder of the test's own."""

import json
import os
import select
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from subagents.cli import main

SAMPLES = Path(__file__).with_name("samples")
PATIENCE = 120


@dataclass
class Ended:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def refusal(self):
        """The one line of a command that could not start."""
        assert (self.code, self.out, self.err.count("\n")) == (2, "", 1), self
        return self.err.removeprefix("subagents: error: ").strip()


class Shell(ExitStack):
    def __init__(self, capfd):
        super().__init__()
        self._capfd = capfd

    def call(self, *arguments):
        """In this process, which saves a start where the process itself isn't under test."""
        code = main([str(argument) for argument in arguments])
        return Ended(code, *self._capfd.readouterr())

    def start(self, *arguments, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        command = [sys.executable, "-m", "subagents", *map(str, arguments)]
        process = self.enter_context(subprocess.Popen(command, **streams | options))
        self.callback(process.kill)
        return process

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))


def finish(process):
    out, err = process.communicate(timeout=PATIENCE)
    return Ended(process.returncode, out, err)


def write_config(config):
    Path("config.json5").write_text(json.dumps(config))
    return "--config=config.json5"


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_until(descriptor, wanted, seen=b""):
    """All that came, once it holds `wanted`. Unbuffered, so that the rest can still be read."""
    while wanted.encode() not in seen:
        assert select.select([descriptor], [], [], PATIENCE)[0], seen
        more = os.read(descriptor, 65536)
        assert more, seen
        seen += more
    return seen
