"""A transcript on the terminal. What was said is indented, so none of it can pass for a heading."""

from subagents.cli.terminal import json_line, say
from subagents.domain.announce import Stats, stats_line
from subagents.domain.runs import RunInfo
from subagents.domain.text import one_line, printable
from subagents.domain.transcript import AssistantTurn, Message, UserTurn


class LogPrinter:
    """Prints a reply in flight line by line. As JSON, it prints only whole messages."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._printed: str | None = None
        self._rest = ""

    def text(self, piece: str, model: str) -> None:
        if self._as_json:
            return
        if self._printed is None:
            _heading(model)
            self._printed = ""
        lines, newline, self._rest = (self._rest + piece).rpartition("\n")
        if newline:
            _body(lines + newline)
            self._printed += lines + newline

    def discard(self) -> None:
        if self._printed is not None:
            _body(self._rest)
            _heading("that reply was cut off")
        self._printed, self._rest = None, ""

    def message(self, message: Message) -> None:
        if self._as_json:
            say(json_line(message))
        elif isinstance(message, AssistantTurn):
            if self._printed is None or not message.text.startswith(self._printed):
                self.discard()
                _heading(message.model)
            _body(message.text.removeprefix(self._printed or ""))
            self._printed, self._rest = None, ""
            for call in message.calls:
                _heading(f"call {call.name}")
                _body(call.arguments)
        else:
            self.discard()
            if isinstance(message, UserTurn):
                _heading("user" if message.steer is None else "steer")
            else:
                _heading(f"{'error' if message.is_error else 'result'} of {message.name}")
            _body(message.text)

    def end(self, run: RunInfo) -> None:
        if self._as_json:
            return
        self.discard()
        _heading(f"{run.status}: {run.detail}" if run.detail else run.status)
        if run.status.ended:
            _body(stats_line(Stats(run.runtime, run.usage, run.cost, run.model)))


def _heading(text: str) -> None:
    say(f"[{one_line(text, 600)}]")


def _body(text: str) -> None:
    if lines := text.splitlines():
        say("\n".join(f"  {printable(line)}" for line in lines))
