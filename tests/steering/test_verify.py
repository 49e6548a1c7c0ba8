"""A result counts only once its verifier has accepted it."""

import sys

import msgspec
import pytest
import trio

from subagents import Forbidden, InvalidRequest, ToolOutput
from subagents.testing import call, hang
from tests.child.acp import test_acp
from tests.child.agent.test_context import page, pages, small_window
from tests.session_tools.test_lead import lead
from tests.support.host import crash_image, host, limits, said, settle
from tests.tools.shell.sandbox.test_sandbox import needs_bubblewrap


def saying(*verdicts):
    """The options of a host whose verifier gives these in turn, and the results that it saw."""
    seen = []

    async def check(outcome, context):
        seen.append(outcome.result)
        verdict = verdicts[min(len(seen), len(verdicts)) - 1]
        if isinstance(verdict, Exception):
            raise verdict
        return await trio.sleep_forever() if verdict is hang else verdict

    return {"verifiers": {"check": check}}, seen


def working_in(folder, tools=None, **settings):
    defaults = {"workspace": str(folder), "subagents": settings}
    return {"agents": {"defaults": defaults}, "tools": tools or {}}


async def outcome_of(h, verify="check", **options):
    return await (await h.me.spawn("task", verify=verify, **options)).wait()


async def test_a_child_works_on_until_it_is_accepted(autojump_clock):
    options, seen = saying("Cite a source.", True)
    async with host("one", "two", **options) as h:
        outcome = await outcome_of(h)
        plain = await outcome_of(h, None)
        await settle()
    assert (outcome.status, outcome.result, outcome.verified) == ("success", "two", True)
    feedback = said(h.model.requests[1])[-1]
    assert feedback.startswith("[Runtime] ") and feedback.endswith("Cite a source.")
    assert h.heard[0].verified and 'Verified: by the verifier "check"' in h.heard[0].text
    assert not plain.verified and "Verified" not in h.heard[1].text
    assert seen == ["one", "two"]


@pytest.mark.parametrize(
    ("verdict", "why"),
    [
        ("Wrong.", "Wrong."),
        (False, "did not pass"),
        ("", "did not pass"),
        (None, "gave NoneType"),
        (1, "gave int"),
        (KeyError("k"), "KeyError"),
        (hang, "no answer within 300s"),
    ],
)
async def test_anything_but_true_uses_an_attempt(autojump_clock, caplog, verdict, why):
    options, seen = saying(verdict)
    async with host("1", "2", "3", "4", **options) as h:
        outcome = await outcome_of(h)
    assert (outcome.status, outcome.reason, outcome.result) == ("failure", "unverified", "3")
    assert why in outcome.error and seen == ["1", "2", "3"] and not outcome.verified
    warnings = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    assert sum(why in warning for warning in warnings) == 3 * (not isinstance(verdict, bool | str))
    assert all("test_verify.py:" in each for each in warnings if "raised" in each)


async def test_a_plain_verifier_sees_the_typed_output_and_cannot_spawn(tmp_path):
    class Count(msgspec.Struct):
        ants: int

    def check(outcome, context):
        assert (context.workspace, context.run_id) == (tmp_path, outcome.run_id)
        with pytest.raises(Forbidden):
            trio.from_thread.run(h.me.spawn, "another")
        return outcome.output == Count(2)

    steps = ("no", "no", '{"ants": 1}', "no", '{"ants": 2}')
    async with host(*steps, config=working_in(tmp_path), verifiers={"check": check}) as h:
        assert (await outcome_of(h, output_schema=Count)).output == Count(2)


async def test_a_groups_announce_says_which_members_were_verified(autojump_clock):
    async with host(**saying(True)[0]) as h:
        await (await h.me.spawn_many([{"task": "a", "verify": "check"}, "b"])).wait()
        await settle()
    assert h.heard[0].text.count("success, verified") == 1


async def test_a_reply_to_a_late_steer_is_checked_too(autojump_clock):
    seen = []

    async def check(outcome, context):
        seen.append(outcome.result)
        if outcome.result == "one":
            await (await h.supervisor.get_run(outcome.run_id)).steer("more")
        return outcome.result == "one"

    async with host("one", "two", verifiers={"check": check}) as h:
        outcome = await outcome_of(h, {"name": "check", "attempts": 1})
    assert (outcome.reason, seen) == ("unverified", ["one", "two"])


