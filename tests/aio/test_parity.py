"""The asyncio and sync APIs are the trio API, at run time and to a type checker."""

import inspect
import re
import subprocess
import sys

import pytest

import subagents
from subagents import aio, sync

PROTOCOLS = {"__aiter__", "__anext__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def shape(member):
    if isinstance(member, property):
        return "property", shape(member.fget)
    signature = str(inspect.signature(member))
    signature = re.sub(
        r"subagents\.(aio\.handles|client\.handles\.(run|group|supervisor))\.", "", signature
    )
    return inspect.iscoroutinefunction(member), signature


def surface(kind):
    return {
        name: shape(member)
        for name, member in inspect.getmembers(kind)
        if not name.startswith("_") or name in PROTOCOLS
    }


HANDLES = ["Supervisor", "Requester", "Run", "Group"]


@pytest.mark.parametrize("name", [*HANDLES, "EventStream"])
def test_each_handle_has_the_same_members_with_the_same_signatures(name):
    assert surface(getattr(aio, name)) == surface(getattr(subagents, name))


@pytest.mark.parametrize("name", HANDLES)
def test_each_sync_handle_has_them_too_and_none_is_async(name):
    blocking = {
        key: (kind if kind == "property" else False, signature)
        for key, (kind, signature) in surface(getattr(subagents, name)).items()
    }
    assert surface(getattr(sync, name)) == blocking


@pytest.mark.parametrize("name", ["open_supervisor", "connect"])
@pytest.mark.parametrize("package", [aio, sync])
def test_opening_takes_the_same_arguments(package, name):
    ours, trios = (inspect.signature(getattr(each, name)) for each in (package, subagents))
    assert ours.parameters == trios.parameters


TYPED = """
from typing import Any, assert_type
from subagents import Outcome, aio, events

async def main() -> None:
    async with aio.open_supervisor() as supervisor:
        me = assert_type(supervisor.requester("main"), aio.Requester)
        run = assert_type(await me.spawn("Check", label="a"), aio.Run)
        assert_type(await run.send("More"), aio.Run)
        assert_type(await run.wait(), Outcome)
        assert_type(await me.wait([run]), list[Outcome])
        assert_type(await supervisor.thread_message({}, "More"), aio.Run | None)
        assert_type(await supervisor.suspend(), None)
        assert_type(me.tool_schemas("mcp"), list[dict[str, Any]])
        async for event in assert_type(supervisor.events(text=False), aio.EventStream):
            assert_type(event, events.Event)
        await me.spawn("Check", lable="a")  # type: ignore[call-arg]
        await run.steer(3)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_a_type_checker_sees_asyncio_handles_and_their_arguments(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "host.py").write_text(TYPED)
    # Only our own types matter here, and the SDKs' take most of a minute to read.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = true\nfollow_imports = skip\n"
        "[mypy-subagents.*,trio.*,msgspec.*,attr.*,attrs.*]\nfollow_imports = silent\n"
    )
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "host.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout
