import os

import psutil
import pytest

from tests.tools.desk import open_desk, until

FILES = {
    "a.py": "import os\nprint('Hello')\n",
    "notes.md": "\ufeffhello (there)\r\n",
    ".github/ci.yml": "",
    "src/b.py": "one\ntwo\nhello\nfour\nfive\n",
    "src/[id]/c.ts": "",
    "node_modules/d/e.py": "hello",
}


@pytest.fixture
def tree(workspace):
    for name, content in FILES.items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(content)
    return workspace


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ({"pattern": "*"}, ".github/ a.py node_modules/ notes.md src/"),
        ({"pattern": "**/*.py"}, "a.py src/b.py"),
        ({"pattern": "./**/*.{ts,yml}"}, ".github/ci.yml src/[id]/c.ts"),
        ({"pattern": "src/**"}, "src/[id]/ src/b.py src/[id]/c.ts"),
        ({"pattern": "src/[id]/*"}, "src/[id]/c.ts"),
        ({"pattern": "?.py", "path": "src"}, "src/b.py"),
        ({"pattern": "node_modules/**/*.py"}, "node_modules/d/e.py"),
        ({"pattern": "src/b.py"}, "src/b.py"),
        ({"pattern": "*.rs"}, "No matches."),
    ],
)
async def test_glob(tree, arguments, found):
    async with open_desk(workspace=tree) as desk:
        assert (await desk.ok("glob", **arguments)).split() == found.split()


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ({"pattern": "^hello"}, ["notes.md:1:hello (there)", "src/b.py:3:hello"]),
        ({"pattern": r"\)$", "glob": "*.md"}, ["notes.md:1:hello (there)"]),
        ({"pattern": "o (t", "literal": True}, ["notes.md:1:hello (there)"]),
        ({"pattern": "HELLO", "path": "a.py", "-i": True}, ["a.py:2:print('Hello')"]),
        (
            {"query": "hello", "include": "src/*", "context": 1},
            ["src/b.py-2-two", "src/b.py:3:hello", "src/b.py-4-four"],
        ),
        (
            {"pattern": "o", "limit": 1},
            ["a.py:1:import os", "[Stopped after 1 lines. Narrow the search, or raise limit.]"],
        ),
    ],
)
async def test_grep(tree, arguments, found):
    async with open_desk(workspace=tree) as desk:
        assert (await desk.ok("grep", **arguments)).splitlines() == found


async def test_grep_numbers_the_lines_of_a_big_file_and_shows_the_match_in_a_long_one(workspace):
    (workspace / "f").write_text("hay\n" * 100_000 + "x" * 9000 + "needle" + "x" * 9000)
    async with open_desk(workspace=workspace) as desk:
        text = await desk.ok("grep", pattern="needle")
    assert text == f"f:100001:…{'x' * 100}needle{'x' * 194}…"


async def test_bad_searches_say_what_to_change(tree, capfd):
    async with open_desk(workspace=tree) as desk:
        assert "set literal" in await desk.error("grep", pattern="print(")
        assert "No such file" in await desk.error("grep", pattern="a", path="missing")
        assert "too many alternatives" in await desk.error("glob", pattern="{a,b}" * 40)
    assert capfd.readouterr().err == ""


async def test_patterns_that_would_backtrack_for_ever_finish(workspace):
    (workspace / ("a" * 200)).write_text("a" * 5000 + "!")
    async with open_desk(workspace=workspace) as desk:
        assert await desk.ok("grep", pattern="^(a+)+$") == "No matches."
        assert await desk.ok("glob", pattern="**/" * 30 + "*a" * 30 + "b") == "No matches."


@pytest.mark.parametrize(
    "call", [("grep", {"pattern": "needle"}), ("read", {"path": "endless", "offset": 10**9})]
)
async def test_a_kill_stops_a_long_search(workspace, call):
    endless = workspace / "endless"
    endless.write_text("hay\n" * 10_000)
    os.truncate(endless, 2**40)  # sparse

    def is_open():
        return any(file.path == str(endless) for file in psutil.Process().open_files())

    async with open_desk(workspace=workspace) as desk:
        run = await desk.start(call)
        await until(is_open)
        await run.kill()
        await until(lambda: not is_open())
