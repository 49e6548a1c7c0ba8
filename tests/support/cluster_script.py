"""A model and tools that work in any process: the task is the script, and files are the signals."""

import json
import os
from contextlib import asynccontextmanager
from hashlib import sha256
from pathlib import Path

import psutil
import trio

from subagents import Forbidden, ToolContext, ToolOutput, open_supervisor, tool
from subagents.domain.failures import Failure
from subagents.domain.transcript import Image, ToolResult, UserTurn
from subagents.models.protocol import ModelError
from subagents.testing import ScriptedModel, call

PATIENCE = 60


def script(*steps):
    """A task. Each step is (tool, arguments); then the reply lists what the child was told."""
    return json.dumps(steps, default=str)


def heard(outcome):
    """The tool results and steers that a successful run saw, in order."""
    assert outcome.status == "success", outcome
    return json.loads(outcome.result)


def follow_script(request):
    task, *rest = request.messages
    steps, _ = json.JSONDecoder().raw_decode(task.text)
    done = sum(isinstance(message, ToolResult) for message in rest)
    if done < len(steps):
        name, arguments = steps[done]
        return call(name, **arguments)
    return json.dumps([m.text for m in rest if isinstance(m, ToolResult | UserTurn)])


def be_rate_limited(request):
    return ModelError("slow down", Failure.RATE_LIMIT, retry_after=600)


def note(path, line):
    with Path(path).open("a") as file:
        file.write(f"{line}\n")


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


@tool
async def record(path: str, context: ToolContext) -> str:
    """Leaves one line for each time that it runs."""
    note(path, context.run_id)
    return "recorded"


@tool
async def pid() -> str:
    return str(os.getpid())


@tool
def attached(context: ToolContext) -> dict[str, str]:
    files = context.attachments.iterdir()
    return {str(path): sha256(path.read_bytes()).hexdigest() for path in files}


@tool
def large(size: int) -> ToolOutput:
    return ToolOutput("large", (Image("image/png", b"x" * size),))


async def wait_at(gate: str) -> str:
    """Notes its process in `entered`, waits for `open`, and notes it in `left` in any case."""
    note(Path(gate, "entered"), os.getpid())
    try:
        while not Path(gate, "open").exists():
            await trio.sleep(0.1)
    finally:
        note(Path(gate, "left"), os.getpid())
    return "passed"


@tool
async def nest() -> str:
    async with open_supervisor(models={"test/inner": ScriptedModel()}) as inner:
        try:
            await inner.requester().spawn("Go deeper", model="test/inner")
        except Forbidden as refusal:
            return str(refusal)
    return "spawned"


wait_again = tool(wait_at, name="wait_again", idempotent=True)

TOOLS = [record, pid, attached, large, nest, tool(wait_at), wait_again]
MODELS = {"test/script": ScriptedModel(follow_script), "test/busy": ScriptedModel(be_rate_limited)}


class Gate:
    """The test's side of `wait_at`."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.step = ("wait_at", {"gate": folder})
        self.idempotent_step = ("wait_again", {"gate": folder})

    @property
    def entered(self):
        return [int(line) for line in lines(self.folder / "entered")]

    @property
    def left(self):
        return [int(line) for line in lines(self.folder / "left")]

    async def reached(self, times=1):
        await until(lambda: len(self.entered) >= times)

    def open(self):
        (self.folder / "open").touch()


def command_step(path):
    """Runs for long, two processes below the worker, and writes the lower one's id to `path`."""
    return ("exec", {"command": f"sleep 600 & echo $! >> {path}; wait"})


async def until(condition):
    with trio.fail_after(PATIENCE):
        while not condition():
            await trio.sleep(0.02)


def is_gone(process_id):
    try:
        return psutil.Process(int(process_id)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def config_for(workspace, ray):
    """With `ray` as the config's `cluster.ray`, or None to run locally."""
    return {
        "agents": {
            "defaults": {
                "model": "test/script",
                "models": {"test/busy": {"fallbacks": ["test/script"]}},
                "workspace": str(workspace),
                "subagents": {"maxConcurrent": 200, "allowAgents": ["*"]},
            },
            "entries": {"main": {}, "boxed": {"sandbox": {"mode": "all"}}},
        },
        "tools": {"profile": "coding", "subagents": {"tools": {"alsoAllow": ["sessions_list"]}}},
        "cluster": {"ray": ray},
    }


@asynccontextmanager
async def open_scripted(folder, ray, *, tools=(), **options):
    """A supervisor with its workspace in `folder`, and its config file and state inside that."""
    config = folder / "subagents.json5"
    config.write_text(json.dumps(config_for(folder, ray)))
    async with open_supervisor(
        config, state_dir=folder / "state", tools=[*TOOLS, *tools], models=MODELS, **options
    ) as supervisor:
        yield supervisor
