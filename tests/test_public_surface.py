"""Programs keep working: all that is public is one line of public_surface.txt.

A line there never changes or goes. After adding to the surface, run this file to add the new lines.
"""

import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import Protocol

import attrs
import msgspec
import trio

import subagents
from subagents.cli import build_app
from subagents.client.handles.spawn_options import SpawnKeywords
from subagents.client.session_tools import schemas as session_tools
from subagents.config.schema import Document
from subagents.server.routes.api import Api
from subagents.server.routes.metrics import Metrics

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = [
    "subagents",
    *(f"subagents.{m}" for m in ("aio", "events", "models", "server", "sync", "testing")),
]
MIRRORS = ("subagents.aio.", "subagents.sync.")
MADE_BY_THE_RUNTIME = ("Supervisor", "Requester", "Run", "Group", "EventStream", "Job")


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def members(cls):
    for name, member in inspect.getmembers(cls):
        ours = any(name in vars(base) for base in cls.__mro__ if "subagents" in base.__module__)
        if ours and not name.startswith("_"):
            yield name, member


def parameters(name, function):
    positions = iter(range(99))
    for p in inspect.signature(function).parameters.values():
        if p.name != "self":
            place = f" at {next(positions)}" if p.kind <= p.VAR_POSITIONAL else ""
            simple = isinstance(p.default, int | float | str | tuple | None)
            default = "" if p.default is p.empty else f"={p.default!r}" if simple else "=..."
            yield f"{name}({p.name}{default}){place}"


def python_surface():
    for name, thing in public_objects():
        yield name
        if not inspect.isclass(thing):
            yield from parameters(name, thing) if inspect.isfunction(thing) else ()
        elif issubclass(thing, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value}" for member in thing)
        else:
            if issubclass(thing, Exception):
                yield f"{name} is a {thing.__base__.__name__}"
            is_data = issubclass(thing, msgspec.Struct) or attrs.has(thing)
            built = is_data or inspect.isfunction(vars(thing).get("__init__"))
            is_protocol = getattr(thing, "_is_protocol", False)
            if built and not is_protocol and thing.__name__ not in MADE_BY_THE_RUNTIME:
                yield from parameters(name, thing)
            for key, member in members(thing):
                if inspect.isfunction(member):
                    yield f"{'async ' * inspect.iscoroutinefunction(member)}{name}.{key}"
                    yield from parameters(f"{name}.{key}", member)
                elif isinstance(member, property):
                    yield f"{name}.{key}"
    keywords = SpawnKeywords.__annotations__
    yield from (f"subagents.Requester.spawn({key}=None)" for key in keywords)


def config_keys(kind, path):
    for option in getattr(kind, "types", [kind]):
        for field in getattr(option, "fields", ()):
            yield f"config {path}{field.encode_name}"
            yield from config_keys(field.type, f"{path}{field.encode_name}.")
        if inner := getattr(option, "value_type", None) or getattr(option, "item_type", None):
            yield from config_keys(inner, f"{path}*.")


async def routes():
    async with subagents.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        found = [*Api(supervisor._backend, nursery).routes(), Metrics().route(supervisor._backend)]
    # The dashboard's own routes change with its pages.
    return [f"route {r.method} {r.path}" for r in found if not r.path.startswith("/dashboard/")]


def surface():
    yield from python_surface()
    # The same block appears in several places, and is pinned once.
    repeats = re.compile(r"agents\.(list\.\*|entries\.\*|defaults)\.subagents\.|agents\.list\.\*\.")
    keys = config_keys(msgspec.inspect.type_info(Document), "")
    yield from (key for key in keys if not repeats.search(key))
    for name in session_tools.TOOLS:
        yield f"tool {name}"
        for key, value in session_tools.schema(name).parameters["properties"].items():
            yield f"tool {name}({key})"
            yield from (f"tool {name}({key}={choice})" for choice in value.get("enum", ()))
    app = build_app()
    defaults = app.default_parameter
    for command in (name for name in app if not name.startswith("-")):
        for argument in app[command].assemble_argument_collection(default_parameter=defaults):
            yield from (f"command {command} {flag}" for flag in argument.names if flag != "*")
    yield from trio.run(routes)


def test_the_surface_is_as_pinned():
    pinned, actual = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - actual, "this breaks programs"
    assert not actual - pinned, "run tests/test_public_surface.py to pin what is new"


def test_there_are_few_top_level_names():
    assert len(subagents.__all__) <= 40


def test_python_and_the_tool_take_the_same_options():
    keywords = SpawnKeywords.__annotations__
    hosts_alone = {"priority", "start_at", "on_limit", "retries", "row", "metadata"}
    shared = [name for name in keywords if name not in hosts_alone]
    assert ["task", *shared] == list(session_tools.SpawnOptions.__struct_fields__)


def documented_things():
    """Each public class, function, method and property, with the names that it must explain."""
    for name, thing in public_objects():
        if inspect.isfunction(thing):
            is_mirror = name.startswith(MIRRORS)  # it refers to trio's, for the arguments
            yield name, thing, [f"subagents.{thing.__name__}"] if is_mirror else arguments_of(thing)
        elif inspect.isclass(thing):
            yield name, thing, fields_of(thing)
            for key, member in members(thing):
                if inspect.isfunction(member):
                    yield f"{name}.{key}", member, arguments_of(member)
                elif isinstance(member, property):
                    yield f"{name}.{key}", member, []


def arguments_of(function):
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    return ["task", *SpawnKeywords.__annotations__] if function.__name__ == "spawn" else names


def fields_of(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    names = list(vars(cls).get("__annotations__", ()))
    has_own_init = inspect.isfunction(vars(cls).get("__init__")) and Protocol not in cls.__bases__
    if has_own_init and cls.__name__ not in MADE_BY_THE_RUNTIME:
        names += arguments_of(cls.__init__)
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def explained_in(docstring):
    """The names in backticks, and those that begin an entry such as `a, b: What they are`."""
    entries = re.findall(r"^ +(\w+(?:, \w+)*): ", docstring, re.MULTILINE)
    return {*re.findall(r"`([\w.]+)`", docstring), *", ".join(entries).split(", ")}


def test_each_docstring_explains_every_argument_and_field_and_what_cancelling_does():
    lacking = []
    for name, thing, parts in documented_things():
        docstring = inspect.cleandoc(thing.__doc__ or "")
        if not docstring:
            lacking.append(f"{name}: a docstring")
        lacking += [f"{name}: {part}" for part in parts if part not in explained_in(docstring)]
        if inspect.iscoroutinefunction(thing) and "cancel" not in docstring.lower():
            lacking.append(f"{name}: what cancelling does")
    assert not lacking, "\n".join(lacking)


def test_importing_loads_nothing_heavy():
    script = "import sys, subagents; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"openai", "anthropic", "httpx2", "pydantic", "jsonschema", "genai_prices", "rich"}
    assert not loaded & {*heavy, "asyncio", "mcp", "starlette", "ray", "mistralrs", "opentelemetry"}


if __name__ == "__main__":
    known = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))
