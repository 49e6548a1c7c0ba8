import json
import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import trio

from subagents import Forbidden, InvalidRequest, open_supervisor, tool
from subagents.models import Failure, ModelError
from subagents.testing import ScriptedModel, call
from tests.support.desk import CODING, open_desk, until
from tests.support.provider import Provider, Reply
from tests.tools.shell.sandbox.test_sandbox import ROOT, needs_bubblewrap, sandboxed

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
ASKING = {"tools": {"profile": "coding", "ask": ["glob"]}}
ASK = [("glob", {"pattern": "*"})]


def git(folder, *arguments):
    settings = ["-c", "user.name=T", "-c", "user.email=t@example.com"]
    settings += ["-c", "protocol.file.allow=always"]
    return subprocess.check_output(["git", "-C", folder, *settings, *arguments], text=True).strip()


@pytest.fixture
def repo(workspace, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    (workspace / "src").mkdir()
    for name, text in {"a": "a\n", "src/b": "b\n", ".gitignore": "build/\n"}.items():
        (workspace / name).write_text(text)
    for command in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "First"]):
        git(workspace, *command)
    git(workspace, "config", "user.name", "T")
    git(workspace, "config", "user.email", "t@example.com")
    return workspace


def sh(command):
    return [("exec", {"command": command})]


def write(path, content="new\n"):
    return [("write", {"path": path, "content": content})]


def worktrees(repo):
    return git(repo, "worktree", "list").splitlines()[1:]


def branches(repo):
    return git(repo, "branch", "--format=%(refname:short)", "--list", "subagents/*").split()


def checkout(repo):
    files = [path for path in repo.rglob("*") if ".git" not in path.relative_to(repo).parts[:1]]
    files += [repo / ".git/index", repo / ".git/HEAD", repo / ".git/config"]
    return {path: path.read_bytes() for path in files if path.is_file()}


async def outcome_of(desk, *turns, **options):
    return await (await desk.start_turns(turns, worktree=True, **options)).wait()


def assert_saved(repo, outcome, status):
    assert (outcome.status, outcome.changed_files) == (status, ("made",)), outcome
    assert git(repo, "show", f"{outcome.branch}:made") == "work"
    assert worktrees(repo) == []


@pytest.mark.parametrize("config", [CODING, pytest.param(sandboxed(), marks=needs_bubblewrap)])
async def test_changes_go_to_a_branch_and_the_checkout_is_untouched(repo, tmp_path, config):
    (repo / "a").write_text("staged\n")
    git(repo, "add", "a")
    (repo / "untracked").write_text("mine\n")
    before, heard = checkout(repo), []
    options = {"workspace": repo, "state_dir": tmp_path / "state", "on_announce": heard.append}
    async with open_desk(config, **options) as desk:
        look = sh("cat a; rm src/b; mkdir build; touch build/x.pyc 'n w'; git status -s")
        turns = [look, write(".git/config", "")]
        run = await desk.start_turns(turns, worktree=True, label="Fix: the bug!")
        looked, refused = await desk.results(run)
        outcome = await run.wait()
    assert "uncommitted changes" in run.warnings[0]
    assert looked.text == 'a\n D src/b\n?? "n w"\n' and refused.is_error
    assert outcome.branch == f"subagents/fix-the-bug-{run.run_id[:8]}"
    assert outcome.changed_files == heard[0].changed_files == ("n w", "src/b")
    assert outcome.notes == ()
    assert f"Branch: {outcome.branch}\nChanged files: n w, src/b\n" in heard[0].text
    assert git(repo, "log", "--format=%s", outcome.branch).splitlines() == [
        "Fix: the bug!",
        "First",
    ]
    assert checkout(repo) == before and worktrees(repo) == []
    assert not list((tmp_path / "state").glob("*/*"))


async def test_with_no_change_there_is_no_branch_and_the_users_own_worktree_stays(repo, tmp_path):
    git(repo, "worktree", "add", "-q", tmp_path / "unplugged")
    shutil.rmtree(tmp_path / "unplugged")
    async with open_desk(CODING, workspace=repo) as desk:
        outcome = await outcome_of(desk, write("f"), sh("rm f"))
    assert (outcome.branch, outcome.changed_files, outcome.notes) == (None, (), ())
    assert branches(repo) == [] and len(worktrees(repo)) == 1


