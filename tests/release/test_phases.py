"""A store that release 0.2.0 left at a crash, with runs in every phase, is taken up whole."""

import shutil

import pytest
import trio

from subagents.client.lead.agent import Brief, open_lead
from subagents.env import VirtualEnv, use_env
from subagents.models import AssistantTurn, Usage
from subagents.testing import ScriptedModel
from tests.cli.conftest import shell  # noqa: F401
from tests.release.archives import EPOCH, flags_for, git, unpack
from tests.release.phases_host import LEAD_IDS, config, count, work
from tests.support.host import host, said

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

# The runs that call a model again, and how many turns each has had in all by its end.
GO_ON = {
    **dict.fromkeys(("suspect", "suspect 1", "suspect 2", "queued", "queued member"), 1),
    **dict.fromkeys(("after", "held member"), 1),
    **dict.fromkeys(("running", "running member", "running in a worktree"), 2),
    "waits for a model": 2,
    "asks": 3,
}
ENDINGS = {
    **{task: ("success", None, f"{task} today") for task in GO_ON},
    **{
        task: ("success", None, f"{task} by the release")
        for task in ("ended", "idle", "unannounced", "ended member", "closing")
    },
    **dict.fromkeys(("culprit 1", "culprit 2"), ("failure", "interrupted", "")),
    **dict.fromkeys(("asks and is killed", "running and killed"), ("killed", None, "Halfway.")),
    "running past the cap": ("failure", "budget", "Halfway."),
    "spends": ("success", None, "Spent."),
    "saves": ("success", None, "resumed from 3"),
}
IN_WORKTREES = {
    *("running in a worktree", "closing", "asks and is killed"),
    *("running and killed", "running past the cap"),
}
GROUPS = {
    **dict.fromkeys(("suspects", "held", "open"), "success"),
    "killed": "killed",
    "spent": "failure",
}
ANNOUNCED = {
    *("culprit 1", "culprit 2", "suspect", "unannounced", "running", "saves", "queued"),
    *("waits for a model", "asks", "after", "running in a worktree", "closing"),
    *("asks and is killed", *GROUPS),
}


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, tmp_path):
    """The options that open it."""
    options = unpack(f"phases-0.2.0-{request.param}", tmp_path, request)
    if namespace := options.get("namespace"):
        # As it has those that were running in a store of format 1 when it copied that.
        unplace = f"UPDATE subagents_{namespace}.runs SET position = NULL WHERE label = 'running'"
        request.getfixturevalue("postgres").sql(unplace)
    return options


def task_of(request):
    return request.messages[0].text.partition("\n")[0]


def reply(request):
    return AssistantTurn(f"{task_of(request)} today", usage=Usage(1, 1), cost=1)


def test_a_command_reads_it_as_it_is(store, shell):  # noqa: F811
    listed = shell.call("list", "--json", *flags_for(store))
    statuses = {run["label"]: run["status"] for run in listed.lines}
    shown = {
        "queued": {"suspect", "suspect 1", "queued", "queued member", "held member", "after"},
        "waiting": {"asks", "waits for a model"},
        "running": {"running", "running member", "closing", "running and killed"},
        "success": {"ended", "idle", "unannounced"},
    }
    for status, labels in shown.items():
        assert {label: statuses[label] for label in labels} == dict.fromkeys(labels, status)


async def test_every_run_is_finished(store, tmp_path, autojump_clock, caplog):
    use_env(VirtualEnv(EPOCH + 600))
    model = ScriptedModel(reply)
    options = {"models": {"test/up": model, "test/down": model}, "runtimes": {"count": count}}
    async with host(config=config(tmp_path), tools=[work], sink=False, **options, **store) as h:
        await trio.sleep(300)
        runs = {run.label: run for run in await h.supervisor.runs(h.me.key)}
        assert {label: run.status for label, run in runs.items() if not run.status.ended} == {
            "asks": "waiting",
            "after": "queued",
            "held member": "queued",
        }
        (asked,) = [each for each in await h.me.announcements(limit=100) if each.question]
        assert await h.me.answer(asked.question.id, "Blue.")
        await trio.sleep(1)
        heard = await h.me.announcements(limit=100)
        ids = {label: run.run_id for label, run in runs.items()}
        outcomes = {name: await (await h.supervisor.get_run(ids[name])).wait() for name in ids}

        for goal, lead_id in LEAD_IDS.items():
            async with open_lead(h.supervisor, Brief(goal, model="test/up", id=lead_id)) as lead:
                outcome = await lead.run()
            assert (outcome.result, outcome.turns) == (f"{goal} today", 2)
        again = await (await h.me.find("idle")).send("again")
        assert (await again.wait()).status == "success"
        assert all(run.status.ended for run in await h.supervisor.runs())

    assert {label: (o.status, o.reason, o.result) for label, o in outcomes.items()} == ENDINGS
    assert {label: outcomes[label].turns for label in GO_ON} == GO_ON
    assert sorted(announce.label for announce in heard) == sorted(ANNOUNCED)
    assert {each.label: each.status for each in heard if each.kind == "group"} == GROUPS
    assert all(announce.route == {"chat": 1} for announce in heard)

    assert sorted(map(task_of, model.requests)) == sorted([*GO_ON, *LEAD_IDS, "idle"])
    requests = {task_of(request): request for request in model.requests}
    assert "Blue." in requests["asks"].messages[-1].text
    assert "a note" in said(requests["running"])[0]
    assert "ended by the release" in said(requests["after"])[0]
    assert "asks today" in said(requests["held member"])[0]
    assert said(requests["idle"]) == ["idle", "again"]

    repo = tmp_path / "repo"
    assert {label for label, outcome in outcomes.items() if outcome.branch} == IN_WORKTREES
    for label in IN_WORKTREES:
        assert git(repo, "show", f"{outcomes[label].branch}:work.txt") == "work"
    assert len(git(repo, "worktree", "list").splitlines()) == 1
    assert not caplog.records
