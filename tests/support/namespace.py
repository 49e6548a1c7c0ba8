"""Running other makers' programs where they can reach nothing but loopback."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from tests.support.cluster import ISOLATION_MARK, ROOT, NoNamespace, isolated


def run_offline(module, *arguments, needs):
    """Run a module in a namespace, with a clean environment and a fresh home. It must succeed."""
    if missing := [program for program in needs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")
    with tempfile.TemporaryDirectory() as home:
        clean = ("env", "-i", f"PATH={os.environ['PATH']}", f"HOME={home}", "LANG=C.UTF-8")
        try:
            command = isolated(
                *clean, f"{ISOLATION_MARK}=1", sys.executable, "-m", module, *arguments
            )
        except NoNamespace as why:
            pytest.skip(str(why))
        ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended
