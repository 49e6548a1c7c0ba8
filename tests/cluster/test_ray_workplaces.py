"""Folders and background commands on a cluster's workers."""

import pytest

from subagents import InvalidRequest
from tests.support.cluster_script import heard, open_scripted, script


async def test_cwd_and_background_commands_work_and_a_worktree_is_refused(on_ray, tmp_path):
    (tmp_path / "part").mkdir()
    steps = script(
        ("exec", {"command": "pwd > /tmp/where; sleep 60", "background": True}),
        ("exec", {"command": "until cat /tmp/where 2>&-; do sleep 0.05; done", "timeout": 30}),
        ("process", {"action": "kill"}),
        ("write", {"path": "f", "content": ""}),
    )
    async with open_scripted(tmp_path, on_ray()) as supervisor:
        me = supervisor.requester()
        outcome = await (await me.spawn(steps, agent_id="boxed", cwd="part")).wait()
        with pytest.raises(InvalidRequest, match=r"can't be used with cluster\.ray"):
            await me.spawn(steps, worktree=True)
    assert heard(outcome)[1:3] == [f"{tmp_path}/part\n", "[Killed.]"]
    assert outcome.changed_files == ("f",)