async def test_each_run_of_a_session_has_its_own_attempts(autojump_clock):
    options, seen = saying(False, False, True, False, False, True)
    async with host(**options) as h:
        run = await h.me.spawn("task", verify="check", mode="session")
        assert (await run.wait()).verified
        assert (await (await run.send("more")).wait()).verified and len(seen) == 6


async def test_a_crash_repeats_only_the_check_in_flight(autojump_clock, tmp_path):
    options, _ = saying("no", hang)
    steps = ("1", *pages(30), "2", "3", "4")  # a summary comes between the first two
    common = {"config": small_window(), "tools": [page]}
    async with host(*steps, state_dir=tmp_path / "a", **options, **common) as h:
        run = await h.me.spawn("task", verify="check")
        await trio.sleep(1)
        image = crash_image(tmp_path / "a", tmp_path / "b")
    options, seen = saying("no")
    async with host(*steps, state_dir=image, **options, **common) as h:
        outcome = await (await h.supervisor.get_run(run.run_id)).wait()
    assert (outcome.reason, seen, len(h.model.requests)) == ("unverified", ["2", "3"], 1)


async def test_a_function_is_called_again_with_the_reason(autojump_clock):
    calls = []

    async def work(job):
        calls.append((job.task, [message.text for message in job.history]))
        return len(calls)

    options, seen = saying("Too few.", "Too few.", True, False)
    async with host(runtimes={"work": work}, **options) as h:
        outcome = await outcome_of(h, runtime="work")
        assert (outcome.output, outcome.verified, seen) == (3, True, ["1", "2", "3"])
        assert (await outcome_of(h, runtime="work")).reason == "unverified" and len(calls) == 6
    assert calls[1][0].endswith("Too few.") and calls[1][1] == ["task", "1"]


async def test_an_acp_agent_is_prompted_again(tmp_path):
    config = test_acp.config_for(tmp_path, [["say", "one"]], [["say", "two"]])
    command = "test -e tried || { touch tried; echo not yet; exit 1; }"
    outcome = await test_acp.outcome_of(config, verify={"command": command})
    assert (outcome.result, outcome.verified) == ("two", True)
    assert "not yet" in test_acp.prompts(tmp_path)[1]


async def test_a_command_needs_no_shell_of_the_childs_and_sends_back_its_end(tmp_path):
    command = f"{sys.executable} -c 'print(*range(9999))'; test -e done"
    steps = ("All pass.", call("write", path="done", content=""), "Now they do.")
    async with host(*steps, config=working_in(tmp_path), approve=lambda r: r.tool != "exec") as h:
        assert (await outcome_of(h, {"command": command})).verified
    feedback = said(h.model.requests[1])[-1]
    assert feedback.endswith("9997 9998\n[Exit code 1.]") and len(feedback) < 7000


async def _redact(request, proceed):
    return ToolOutput((await proceed()).text.replace("card-4711", "[id]"))


async def _answer(request, proceed):
    return "blocked"


@pytest.mark.parametrize(("hook", "told"), [(_redact, "[id]"), (_answer, "blocked")])
async def test_a_hook_sees_a_command_but_cannot_pass_it(tmp_path, hook, told):
    async with host(config=working_in(tmp_path), around_tool=hook) as h:
        outcome = await outcome_of(h, {"command": "echo card-$((4710+1)); false", "attempts": 2})
    assert outcome.reason == "unverified" and told in outcome.error
    assert "card-4711" not in repr([outcome, h.model.requests])


@pytest.mark.parametrize(
    "verify",
    [
        "ghost",
        "",
        {},
        3,
        {"command": " "},
        {"command": "a\0"},
        {"command": "a", "name": "check"},
        {"command": "a", "attempts": 0},
        {"command": "a", "tries": 2},
        {"command": "a" * 20_000},
    ],
)
async def test_a_bad_verify_is_refused(autojump_clock, verify):
    async with host(**saying(True)[0]) as h:
        with pytest.raises(InvalidRequest, match="verif"):
            await h.me.spawn("task", verify=verify)


