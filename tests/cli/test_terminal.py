"""What a terminal ends up showing, as a terminal emulator tells it."""

import os
import pty
import select
import termios
import threading
import time
from pathlib import Path

import pyte
import pytest

from tests.cli.shell import PATIENCE, write_config
from tests.support.provider import Reply

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m[red]plain[/red] :smile:"


class Terminal:
    def __init__(self, shell, *arguments, rows):
        self.screen = pyte.HistoryScreen(100, rows)
        self._stream = pyte.ByteStream(self.screen)
        self._ours, theirs = pty.openpty()
        shell.callback(os.close, self._ours)
        shell.callback(os.close, theirs)
        termios.tcsetwinsize(theirs, (rows, 100))
        environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = shell.start(*arguments, env=environment | {"TERM": "xterm"}, **streams)

    @property
    def lines(self):
        """Those that have scrolled away too."""
        gone = ["".join(row[x].data for x in range(100)) for row in self.screen.history.top]
        return [" ".join(line.split()) for line in [*gone, *self.screen.display] if line.strip()]

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.lines
            self._read(0.02)

    def type(self, text):
        os.write(self._ours, text.encode())

    def until_shown(self, *words):
        self.until(lambda: any(all(word in line for word in words) for line in self.lines))

    def finish(self):
        self.until(lambda: self.process.poll() is not None)
        while self._read(0.1):
            pass
        return self.process.returncode

    def _read(self, seconds):
        if ready := select.select([self._ours], [], [], seconds)[0]:
            self._stream.feed(os.read(self._ours, 65536))
        return ready


@pytest.mark.slow
def test_the_live_table_shows_each_run_and_makes_way_for_results(shell, provider):
    def respond(request):
        if request.prompts == [HOSTILE]:
            return HOSTILE
        if request.prompts == ["Wait for the flag"] and not request.results:
            command = "until [ -e flag ]; do sleep 0.02; done"
            return Reply(calls=[("exec", {"command": command})], usage=(1200, 34))
        return Reply("fine", gate=gate)

    gate, provider.respond = threading.Event(), respond
    config = provider.config(maxConcurrent=2) | {"tools": {"profile": "coding"}}
    others = [f"task {number}" for number in range(10)]
    tasks = ["Wait for the flag", HOSTILE, *others]
    terminal = Terminal(shell, "run", write_config(config), *tasks, rows=10)
    terminal.until_shown("Wait for the flag running big exec 1.2k")
    terminal.until_shown("task 1 queued big")
    terminal.until_shown("and 5 more; 1 of 12 have ended")
    Path("flag").touch()
    gate.set()

    assert terminal.finish() == 0
    lines = terminal.lines
    assert lines.count("Task State Model Doing Tokens Time") == 1
    assert lines[-13].startswith("Task")
    assert all(" success big " in line for line in lines[-12:])
    assert "[red]" in lines[-11]
    assert lines.count("Status: success") == 12
    assert any(line.startswith("> ") and "[red]plain[/red] :smile:" in line for line in lines)
    assert not terminal.screen.title
    assert not terminal.screen.cursor.hidden
