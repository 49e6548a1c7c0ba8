"""A stopped group ends, with its members' work on their branches, however its host stops."""

import shutil

import pytest
import trio

from subagents.models import AssistantTurn, Usage
from subagents.testing import ScriptedModel, call
from tests.release.archives import git, make_repo
from tests.release.phases_host import config, work
from tests.support.host import host

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


def step(request):
    seconds = 1 if request.messages[0].text == "quick" else 1000
    calls = (call("work"), call("nap", seconds=seconds))
    return AssistantTurn(calls=calls, usage=Usage(1, 1), cost=1)


async def test_a_group_past_its_cap_ends_after_a_restart(tmp_path, autojump_clock):
    make_repo(tmp_path / "repo")
    options = {"config": config(tmp_path), "state_dir": tmp_path / "state", "tools": [work]}
    async with host(models={"test/up": ScriptedModel(step)}, **options) as h:
        group = await h.me.spawn_many(["quick", "slow"], worktree=True, total_usd=1.5)
        await trio.sleep(10)
        assert (await group.info()).running == 1
    async with host(models={"test/up": ScriptedModel(step)}, **options) as h:
        with trio.fail_after(100):
            outcomes = await (await h.supervisor.get_group(group.group_id)).wait()
    assert [outcome.reason for outcome in outcomes] == ["budget"] * 2
    for outcome in outcomes:
        assert git(tmp_path / "repo", "show", f"{outcome.branch}:work.txt") == "work"
    assert [announce.kind for announce in h.heard] == ["group"]
