"""A worktree waits for room on a really full disk: a small one, in a namespace of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trio
import trio.testing

from tests.release.archives import git, make_repo
from tests.support.host import host

_MODULE = "tests.workplaces.test_full_scratch"
_PRIVATE_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]


async def fill_and_free(root, bytes_left):
    scratch = root / "state/subagents.scratch"
    scratch.mkdir(parents=True, mode=0o700)
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "tmpfs", scratch]
    subprocess.run(mount, check=True)
    (scratch / "filler").write_bytes(bytes((4 << 20) - bytes_left))
    config = {"agents": {"defaults": {"workspace": str(root / "repo")}}}
    async with host("done", config=config, state_dir=root / "state") as h:
        run = await h.me.spawn("task", worktree=True)
        await trio.sleep(1)
        print((await run.info()).status, len(h.model.requests))
        (scratch / "filler").unlink()
        print((await run.wait()).error)


@pytest.mark.slow
@pytest.mark.parametrize("bytes_left", [0, 16_000, 500_000])
def test_a_worktree_waits_for_room(bytes_left, tmp_path):
    if not (shutil.which("git") and shutil.which("unshare")):
        pytest.skip("git or unshare is not installed")
    if subprocess.run([*_PRIVATE_MOUNTS, "true"]).returncode:
        pytest.skip("this user can't make a mount namespace")
    make_repo(repo := tmp_path / "repo")
    (repo / "large.bin").write_bytes(os.urandom(1_000_000))
    git(repo, "add", ".")
    git(repo, "commit", "-qm", "Second")
    command = [*_PRIVATE_MOUNTS, sys.executable, "-m", _MODULE, tmp_path, str(bytes_left)]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert printed.splitlines() == ["running 0", "None"]


if __name__ == "__main__":
    clock = trio.testing.MockClock(autojump_threshold=0)
    trio.run(fill_and_free, Path(sys.argv[1]), int(sys.argv[2]), clock=clock)
