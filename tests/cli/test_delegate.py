import json
import os
import signal
import threading
from pathlib import Path

import msgspec
import pytest

from subagents import open_supervisor
from subagents.cli.state_dirs import numbered_dirs
from subagents.client.lead.agent import Brief, open_lead
from subagents.client.session_tools.schemas import TOOLS
from subagents.testing import ScriptedModel, call, hang
from tests.cli.shell import finish, until, write_config
from tests.support.provider import Reply

WAIT = ("subagents", {"action": "wait", "timeoutSeconds": 600})
NOTHING_TO_RESUME = "subagents: nothing to resume\n"


def spawns(*tasks):
    return [("sessions_spawn", {"task": task, "idempotencyKey": task}) for task in tasks]


def cast(provider, *steps, child=lambda request: request.prompts[0].upper()):
    """The lead's nth request gets the nth step, and the last repeats. Gives its requests."""
    asked = []

    def respond(request):
        if "sessions_spawn" not in request.tools:
            return child(request)
        asked.append(request)
        step = steps[min(len(asked), len(steps)) - 1]
        return step(request) if callable(step) else step

    provider.respond = respond
    return asked


def merge(request):
    completed = json.loads(request.results[-1])["completed"]
    return " + ".join(sorted(row["result"] for row in completed))


def test_a_parent_model_fans_out_to_three_children_and_merges_their_results(shell, provider):
    together = threading.Barrier(3, timeout=120)

    def child(request):
        together.wait()
        return request.prompts[0].upper()

    asked = cast(
        provider, Reply(calls=spawns("ant", "bee", "cat")), Reply(calls=[WAIT]), merge, child=child
    )
    ended = shell.run("delegate", write_config(provider.config()), "Name three animals")
    assert (ended.code, ended.out) == (0, "ANT + BEE + CAT\n")
    assert "warning" not in ended.err
    assert len(asked) == 3  # so no result was heard twice
    assert asked[0].tools == list(TOOLS)
    children = [request for request in provider.requests if request not in asked]
    assert len(children) == 3
    assert not any("animals" in r.text or set(r.tools) & set(TOOLS) for r in children)
    assert shell.call("resume").err == NOTHING_TO_RESUME


def test_a_lead_that_answers_early_still_hears_every_child(shell, provider):
    gate = threading.Event()

    def answer_early(request):
        gate.set()
        return "They are on it."

    def child(request):
        return Reply("ANT", gate=gate) if request.prompts == ["ant"] else Reply(status=400)

    asked = cast(provider, Reply(calls=spawns("ant", "bee")), answer_early, "Merged.", child=child)
    ended = shell.call("delegate", write_config(provider.config()), "Go")
    assert (ended.code, ended.out, len(asked)) == (0, "Merged.\n", 3)
    assert "> ANT" in asked[2].prompts[-1]
    assert 'Sub-agent "bee" failed' in asked[2].prompts[-1]
    assert ended.err.startswith('subagents: warning: Sub-agent "bee" failed.')


def test_a_second_lead_in_the_same_directory_sees_nothing_of_the_first(shell, provider):
    config = write_config(provider.config("big", "small"))
    for result in ("first", "second"):
        cast(provider, Reply(calls=[*spawns("ant"), WAIT]), merge, child=lambda _, r=result: r)
        [line] = shell.call("delegate", config, "--model", "small", "--json", "Go").lines
        assert (line["status"], line["result"]) == ("success", result)
        assert [child["result"] for child in line["children"]] == [result]
    assert len(numbered_dirs()) == 1
    assert set(provider.models) == {"small"}


def test_the_lead_runs_on_the_agents_model_and_children_on_theirs(shell, provider):
    asked = cast(provider, Reply(calls=[*spawns("ant"), WAIT]), merge)
    shell.call("delegate", write_config(provider.config("big", "small", model="lab/small")), "Go")
    assert provider.models == ["big", "small", "big"]
    assert len(asked) == 2


@pytest.mark.parametrize(
    ("chain", "seconds", "second"), [(["big", "small"], 60, "small"), (["big"], 0.05, "big")]
)
def test_a_limited_lead_falls_back_or_waits(shell, provider, chain, seconds, second):
    cast(provider, Reply(status=429, headers={"retry-after": str(seconds)}), "Done.")
    assert shell.call("delegate", write_config(provider.config(*chain)), "Go").out == "Done.\n"
    assert provider.models == ["big", second]


def test_when_the_lead_fails_its_childrens_results_are_printed(shell, provider):
    failure = Reply(status=401, error="bad key")
    cast(provider, Reply(calls=[*spawns("ant"), WAIT, *spawns("bee")]), failure)
    ended = shell.call("delegate", write_config(provider.config()), "Go")
    assert ended.code == 1
    assert ended.out.index("> ANT") < ended.out.index("> BEE")
    assert ended.err.startswith("subagents: error: the lead gave no answer. Failed (model error)")
    assert shell.call("resume").err == NOTHING_TO_RESUME


