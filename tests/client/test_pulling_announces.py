"""A host with no sink asks for its announces."""

from subagents import open_supervisor
from subagents.testing import ScriptedModel


async def test_a_timeout_of_none_waits_for_one_as_it_does_in_wait(autojump_clock):
    async with open_supervisor(models={"test/slow": ScriptedModel(latency=200)}) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("task")
        assert await me.announcements() == []
        assert [announce.id for announce in await me.announcements(timeout=None)] == [run.run_id]
