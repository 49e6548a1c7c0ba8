import shutil

import pytest

from tests.support.desk import open_desk
from tests.tools.files.test_git_controls import shell
from tests.tools.shell.sandbox.test_sandbox import needs_bubblewrap, sandboxed

SECRET = "made-up-4827"
PRIVATE_KEY = f"-----BEGIN EC PRIVATE KEY-----\n{SECRET}\n"
HIDDEN = {
    **dict.fromkeys((".env", "app/.env.local", "deploy/prod.env", ".envrc", ".netrc"), SECRET),
    **dict.fromkeys((".ssh/work", ".aws/credentials", ".config/gh/hosts.yml"), SECRET),
    **dict.fromkeys((".docker/config.json", ".git-credentials", "keys/id_ed25519"), SECRET),
    **dict.fromkeys((".env.swp", "..env.swp", "app/#.env#", ".azure/accessTokens.json"), SECRET),
    "tls/server.pem": PRIVATE_KEY,
    "service-account.json": PRIVATE_KEY,
    ".npmrc": f"//registry.invalid/:_authToken={SECRET}\n",
}
SHOWN = {
    **dict.fromkeys((".env.example", "app/.env.local.sample", "keys/id_ed25519.pub"), "open"),
    **dict.fromkeys(("environment.py", "venvs/.env/pyvenv.cfg", ".docker/Dockerfile"), "open"),
    "tls/ca.pem": "-----BEGIN CERTIFICATE-----\nopen\n",
    "app/.npmrc": "//open.invalid/:_authToken=${NPM_TOKEN}\n",
}


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def lay_out_links(workspace):
    """Returns the names, all of which lead to a secret."""
    lay_out(workspace, {".env": SECRET, "shared/values": SECRET, "dotfiles/ssh/work": SECRET})
    (workspace / "alias").symlink_to(".env")
    (workspace / "twin").hardlink_to(workspace / ".env")
    (workspace / ".ssh").symlink_to("dotfiles/ssh")
    (workspace / "app").mkdir()
    (workspace / "app/.env").symlink_to("../shared/values")
    return ["alias", "twin", "app/.env", "shared/values", ".ssh/work", "dotfiles/ssh/work"]


async def test_no_file_tool_reaches_a_credential_file(workspace):
    lay_out(workspace, HIDDEN | SHOWN)
    async with open_desk(workspace=workspace) as desk:
        for path in HIDDEN:
            results = await desk.batch(
                ("read", {"path": path}),
                ("grep", {"pattern": ".", "path": path}),
                ("edit", {"path": path, "old_text": "made-up", "new_text": "x"}),
                ("write", {"path": path, "content": "x", "discard_unread": True}),
            )
            assert all("hold credentials" in result.text for result in results), path
        listed = await desk.ok("glob", pattern="**", include_ignored=True)
        found = await desk.ok("grep", pattern=".", include_ignored=True, files_only=True)
        await desk.error("write", path=".ssh/authorized_keys", content="x")
    assert {name for name in listed.split() if not name.endswith("/")} == set(SHOWN)
    assert set(found.split()) == set(SHOWN)


async def test_a_link_to_or_from_a_credential_file_is_hidden_too(workspace):
    names = lay_out_links(workspace)
    async with open_desk(workspace=workspace) as desk:
        for name in names:
            assert "hold credentials" in await desk.error("read", path=name)
        assert await desk.ok("grep", pattern=SECRET) == "No matches."


async def test_a_spawn_cannot_reach_credentials_by_working_among_them(workspace):
    lay_out(workspace, HIDDEN)
    async with open_desk(workspace=workspace) as desk:
        [result] = await desk.results(await desk.start(("read", {"path": "work"}), cwd=".ssh"))
    assert "hold credentials" in result.text


async def test_an_attachment_can_have_any_name(workspace):
    def read_it(request):
        return [("read", {"path": request.system.splitlines()[-1]})]

    async with open_desk({"tools": {"deny": ["glob", "grep"]}}, workspace=workspace) as desk:
        run = await desk.start_turns([read_it], attachments=[{"name": "a.env", "content": "A=1"}])
        assert [result.text for result in await desk.results(run)] == ["A=1"]


@pytest.mark.parametrize("tool", ["read", pytest.param("exec", marks=needs_bubblewrap)])
async def test_read_paths_show_only_the_credentials_that_they_name(workspace, tmp_path, tool):
    lay_out(workspace, HIDDEN | {".ssh/other": SECRET})
    lay_out(tmp_path, {"skill/.env": SECRET})
    config = sandboxed() if tool == "exec" else {"agents": {"defaults": {}}}
    named = [".env", ".aws", ".ssh/work", "app", "../skill"]
    config["agents"]["defaults"]["readPaths"] = [str(workspace / name) for name in named]
    expected = dict.fromkeys((".env", ".aws/credentials", ".ssh/work"), True)
    expected |= dict.fromkeys((".ssh/other", "app/.env.local", "../skill/.env"), False)
    async with open_desk(config, workspace=workspace) as desk:
        for path, is_shown in expected.items():
            arguments = {"command": f"cat {path}"} if tool == "exec" else {"path": path}
            assert (SECRET in (await desk.call(tool, **arguments)).text) == is_shown, path


@needs_bubblewrap
async def test_a_sandbox_can_neither_read_nor_change_credential_files(workspace):
    lay_out(workspace, HIDDEN | SHOWN)
    async with open_desk(sandboxed(), workspace=workspace) as desk:
        await desk.call("exec", command=f"rm -f {' '.join(HIDDEN)}; echo x > .env; mv .docker d")
        assert SECRET not in (await desk.call("exec", command="grep -r made-up .")).text
        assert (await desk.ok("exec", command=f"cat {' '.join(SHOWN)}")).count("open") == len(SHOWN)
    assert {name: (workspace / name).read_text() for name in HIDDEN} == HIDDEN


@needs_bubblewrap
async def test_a_sandbox_cannot_read_credentials_by_another_name(workspace):
    names = lay_out_links(workspace)
    async with open_desk(sandboxed(), workspace=workspace) as desk:
        assert SECRET not in await desk.error("exec", command=f"cat {' '.join(names)}")


@needs_bubblewrap
@pytest.mark.skipif(not shutil.which("git"), reason="needs Git")
async def test_git_in_a_sandbox_passes_over_a_hidden_file(workspace):
    lay_out(workspace, {".env": SECRET, "a": "a"})
    async with open_desk(sandboxed(), workspace=workspace) as desk:
        assert await desk.ok("exec", command="git init -q && git add -A && git ls-files") == "a\n"


@needs_bubblewrap
@pytest.mark.skipif(not shutil.which("git"), reason="needs Git")
@pytest.mark.parametrize(
    "setting",
    [f"remote.origin.url https://me:{SECRET}@git.invalid/r", f"http.extraHeader 'Token: {SECRET}'"],
)
async def test_a_token_in_gits_config_is_hidden_and_git_still_works(workspace, setting):
    shell(workspace, f"git init -q && git config user.name Pat && git config {setting}")
    config = workspace / ".git/config"
    config.write_text(f"outside-any-section = 1\n{config.read_text()}")
    async with open_desk(sandboxed(), workspace=workspace) as desk:
        assert "hold credentials" in await desk.error("read", path=".git/config")
        shown = await desk.ok(
            "exec", command="cat .git/config && git status && git config user.name"
        )
        await desk.error("exec", command="git config core.fsmonitor x || mv .git moved")
    assert SECRET not in shown and shown.endswith("Pat\n")