@pytest.mark.parametrize(
    ("again", "reason"), [(("agents_list", {}), "turn limit"), (("sessions_spawn", {}), "loop")]
)
def test_a_lead_that_goes_round_in_circles_is_stopped(shell, provider, again, reason):
    cast(provider, Reply(calls=[again]))
    config = write_config(provider.config(budget={"turns": 4}, maxRepeatedFailures=3))
    ended = shell.call("delegate", config, "--json", "Go")
    assert (ended.code, ended.lines[0]["reason"]) == (1, reason)


async def test_a_timeout_kills_the_children(autojump_clock):
    lead_model = ScriptedModel(call("sessions_spawn", task="ant", model="host/child"), "Soon.")
    models = {"host/lead": lead_model, "host/child": ScriptedModel(hang)}
    async with (
        open_supervisor(models=models) as supervisor,
        open_lead(supervisor, Brief("Go", timeout=60)) as lead,
    ):
        outcome = await lead.run()
        assert (outcome.status, outcome.runtime) == ("timeout", 60)
        assert [child.status for child in await lead.children()] == ["killed"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Go", "--model", "tiny"], "takes no tools, so it can't lead"),
        (["Go", "--agent", "ghost"], 'agent "ghost" is not configured (choose from: main)'),
        ([" "], "the goal is empty"),
    ],
)
def test_a_lead_that_cannot_start_leaves_nothing(shell, provider, arguments, cause):
    assert cause in shell.call("delegate", write_config(provider.config()), *arguments).refusal
    assert shell.call("resume").err == NOTHING_TO_RESUME


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_resume_takes_up_the_lead_where_it_was(shell, provider, number):
    gate = threading.Event()
    steps = Reply(calls=[*spawns("ant", "bee"), WAIT]), merge
    asked = cast(provider, *steps, child=lambda r: Reply(r.prompts[0].upper(), gate=gate))
    process = shell.start("delegate", write_config(provider.config()), "Go")
    until(lambda: len(provider.requests) == 3)
    process.send_signal(number)
    assert number == signal.SIGKILL or "subagents resume" in finish(process).err
    process.wait()
    gate.set()
    ended = shell.call("resume")
    assert (ended.code, ended.out) == (0, "ANT + BEE\n")
    assert "warning" not in ended.err
    assert (len(asked), asked[-1].prompts) == (2, ["Go"])
    assert shell.call("resume").err == NOTHING_TO_RESUME


def test_a_lead_that_pages_through_a_result_sees_all_of_it(shell, provider):
    result, pages = '"\\' * 30_000, []

    def read_on(request):
        reply = json.loads(request.results[-1])
        pages.append(page := reply.get("completed", [reply])[0])
        if "nextOffset" not in page:
            return "Read."
        asked = {"action": "result", "target": page["runId"], "offset": page["nextOffset"]}
        return Reply(calls=[("subagents", asked)])

    cast(provider, Reply(calls=spawns("ant")), Reply(calls=[WAIT]), read_on, child=lambda _: result)
    config = provider.config()
    config["agents"]["defaults"]["subagents"] = {"maxToolResultChars": 5000}
    assert shell.call("delegate", write_config(config), "Go").out == "Read.\n"
    assert "".join(page["result"] for page in pages) == result


@pytest.mark.parametrize(
    ("size", "limits"), [(45_000, {}), (90_000, {"maxToolResultChars": 10**5})]
)
def test_a_leads_wait_holds_as_much_as_any_tools_result(shell, provider, size, limits):
    cast(provider, Reply(calls=[*spawns("ant"), WAIT]), merge, child=lambda _: "x" * size)
    assert (
        len(shell.call("delegate", write_config(provider.config(**limits)), "Go").out) == size + 1
    )


def test_a_lead_is_in_list_and_log(shell, provider):
    cast(provider, Reply(calls=[*spawns("ant"), WAIT]), merge)
    shell.call("delegate", write_config(provider.config()), "Name an animal")
    [lead] = [run for run in shell.call("list", "--json").lines if run["label"]]
    assert (lead["label"], lead["status"]) == ("Lead: Name an animal", "success")
    assert "sessions_spawn" in shell.call("log", lead["run_id"]).out


def test_a_journal_of_the_first_release_resumes(shell, provider, tmp_path):
    asked = cast(provider, "Done.")
    folder = tmp_path / "old"
    shell.call("run", write_config(provider.config()), "--state-dir", folder, "ant")
    config = os.fsencode(Path("config.json5").absolute())
    job = {"cwd": os.fsencode(tmp_path), "config": config, "lead": Brief("Go")}
    (folder / "command.json").write_bytes(msgspec.json.encode(job))
    (folder / "lead.jsonl").write_text(
        '{"role":"user","text":"Go"}\n'
        '{"role":"assistant","calls":[{"id":"c1","name":"sessions_spawn","arguments":"{}"}]}\n'
        '{"role":"tool","call_'
    )
    [line] = shell.call("resume", "--state-dir", folder, "--json").lines
    assert (line["result"], line["turns"]) == ("Done.", 2)
    assert "outcome is unknown" in asked[0].results[0]
    assert not (folder / "lead.jsonl").exists()
