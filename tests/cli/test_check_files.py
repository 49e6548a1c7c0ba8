from pathlib import Path

import pytest

from tests.cli.shell import SAMPLES


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (
            "proofreader.md",
            ['the agent "proofreader"', "agents.dirs", "read, grep, exec", "café's"],
        ),
        ("servers.mcp.json", ["mcp.files", "npx", "https://wiki.example.com/mcp"]),
    ],
)
def test_other_products_files_are_recognised_however_they_were_saved(shell, name, said):
    text = (SAMPLES / name).read_text()
    for saved in (text, "\ufeff\n" + text.replace("\n", " \r\n")):
        Path(name).write_bytes(saved.encode())
        ended = shell.call("check", "--strict", name)
        assert ended.code == 0 and all(each in ended.out for each in said), ended


def test_a_tool_that_we_lack_and_a_server_without_an_address_are_warnings(shell):
    Path("a.md").write_text("---\nname: a\ntools: Read, WebSearch\n---\nHelp.")
    Path(".mcp.json").write_text('{"mcpServers": {"s": {"type": "ws", "url": "ws://a"}}}')
    for name, warning in (("a.md", "WebSearch"), (".mcp.json", "needs a command")):
        ended = shell.call("check", "--strict", name)
        assert ended.code == 1 and warning in ended.out


def test_a_task_with_front_matter_is_still_a_task(shell):
    Path("task.md").write_text("---\ntitle: Monday\n---\nCount the files.")
    assert "a plain task" in shell.call("check", "task.md").out
