"""The lease, standbys, and commits whose answers are lost, over a link that really breaks."""

import secrets
from contextlib import closing

import pytest
import trio

from benchmarks.postgres.link import Link
from subagents import StoreError, open_supervisor, tool
from subagents.models import ToolCall
from subagents.testing import call
from tests.support.host import host

pytestmark = pytest.mark.slow

SHORT = {"database": {"leaseSeconds": 2}}


@pytest.fixture(params=["postgres", "pgbouncer"])
def link(request):
    with closing(Link(request.getfixturevalue(request.param).port)) as made:
        yield made


async def until(condition):
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.01)


class Vigil:
    """A tool that runs until it is let go, and counts how many calls are running."""

    def __init__(self):
        self.running = self.most = self.calls = 0
        self.let_go = trio.Event()

        async def watch() -> str:
            """Wait."""
            self.running, self.calls = self.running + 1, self.calls + 1
            self.most = max(self.most, self.running)
            try:
                await self.let_go.wait()
            finally:
                self.running -= 1
            return "seen"

        self.tool = tool(watch, idempotent=True)

    def host(self, url, namespace, **options):
        def reply(request):
            return "done" if request.messages[-1].text == "seen" else call("watch")

        options |= {"database": url, "namespace": namespace, "tools": [self.tool]}
        return host(reply, config=SHORT, **options)


def states(postgres, namespace):
    return postgres.sql(f"SELECT coalesce(status, phase), crashes FROM subagents_{namespace}.runs")


@pytest.mark.parametrize("fault", ["lost reply", "late commit"])
async def test_a_commit_with_no_answer_is_applied_once(link, postgres, namespace, fault):
    async with host("done", database=link.url, namespace=namespace) as h:
        for _ in range(3):
            await h.supervisor.load()
            if fault == "lost reply":
                link.lose_next_reply_to_commit()
            else:
                link.delay_next_commit(0.3)
            assert (await (await h.me.spawn("task")).wait()).result == "done"
            await until(link.sprung.is_set)
    assert states(postgres, namespace) == [("success", 0)] * 3
    # Each run has its task, its request and its reply.
    assert postgres.sql(f"SELECT count(*) FROM subagents_{namespace}.steps") == [(9,)]
    assert len(h.model.requests) == 3


async def test_a_cut_off_owner_stops_its_child_before_a_standby_resumes_it(
    link, postgres, namespace
):
    vigil = Vigil()

    async def own(task_status):
        with pytest.raises(StoreError, match="has taken over"):
            async with vigil.host(link.url, namespace) as h:
                task_status.started(await h.me.spawn("task"))
                await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        run = await nursery.start(own)
        await until(lambda: vigil.running)
        link.cut()
        async with vigil.host(postgres.url, namespace, standby=True) as h:
            await until(lambda: vigil.calls == 2)
            assert states(postgres, namespace) == [("running", 0)]
            link.mend()
            vigil.let_go.set()
            assert (await (await h.supervisor.get_run(run.run_id)).wait()).result == "done"
    assert vigil.most == 1


async def test_an_owner_goes_on_if_nobody_took_over(link, postgres, namespace):
    vigil = Vigil()
    async with vigil.host(link.url, namespace) as h:
        run = await h.me.spawn("task")
        await until(lambda: vigil.running)
        link.cut()
        await until(lambda: not vigil.running)
        with pytest.raises(StoreError, match="can't be used"):
            await h.me.spawn("refused")
        await trio.sleep(1)
        link.mend()
        await until(lambda: vigil.running)
        vigil.let_go.set()
        assert (await run.wait()).result == "done"
    assert states(postgres, namespace) == [("success", 0)]


