import json
import re
import shlex
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/cli.md"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)


def test_every_command_on_the_page_succeeds(shell, provider):
    Path("subagents.json5").write_text(json.dumps(provider.config()))
    Path("task.md").write_text(*blocks("markdown"))
    Path("notes.txt").write_text("It slowed down in May.")
    commands = "".join(blocks("sh")).splitlines()
    assert commands
    for command in commands:
        ended = shell.call(*shlex.split(command)[1:])
        assert ended.code == 0, (command, ended)
