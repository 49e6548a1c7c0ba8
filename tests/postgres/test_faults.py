"""A job that fails, a guess that is wrong, and a database that can't be written or has gone."""

import pytest
import trio

from subagents import StoreError
from subagents.models import AssistantTurn
from subagents.testing import call
from tests.support.host import host, said

pytestmark = pytest.mark.slow


def refuse(postgres, namespace, table, when, code):
    schema = f"subagents_{namespace}"
    postgres.sql(
        f"CREATE FUNCTION {schema}.picky() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN RAISE 'picky' USING ERRCODE = '{code}'; END $$; "
        f"CREATE TRIGGER picky BEFORE INSERT ON {schema}.{table} FOR EACH ROW WHEN ({when}) "
        f"EXECUTE FUNCTION {schema}.picky()"
    )


@pytest.mark.parametrize("server", ["postgres", "pgbouncer"])
async def test_a_refused_record_fails_only_its_run(
    request, server, postgres, namespace, autojump_clock
):
    def first(request):
        return AssistantTurn(said(request)[0].upper(), (call("nap", seconds=1),))

    url = request.getfixturevalue(server).url
    async with host(first, "done", latency=1, database=url, namespace=namespace) as h:
        refuse(postgres, namespace, "steps", "position('POISON' IN new.entry) > 0", "23514")
        outcomes = await h.me.wait([await h.me.spawn(task) for task in ("a", "poison", "b")])
    assert [outcome.reason for outcome in outcomes] == [None, "internal error", None]
    assert "picky" in outcomes[1].error
    assert len(h.heard) == 3


async def test_runs_wait_out_a_full_disk(postgres, namespace, autojump_clock):
    async with host("done", latency=1, database=postgres.url, namespace=namespace) as h:
        run = await h.me.spawn("task")
        refuse(postgres, namespace, "steps", "TRUE", "53100")
        with pytest.raises(StoreError, match="picky"):
            await h.me.spawn("refused")
        await trio.sleep(10)
        assert await h.me.wait([run], timeout=1) == []
        postgres.sql(f"DROP FUNCTION subagents_{namespace}.picky CASCADE")
        assert (await run.wait()).result == "done"
    assert (len(h.heard), len(h.model.requests)) == (1, 1)


async def test_a_run_whose_row_has_moved_on_stops_alone(postgres, namespace, autojump_clock):
    effects = []

    async def effect() -> str:
        """Have an effect."""
        effects.append(1)
        return "ok"

    options = {"database": postgres.url, "namespace": namespace, "tools": [effect]}
    async with host(call("effect"), "done", latency=1, **options) as h:
        runs = [await h.me.spawn(task) for task in "abc"]
        postgres.sql(f"UPDATE subagents_{namespace}.runs SET attempt = 2 WHERE number = 2")
        outcomes = await h.me.wait(runs)
    assert [outcome.status for outcome in outcomes] == ["success", "failure", "success"]
    assert len(effects) == 2


async def test_a_namespace_that_is_dropped_ends_the_block(postgres, namespace):
    config = {"database": {"leaseSeconds": 2}}
    with pytest.raises(StoreError, match="was removed"):
        async with host(config=config, database=postgres.url, namespace=namespace) as h:
            await h.supervisor.load()
            postgres.sql(f"DROP SCHEMA subagents_{namespace} CASCADE")
            await trio.sleep(60)