async def test_a_stale_owners_write_never_lands(postgres, namespace):
    config = {"database": {"leaseSeconds": 600}}  # so that it doesn't find out by renewing
    with pytest.raises(StoreError, match="has taken over"):
        async with host("done", config=config, database=postgres.url, namespace=namespace) as h:
            await h.supervisor.load()
            postgres.sql(f"UPDATE subagents_{namespace}.lease SET epoch = epoch + 1")
            await h.me.spawn("task")
    assert states(postgres, namespace) == []


async def test_a_database_that_has_lost_commits_is_not_written_to(postgres, namespace):
    with pytest.raises(StoreError, match="has lost commits"):
        async with host("done", database=postgres.url, namespace=namespace) as h:
            await h.supervisor.load()
            postgres.sql(f"UPDATE subagents_{namespace}.lease SET batch = 0")
            await h.me.spawn("task")
    assert states(postgres, namespace) == []


async def test_a_clean_stop_hands_over_and_a_standby_can_be_cancelled(postgres, namespace):
    options = {"database": postgres.url, "namespace": namespace, "standby": True}
    config, order = {"database": {"leaseSeconds": 3600}}, []

    async def stand_by():
        async with open_supervisor(config, **options):
            order.append("standby")

    async with trio.open_nursery() as nursery, open_supervisor(config, **options):
        nursery.start_soon(stand_by)
        with trio.move_on_after(0.5):
            await stand_by()
        order.append("owner")
    assert order == ["owner", "standby"]


async def test_cancelling_doesnt_wait_for_a_commit_in_doubt(link, postgres, namespace):
    config = {"database": {"leaseSeconds": 3600}}
    with trio.CancelScope() as scope, pytest.raises(StoreError, match="may or may not"):
        async with host("done", config=config, database=link.url, namespace=namespace) as h:
            await h.supervisor.load()
            link.lose_next_reply_to_commit(then=link.cut)
            scope.relative_deadline = 0.5
            await h.me.spawn("task")
    assert len(states(postgres, namespace)) == 1


async def test_a_takeover_is_one_error_though_the_hosts_own_tasks_were_waiting(postgres, namespace):
    vigil = Vigil()
    with pytest.raises(StoreError, match="has taken over"):
        async with vigil.host(postgres.url, namespace) as h, trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon((await h.me.spawn("task")).wait)
            await until(lambda: vigil.running == 2)
            postgres.sql(f"UPDATE subagents_{namespace}.lease SET epoch = epoch + 1")


async def test_a_request_that_a_takeover_leaves_in_doubt_is_told_so(link, postgres, namespace):
    def take_over():
        postgres.sql(f"UPDATE subagents_{namespace}.lease SET epoch = epoch + 1")

    config = {"database": {"leaseSeconds": 600}}
    with pytest.raises(StoreError, match=r"has taken over.*may or may not"):
        async with host("done", config=config, database=link.url, namespace=namespace) as h:
            await h.supervisor.load()
            link.lose_next_reply_to_commit(then=take_over)
            await h.me.spawn("task")
    assert len(states(postgres, namespace)) == 1


async def test_a_call_with_a_long_id_can_ask(postgres, namespace):
    config = {"tools": {"subagents": {"tools": {"alsoAllow": ["ask_parent"]}}}}
    asking = ToolCall(secrets.token_urlsafe(4000), "ask_parent", '{"question": "Which?"}')
    async with host(asking, "done", config=config, database=postgres.url, namespace=namespace) as h:
        run = await h.me.spawn("task")
        await until(lambda: h.heard)
        await h.me.answer(h.heard[0].question.id, "That one")
        assert (await run.wait()).result == "done"


@pytest.mark.parametrize("server", ["postgres", "pgbouncer"])
async def test_a_lease_that_is_in_doubt_during_the_open_is_a_store_error(
    request, server, namespace
):
    config, database = {"database": {"leaseSeconds": 1}}, request.getfixturevalue(server)
    with closing(Link(database.port)) as link, pytest.raises(StoreError):
        link.inside_next_transaction(link.cut)
        async with host(config=config, database=link.url, namespace=namespace):
            pytest.fail("it opened with no database")
