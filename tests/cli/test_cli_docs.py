import json
import shlex
from pathlib import Path

from tests.support.manual import block, blocks


def test_every_command_on_the_page_succeeds(shell, provider):
    Path("subagents.json5").write_text(json.dumps(provider.config()))
    Path("task.md").write_text(block("tasks.md", "markdown"))
    Path("notes.txt").write_text("It slowed down in May.")
    commands = "".join(blocks("cli.md", "sh")).splitlines()
    assert commands
    for command in commands:
        ended = shell.call(*shlex.split(command)[1:])
        assert ended.code == 0, (command, ended)