@pytest.mark.slow
async def test_fifty_children_at_once_make_branches_that_merge(repo):
    config = {"agents": {"defaults": {"subagents": {"maxConcurrent": 50}}}}
    async with open_desk(config, workspace=repo) as desk:
        runs = [await desk.start_turns([write(f"f{n}")], worktree=True) for n in range(50)]
        outcomes = [await run.wait() for run in runs]
    assert [(o.changed_files, o.notes) for o in outcomes] == [((f"f{n}",), ()) for n in range(50)]
    git(repo, "merge", "-q", "-m", "All", *(outcome.branch for outcome in outcomes))
    assert len(list(repo.glob("f*"))) == 50 and worktrees(repo) == []


@pytest.fixture
def git_gate(tmp_path, monkeypatch):
    """While this file exists, committing hangs, having made the file `stuck`."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").write_text(f"""#!/bin/sh
        case "$*" in *" diff-files "*)
            while [ -e {tmp_path}/gate ]; do touch {tmp_path}/stuck; sleep 0.02; done
        esac
        exec {shutil.which("git")} "$@" """)
    (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    (gate := tmp_path / "gate").touch()
    yield gate
    gate.unlink(missing_ok=True)


@pytest.mark.parametrize("state", ["running", "parked"])
async def test_a_kill_does_not_wait_for_git_and_its_outcome_does(repo, tmp_path, git_gate, state):
    last = ASK if state == "parked" else sh(f"touch {tmp_path}/busy; sleep 60")
    async with open_desk(ASKING, workspace=repo) as desk:
        run = await desk.start_turns([sh("echo work > made"), last], worktree=True)
        await until(desk.supervisor.questions if state == "parked" else (tmp_path / "busy").exists)
        with trio.fail_after(30):
            assert await run.kill()
            await until((tmp_path / "stuck").exists)
            assert not await run.kill()
        assert (await run.info()).detail == "committing its worktree"
        with trio.move_on_after(0.2) as giving_up:
            await run.send("This waits for the ending, and can be cancelled meanwhile.")
        assert giving_up.cancelled_caught
        git_gate.unlink()
        assert_saved(repo, await run.wait(), "killed")
        assert await desk.supervisor.questions() == []
        assert (await outcome_of(desk)).status == "success"


@pytest.mark.slow
async def test_a_run_that_times_out_or_resists_still_has_its_branch(repo, monkeypatch):
    monkeypatch.setattr("subagents.supervisor.runs.GRACE_SECONDS", 0.1)
    began, release = trio.Event(), trio.Event()

    @tool
    async def resist():
        began.set()
        with trio.CancelScope(shield=True):
            await release.wait()

    async with open_desk(CODING, workspace=repo, tools=[resist]) as desk:
        turns = [write("made", "work"), [("resist", {})]]
        run = await desk.start_turns(turns, worktree=True)
        await began.wait()
        await run.kill()
        assert_saved(repo, await run.wait(), "killed")
        release.set()
        turns = [write("made", "work"), sh("sleep 60")]
        assert_saved(repo, await outcome_of(desk, *turns, run_timeout_seconds=2), "timeout")


async def test_a_wait_keeps_even_ignored_files(repo):
    async with open_desk(ASKING, workspace=repo) as desk:
        turns = [sh("mkdir build; echo work > build/x"), ASK, sh("cp build/x made")]
        run = await desk.start_turns(turns, worktree=True)
        await until(desk.supervisor.questions)
        await desk.supervisor.approve((await desk.supervisor.questions())[0].id)
        assert_saved(repo, await run.wait(), "success")


@pytest.mark.parametrize("branch_is", ["kept", "deleted"])
async def test_a_continued_run_has_its_work_back(repo, branch_is):
    async with open_desk(CODING, workspace=repo) as desk:
        turns = [write("one")]
        first = await (run := await desk.start_turns(turns, worktree=True)).wait()
        if branch_is == "deleted":
            git(repo, "branch", "-D", first.branch)
        turns += [[], sh("cp one two")]
        second = await (await run.send("More")).wait()
        turns.append([])
        third = await (await run.send("Thanks")).wait()
    assert first.branch == second.branch == third.branch
    assert second.changed_files == third.changed_files == ("one", "two")
    assert len({request.system for request in desk.model.requests}) == 1


async def test_a_branch_that_the_user_has_checked_out_is_left_alone(repo):
    async with open_desk(CODING, workspace=repo) as desk:
        first = await (run := await desk.start_turns([write("one")], worktree=True)).wait()
        git(repo, "switch", "-q", first.branch)
        before = checkout(repo)
        second = await (await run.send("More")).wait()
    assert second.status == "failure" and str(repo) in second.error
    assert second.branch == first.branch and checkout(repo) == before


async def host_until_killed(repo, state, turns):
    async with open_desk(CODING, workspace=repo, state_dir=state) as desk:
        await desk.start_turns(turns, worktree=True)


@pytest.mark.slow
@pytest.mark.parametrize("then", ["resumed", "killed in the queue", "caught committing"])
async def test_work_survives_a_crash(repo, tmp_path, git_gate, then):
    state, turns = tmp_path / "state", [sh("echo work > made")]
    if then != "caught committing":
        turns.append(sh(f"touch {tmp_path}/stuck; sleep 60"))
    arguments = (str(repo), str(state), turns)
    code = f"from {__name__} import *; trio.run(host_until_killed, *{arguments!r})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as host:
        try:
            await until((tmp_path / "stuck").exists)
        finally:
            host.kill()
    git_gate.unlink()
    scripts = {"Task 0": [*turns, *[sh("sleep 60")] * (then == "killed in the queue")]}
    async with open_desk(CODING, workspace=repo, state_dir=state, scripts=scripts) as desk:
        run = await desk.supervisor.requester().find("last")
        if then == "killed in the queue":
            await run.kill()
        assert_saved(repo, await run.wait(), "killed" if "killed" in then else "success")
    assert then != "caught committing" or not desk.model.requests


@pytest.mark.parametrize("then", ["approved", "killed"])
@pytest.mark.parametrize("is_lost", [True, False])
async def test_work_that_stayed_on_another_machine_is_not_lost_in_silence(
    repo, tmp_path, then, is_lost
):
    def reply(request):
        last = request.messages[-1].text
        if last == "task" or "may be gone" in last:
            return call("write", path="made", content="work")
        asked = any(getattr(message, "name", "") == "glob" for message in request.messages)
        return "done" if asked else [call("glob", pattern="*"), call("glob", pattern="**")]

    config = ASKING | {"agents": {"defaults": {"workspace": str(repo)}}}
    options = {"state_dir": tmp_path / "state", "models": {"test/model": ScriptedModel(reply)}}
    async with open_supervisor(config, **options) as supervisor:
        run_id = (await supervisor.requester().spawn("task", worktree=True)).run_id
    if is_lost:
        shutil.rmtree(tmp_path / "state/subagents.scratch")
    if then == "approved":  # it parks again before its model can be told
        async with open_supervisor(config, **options) as supervisor:
            await supervisor.approve((await supervisor.questions())[0].id)
    async with open_supervisor(config, **options) as supervisor:
        run = await supervisor.get_run(run_id)
        [question, *_] = await supervisor.questions()
        await (run.kill() if then == "killed" else supervisor.approve(question.id))
        outcome = await run.wait()
    assert any("worktree was gone" in note for note in outcome.notes) == is_lost
    if then == "approved" or not is_lost:
        assert_saved(repo, outcome, "killed" if then == "killed" else "success")


async def test_without_a_state_directory_stopping_the_host_saves_the_work(repo):
    async with open_desk(ASKING, workspace=repo) as desk:
        await desk.start_turns([write("made", "work"), ASK], worktree=True)
        await until(desk.supervisor.questions)
        await desk.supervisor.suspend()
    assert git(repo, "show", f"{branches(repo)[0]}:made") == "work" and worktrees(repo) == []


@pytest.mark.parametrize(
    "command",
    [
        "git add .; git commit -qm Mine",
        "git switch -qc elsewhere; git add .; git commit -qm Mine",
        "git checkout -q --detach",
        "touch $(git rev-parse --git-dir)/index.lock",
        "rm -rf .git",
        "touch .git/$(git symbolic-ref HEAD).lock",
        "mkdir -p build/locked; touch build/locked/f; chmod -R a-w build",
    ],
)
async def test_whatever_a_child_does_with_git_its_files_are_on_the_branch(repo, command):
    async with open_desk(CODING, workspace=repo) as desk:
        assert_saved(repo, await outcome_of(desk, write("made", "work"), sh(command)), "success")


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("touch {repo}/.git/$(git symbolic-ref HEAD).lock", "be committed"),
        ("git init -q inner; touch inner/f", "inner is a repository"),
    ],
)
async def test_what_cannot_be_committed_is_kept_and_named(repo, tmp_path, command, why):
    options = {"workspace": repo, "state_dir": tmp_path / "state"}
    async with open_desk(CODING, **options) as desk:
        outcome = await outcome_of(desk, write("made", "work"), sh(command.format(repo=repo)))
    async with open_desk(CODING, **options):
        [kept] = (tmp_path / "state").glob("*/worktree-*")
    assert outcome.reason == "commit failed" and str(kept) in outcome.error and why in outcome.error
    assert (kept / "made").read_text() == "work" and outcome.changed_files == ("made",)


@needs_bubblewrap
async def test_a_sandbox_reads_the_git_directory_and_changes_only_its_folder(repo):
    state = repo / ".git/state"
    async with open_desk(sandboxed(), workspace=repo, state_dir=state) as desk:
        refused = [f"touch {repo}/.git/x", "touch ../a", "echo > ../.git/config", f"cat {repo}/a"]
        refused += [f"ls {state}/*.db", "touch ../.git/hooks/pre-commit", "mv ../.git ../moved"]
        turns = [*map(sh, refused), sh("echo more >> b; git status -s; git log --format=%s")]
        run = await desk.start_turns(turns, worktree=True, cwd="src")
        *refusals, looked = await desk.results(run)
        assert [each.text for each in refusals if not each.is_error] == []
        assert looked.text == " M b\nFirst\n"
        assert (await run.wait()).changed_files == ("src/b",)


async def test_a_read_path_in_the_checkout_is_read_only_in_the_worktree(repo):
    config = {"agents": {"defaults": {"readPaths": [str(repo / "src")]}}}
    async with open_desk(config, workspace=repo) as desk:
        [result] = await desk.results(await desk.start_turns([write("src/c")], worktree=True))
    assert "read-only" in result.text


async def test_a_base_ref_chooses_where_it_starts(repo):
    git(repo, "tag", "old")
    git(repo, "commit", "-q", "--allow-empty", "-m", "Second")
    async with open_desk(CODING, workspace=repo) as desk:
        outcome = await outcome_of(desk, write("f"), worktree_base_ref="old")
    assert git(repo, "rev-parse", f"{outcome.branch}~") == git(repo, "rev-parse", "old")


async def test_refusals_name_their_cause_and_leave_nothing(repo, tmp_path):
    (repo / "new").mkdir()
    for name in ("plain", "empty"):
        (tmp_path / name).mkdir()
    git(tmp_path / "empty", "init", "-q")
    async with open_desk(CODING, workspace=tmp_path) as desk:
        for options, why in (
            ({"cwd": "plain"}, "needs a Git repository"),
            ({"cwd": "empty"}, "needs a commit"),
            ({"cwd": "work/new"}, "not a folder in HEAD"),
            ({"cwd": "work", "worktree_base_ref": "nope"}, "is no commit"),
            ({"cwd": "work", "worktree_base_ref": "--all"}, "is no commit"),
            ({"worktree": False, "worktree_base_ref": "main"}, "needs worktree"),
        ):
            with pytest.raises(InvalidRequest, match=why):
                await desk.start(**{"worktree": True, **options})
        assert await desk.supervisor.runs() == []
    async with open_desk(CODING, workspace=repo / "src") as desk:
        with pytest.raises(Forbidden, match="the repository's root"):
            await desk.start(worktree=True)
    assert branches(repo) == worktrees(repo) == []


async def test_a_parent_model_asks_for_one_and_is_told_the_branch(repo):
    async with open_desk(workspace=repo, scripts={"t": [write("f")]}) as desk:
        me = desk.supervisor.requester()
        await me.call_tool("sessions_spawn", {"task": "t", "worktree": "true"})
        [row] = (await me.call_tool("subagents", {"action": "wait"}))["completed"]
    assert [row["branch"]] == branches(repo) and row["changedFiles"] == ["f"]


async def test_each_member_of_a_group_has_its_own_branch_even_if_the_group_is_killed(repo):
    scripts = {name: [write(name), ASK] for name in ("x", "y")}
    async with open_desk(ASKING, workspace=repo, scripts=scripts) as desk:
        me = desk.supervisor.requester()
        group = await me.spawn_many(["x", "y"], worktree=True)
        await until(lambda: len(desk.model.requests) == 4)
        await group.kill()
        [announce] = [each for each in await me.announcements() if each.kind == "group"]
        outcomes = await group.wait()
    assert [(o.status, o.changed_files) for o in outcomes] == [("killed", (n,)) for n in "xy"]
    assert all(outcome.branch in announce.text for outcome in outcomes) and worktrees(repo) == []


async def test_a_function_works_in_its_worktree_too(repo):
    async def make(job):
        (job.context.workspace / "made").write_text("work")
        raise RuntimeError("it broke")

    async with open_desk(workspace=repo, runtimes={"make": make}) as desk:
        assert_saved(repo, await outcome_of(desk, runtime="make"), "failure")


async def test_a_kill_at_any_moment_of_the_start_leaves_nothing(repo):
    config = {**CODING, "agents": {"defaults": {"subagents": {"maxConcurrent": 1}}}}
    async with open_desk(config, workspace=repo) as desk:
        for delay in (0, 0.005, 0.02, 0.05):
            runs = [await desk.start_turns([sh("sleep 60")], worktree=True) for _ in range(2)]
            await trio.sleep(delay)
            for run in reversed(runs):
                assert await run.kill()
                outcome = await run.wait()
                assert (outcome.branch, outcome.notes) == (None, ("Killed",))
    assert branches(repo) == worktrees(repo) == []


async def test_a_run_that_gives_up_on_its_model_as_a_row_has_its_branch(repo, autojump_clock):
    def reply(request):
        if len(request.messages) > 1:
            raise ModelError("slow down", Failure.RATE_LIMIT, retry_after=30)
        return call("write", path="made", content="work")

    config = {"agents": {"defaults": {"workspace": str(repo), "subagents": {"maxWaitMinutes": 1}}}}
    async with open_supervisor(config, models={"test/m": ScriptedModel(reply)}) as supervisor:
        run = await supervisor.requester().spawn("Go", worktree=True)
        assert_saved(repo, outcome := await run.wait(), "failure")
    assert "maxWaitMinutes" in outcome.error


@pytest.mark.slow
def test_the_run_command_prints_the_branch_of_a_small_first_request(repo, tmp_path):
    with Provider() as server:
        server.script(Reply(calls=[("write", {"path": "f", "content": ""})]), Reply("Done."))
        (config := tmp_path / "config.json").write_text(json.dumps(server.config("m")))
        flags = ["--worktree", "--cwd=src", f"--config={config}", f"--state-dir={tmp_path}/state"]
        command = [sys.executable, "-m", "subagents", "run", "Add f to the package", *flags]
        printed = subprocess.check_output(command, cwd=repo, text=True)
    assert f"> Done.\nBranch: {branches(repo)[0]}\nChanged files: src/f\nNotes: none" in printed
    assert server.requests[0].size < 4000


async def test_without_a_worktree_changed_files_are_those_of_the_file_tools(repo):
    edit = [("edit", {"path": str(repo / "src/../a"), "old_text": "a", "new_text": "b"})]
    failed = [("edit", {"path": "src/b", "old_text": "absent", "new_text": "b"})]
    async with open_desk(ASKING, workspace=repo) as desk:
        run = await desk.start_turns([write("./z"), edit, failed, sh("touch c"), ASK])
        await until(desk.supervisor.questions)
        await run.kill()
        outcome = await run.wait()
    assert (outcome.branch, outcome.changed_files) == (None, ("a", "z"))


async def test_only_a_child_with_file_or_shell_tools_is_told_where_and_when_it_is(repo):
    async with open_desk(workspace=repo) as desk:
        await desk.offered(cwd="src")
        created = (await desk.supervisor.runs())[0].created_at
        await desk.offered(tools=[])
    told, untold = (request.system for request in desk.model.requests)
    today = datetime.fromtimestamp(created, UTC).date()
    assert f"Workspace: {repo}/src. Date: {today}. Platform: " in told
    assert "Workspace" not in untold


@pytest.mark.parametrize(
    "setup", ["branch subagents", "config core.ignoreStat true", "sparse-checkout set other"]
)
async def test_no_change_is_lost_to_how_the_repository_is_set_up(repo, setup):
    (repo / "src/unchanged").touch()
    for command in ("add .", "commit -qm Second", setup):
        git(repo, *command.split())
    async with open_desk(CODING, workspace=repo) as desk:
        outcome = await outcome_of(desk, sh("mkdir -p new src; echo x | tee a new/c src/b"))
    assert (outcome.changed_files, outcome.notes) == (("a", "new/c", "src/b"), ())
    assert git(repo, "show", f"{outcome.branch}:src/b") == "x" and worktrees(repo) == []


async def test_a_child_is_told_its_read_paths(repo, tmp_path):
    config = {"agents": {"defaults": {"readPaths": [str(tmp_path / "venv")]}}}
    async with open_desk(config, workspace=repo) as desk:
        await desk.offered(worktree=True)
    assert f"You can also read, but not change: {tmp_path}/venv." in desk.model.requests[0].system


@pytest.mark.parametrize("key", ["user.name", "committer.name", "GIT_AUTHOR_NAME"])
async def test_work_is_committed_where_git_refuses_the_users_name(repo, monkeypatch, key):
    if key.isupper():
        monkeypatch.setenv(key, "")
    else:
        git(repo, "config", key, "" if key == "user.name" else "<>")
    async with open_desk(CODING, workspace=repo) as desk:
        outcome = await outcome_of(desk, write("made", "work"))
    assert_saved(repo, outcome, "success")
    assert "Sub-agent" in git(repo, "log", "-1", "--format=%an %cn", outcome.branch)
