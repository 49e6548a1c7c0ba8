"""The Python programs in the earlier releases' docs still run."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from subagents import open_supervisor
from subagents.testing import ScriptedModel, call
from tests.cli.conftest import shell  # noqa: F401
from tests.embedding.test_frameworks import respond as delegate_and_wait
from tests.release.examples import EXAMPLES, execute
from tests.support.chat import ChatServices, until
from tests.support.provider import Provider, Reply
from tests.test_public_surface import surface

pytestmark = pytest.mark.usefixtures("shell")


@pytest.fixture
def provider(monkeypatch):
    """It stands for OpenAI and Anthropic, and is the model of `subagents.json5`."""

    def respond(request):
        return " ".join(request.results) or " ".join(request.prompts).upper()

    with Provider(respond) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.removesuffix("/v1"))
        monkeypatch.setenv("OPENAI_API_KEY", "key-for-tests")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "key-for-tests")
        Path("subagents.json5").write_text(json.dumps(server.config()))
        yield server


@pytest.fixture
def printed_by(monkeypatch, capfd):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        execute(name)
        return capfd.readouterr().out

    return run


def python(code, *arguments, **options):
    return subprocess.check_output([sys.executable, "-c", code, *arguments], text=True, **options)


def test_the_first_releases_surface_is_all_there():
    pinned = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert not set(pinned) - set(surface())


@pytest.mark.parametrize("name", ["testing", "handoff", "function", "outage"])
def test_one_that_checks_itself(name):
    execute(name)


def test_a_model_of_ones_own(printed_by):
    assert printed_by("own-model") == "HELLO\n"


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("readme", "Status: success\nResult:\n> Order 17 shipped on Monday."),
        ("asyncio", "shipped\n"),
    ],
)
def test_a_host_with_a_tool(provider, printed_by, name, printed):
    provider.respond = lambda request: (
        " ".join(request.results) or Reply(calls=[("lookup", {"order_id": "17"})])
    )
    assert printed in printed_by(name)


def test_map_and_reduce(provider, printed_by):
    Path("tasks.txt").write_text("apples\npears\n")
    ranking = printed_by("map-reduce", "subagents.json5", "tasks.txt")
    assert all(word in ranking for word in ("RANK THESE", "APPLES", "PEARS"))
    assert printed_by("map-reduce", "subagents.json5", "tasks.txt") == ranking
    assert len(provider.requests) == 3


def test_an_approval_after_a_restart(provider, printed_by):
    provider.script(Reply(calls=[("refund", {"order_id": 17})]))
    assert printed_by("refund", "start", "Refund order 17") == ""
    question_id, text = printed_by("refund", "list", "all").split(" ", 1)
    assert text == 'refund {"order_id":17}\n'
    assert printed_by("refund", "approve", question_id) == "approved\nrefunding 17\n"


async def test_a_tool_and_an_approve_hook():
    page = execute("tool", "approve-hook")
    lookups = [call("lookup", order_id=number) for number in (17, 18)]
    model = ScriptedModel([*lookups, call("write", path="uv.lock", content="")], "Done.")
    options = {"tools": [page["lookup"]], "approve": page["approve"], "models": {"a/b": model}}
    async with open_supervisor(**options) as supervisor:
        await supervisor.requester().spawn("Check")
    found, missing, refused = (message.text for message in model.requests[1].messages[-3:])
    assert found == '{"for":"agent:main:main","state":"shipped"}'
    assert "no order 18" in missing and "leave the lock file" in refused


async def test_threads_and_a_channel_of_ones_own(capfd):
    page = execute("threads", "own-channel")
    models, channels = {"a/b": ScriptedModel("One", "Two")}, {"console": page["Console"]()}
    with ChatServices() as chat:
        async with open_supervisor(chat.config, models=models, channels=channels) as supervisor:
            await page["start"](supervisor, "C100")
            await until(lambda: "One" in chat.texts)
            event = {"channel": "C100", "thread_ts": chat.threads[0], "text": "Go on"}
            await page["on_slack_message"](supervisor, event)
            await supervisor.requester(route={"channel": "console"}).spawn("Check", thread=True)
    assert chat.texts == ["Sub-agent: migration", "One", "Two"]
    assert re.fullmatch(r"\w{32} 'One'\n", capfd.readouterr().out)


async def test_events_and_traces(capfd):
    page, exporter = execute("events", "traces"), InMemorySpanExporter()
    tracer_provider, opening = page["traced"](exporter, models={"a/b": ScriptedModel()})
    async with opening as supervisor:
        stream = supervisor.events()
        await supervisor.requester().spawn("Check")
    await page["watch"](stream)
    tracer_provider.shutdown()
    assert capfd.readouterr().out.split()[1::2] == ["queued", "running", "success"]
    assert [span.name for span in exporter.get_finished_spans()] == ["chat b", "invoke_agent main"]


def test_the_tenants_service(provider, monkeypatch):
    async def use(app):
        transport = httpx2.ASGITransport(app)
        async with (
            app.router.lifespan_context(app),
            httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http,
        ):
            job = await http.post("/jobs", content="hello", headers={"x-customer": "acme"})
            path = f"/jobs/{job.json()['id']}"
            return [await http.get(path, headers={"x-customer": c}) for c in ("acme", "bolt")]

    monkeypatch.setenv("SUBAGENTS_CONFIG", "subagents.json5")
    monkeypatch.setenv("ACME_LAB_KEY", "key-of-acme")
    own, others = asyncio.run(use(execute("tenant_service.py")["app"]))
    assert (own.json(), others.status_code) == ({"result": "HELLO"}, 404)
    assert provider.requests[0].headers["authorization"] == "Bearer key-of-acme"


@pytest.mark.slow
def test_the_tutorials_shop(shell):  # noqa: F811
    code = EXAMPLES["shop"].replace("trio.sleep(5)", "trio.sleep(float(sys.argv[2]))")
    assert python(code, "order-1", "0").startswith('charging\npacking\nSub-agent "order-1"')
    assert python(code, "order-1", "0") == ""

    slow = [sys.executable, "-uc", code, "order-2", "600"]
    with subprocess.Popen(slow, stdout=subprocess.PIPE, text=True) as crashing:
        printed = [crashing.stdout.readline(), crashing.stdout.readline()]
        crashing.kill()
    assert printed == ["charging\n", "packing\n"]
    resumed = python(code, "order-2", "0")
    assert resumed.startswith("packing\nSub-agent") and "Notes: Resumed after a restart" in resumed
    assert "Packed." in shell.call("log", "order-2", "--state-dir", "state").out

    asking = code.replace("@tool\n", "@tool(ask=True)\n")
    question_id = re.search(r"Question (\w+)", python(asking, "order-3", "0"))[1]
    assert shell.call("approve", question_id, "--state-dir", "state").code == 0
    assert python(asking, "order-3", "0").startswith("charging\npacking\nSub-agent")


@pytest.mark.slow
def test_the_job_service(provider):
    job = json.dumps({"job": "audit", "parts": ["one", "two"]}) + "\n"
    steer = json.dumps({"job": "audit", "part": 1, "steer": "more"}) + "\n"
    service = EXAMPLES["job_service.py"], "subagents.json5", "state", "report"
    assert python(*service, input=job) == "accepted\n"
    assert python(*service, input=job + steer) == "accepted\ntoo late\n"
    rows = [json.loads(line) for line in Path("report").read_text().splitlines()]
    results = sorted((row["part"], row["result"]) for row in rows)
    assert results == [("audit/0", "ONE"), ("audit/1", "TWO")]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai", "langchain"])
def test_a_frameworks_agent_as_the_parent(provider, monkeypatch, framework):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    provider.respond = delegate_and_wait
    Path("README.md").write_text("the kettle is on")
    printed = python(EXAMPLES[f"parent_{framework}.py"])
    assert printed.startswith("My sub-agent reports:") and "the kettle is on" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "first"),
    [("pydantic_ai", Reply(calls=[("lookup", {"order_id": 17})])), ("openai_agents", "A draft.")],
)
def test_a_frameworks_agent_as_a_child(provider, framework, first):
    provider.script(first, "The end.")
    printed = python(EXAMPLES[f"child_{framework}.py"])
    assert printed.startswith("success The end. Usage(input=20, output=10")
