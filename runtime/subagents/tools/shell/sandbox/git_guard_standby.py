"""Has a sandboxed command's `GitGuard` do its check even if the host is killed first.

A shell waits on a pipe from the host, and starts Python only if that pipe closes.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from subagents.forks import keep_from_forks
from subagents.tools.shell.processes import host_python
from subagents.tools.shell.sandbox.git_guard import GitGuard

_FOLDER_OF_PACKAGE = Path(__file__).parents[4]
_PROGRAM = """
import pickle, sys
sys.path += sys.argv[2:]
pickle.load(open(int(sys.argv[1]), "rb")).disarm()
"""


@contextmanager
def standing_by(guard: GitGuard, workspace: Path) -> Iterator[None]:
    """Leave it once the host has done the check itself."""
    if not (python := host_python()):
        yield
        return
    # The check runs in no sandbox, so it imports nothing that the command may have added.
    folders = [p for p in map(os.path.realpath, sys.path) if not Path(p).is_relative_to(workspace)]
    with tempfile.TemporaryFile() as state:
        pickle.dump(guard, state)
        state.seek(0)
        check = [python, "-I", "-c", _PROGRAM, str(state.fileno())]
        waiter = subprocess.Popen(
            ["/bin/sh", "-c", 'read _ || exec "$@"', "-", *check, _FOLDER_OF_PACKAGE, *folders],
            cwd="/",
            env={"PATH": os.environ.get("PATH", os.defpath)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[state.fileno()],
            start_new_session=True,
        )
    with waiter:
        assert waiter.stdin
        keep_from_forks(waiter.stdin.fileno())
        try:
            yield
        finally:
            waiter.kill()
