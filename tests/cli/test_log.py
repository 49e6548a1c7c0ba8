from pathlib import Path

import pytest
import trio

from subagents.cli.commands import log
from subagents.cli.places import ANYWHERE, group_of, open_places
from tests.cli.shell import until, write_config
from tests.support.host import host
from tests.support.provider import Reply


def test_the_log_of_a_group_lists_its_members(shell, tmp_path):
    async def run_a_group():
        async with host("ok", state_dir=tmp_path / "state") as h:
            group = await h.me.spawn_many(["first task", "second task"])
            return group.group_id, [outcome.run_id for outcome in await group.wait()]

    group_id, members = trio.run(run_a_group)
    where = f"--state-dir={tmp_path / 'state'}"
    ended = shell.call("log", group_id, where)
    assert ended.code == 0
    assert ended.out.index("first task") < ended.out.index("second task")
    assert "2 of 2 succeeded" in ended.err
    as_json = shell.call("log", group_id[:8], "--follow", "--json", where)
    assert [line["run_id"] for line in as_json.lines] == members


@pytest.mark.slow
def test_following_a_group_ends_when_its_supervisor_dies(shell, provider, monkeypatch):
    def once_the_command_is_dead(found):
        command.kill()
        command.wait()
        return group_of(found)

    provider.script(Reply("Never", end="stall"))
    Path("items").write_text("one\n")
    command = shell.start("run", write_config(provider.config()), "--each=items", "{line}")
    until(lambda: provider.requests)
    with open_places(ANYWHERE) as [place]:
        [group] = place.groups()
    monkeypatch.setattr(log, "group_of", once_the_command_is_dead)
    assert "stopped" in shell.call("log", group.group_id, "--follow").refusal