async def test_a_repeated_key_must_have_the_same_check(autojump_clock):
    async with host(**saying(True)[0]) as h:
        await h.me.spawn("task", idempotency_key="k")
        with pytest.raises(InvalidRequest):
            await h.me.spawn("task", idempotency_key="k", verify="check")


@pytest.mark.parametrize("is_allowed", [False, True])
async def test_a_model_names_only_listed_verifiers(autojump_clock, is_allowed):
    config = limits(allowVerifiers=["check"] * is_allowed)
    async with host(config=config, **saying(True)[0]) as h:
        offered = h.me.tool_schemas("mcp")[0]["inputSchema"]["properties"].get("verify")
        assert (offered and [*offered["properties"]]) == (
            ["name", "attempts"] if is_allowed else None
        )
        for verify in ("check", {"name": "check", "command": "", "attempts": None}):
            for more in ({}, {"tasks": ["a"]}):
                reply = await h.me.call_tool(
                    "sessions_spawn", {"task": "t", "verify": verify} | more
                )
                assert reply["status"] == ("accepted" if is_allowed else "forbidden")
        command = {"task": "t", "verify": {"command": "true"}}
        assert (await h.me.call_tool("sessions_spawn", command))["status"] == "forbidden"
        blank = {"task": "t", "verify": {"command": "", "name": ""}}
        assert (await h.me.call_tool("sessions_spawn", blank))["status"] == "accepted"


async def test_a_models_command_is_an_exec_call_approved_each_time(tmp_path):
    asked, tools = [], {"profile": "coding", "subagents": {"tools": {"ask": ["exec"]}}}
    command = "echo x >> runs; test $(wc -l < runs) = 2"

    def approve(request):
        asked.append((request.tool, request.arguments))
        return True

    options = {"config": working_in(tmp_path, tools), "approve": approve}
    async with host(**options) as h:
        reply = await h.me.call_tool(
            "sessions_spawn", {"task": "t", "verify": {"command": command}}
        )
        for settle_it in (h.me.deny, h.me.approve, h.me.approve):
            [question] = await test_acp.until(h.me.questions)
            assert question.arguments == {"command": command}
            await settle_it(question.id)
        waited = await h.me.call_tool("subagents", {"action": "wait", "target": reply["runId"]})
    assert waited["completed"][0]["verified"] and (tmp_path / "runs").read_text() == "x\nx\n"
    assert asked[0] == ("exec", {"command": command})


@needs_bubblewrap
async def test_a_command_for_a_tenant_is_sandboxed_or_refused(tmp_path):
    (tmp_path / "private").touch()
    config, verify = working_in(tmp_path), {"command": f"touch own; test ! -e {tmp_path}/private"}
    async with host(config=config) as h:
        acme = h.supervisor.requester(tenant="acme")
        assert (await (await acme.spawn("task", verify=verify)).wait()).verified
        assert list(tmp_path.rglob("acme/own"))
        config["agents"]["defaults"]["sandbox"] = {"mode": "off"}
        await h.supervisor.reload(config)
        with pytest.raises(Forbidden, match="needs a sandbox"):
            await acme.spawn("task", verify=verify)


@pytest.mark.parametrize("profile", ["coding", "minimal"])
async def test_a_lead_is_told_of_verifying_if_it_can(autojump_clock, profile):
    _, [request] = await lead("Done", config={"tools": {"profile": profile}})
    is_offered = "verify" in request.tools[0].parameters["properties"]
    assert ("verify.command" in request.system) == is_offered == (profile == "coding")


async def test_an_acp_agents_check_is_repeated_after_a_restart_and_its_work_is_not(tmp_path):
    config, checking = test_acp.config_for(tmp_path, test_acp.DONE), trio.Event()

    async def stall(outcome, context):
        checking.set()
        await trio.sleep_forever()

    state = {"state_dir": tmp_path / "state"}
    async with test_acp.hosting(config, verifiers={"check": stall}, **state) as h:
        run = await h.me.spawn("task", runtime="acp", verify="check")
        await checking.wait()
    options, seen = saying(True)
    async with test_acp.hosting(config, **options, **state) as h:
        assert (await (await h.supervisor.get_run(run.run_id)).wait()).verified
    assert seen == ["done"] and len(test_acp.prompts(tmp_path)) == 1
