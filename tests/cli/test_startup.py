import os
import resource
import signal
import subprocess
import sys

import pytest

from tests.cli.shell import finish, read_until

TIMING_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


def imports_of(ended):
    return {line.split()[-1] for line in ended.err.splitlines()}


def test_help_loads_neither_trio_nor_the_runtime(shell):
    imported = imports_of(shell.run("--help", env=os.environ | TIMING_IMPORTS))
    assert "cyclopts" in imported
    assert not imported & {"trio", "subagents.client", "subagents.store"}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("module", ["cyclopts.exceptions", "trio._core._run", "hypercorn.config"])
def test_a_signal_during_the_imports_prints_no_traceback(shell, module, number):
    process = shell.start("serve", "--port=0", env=os.environ | TIMING_IMPORTS)
    read_until(process.stderr.fileno(), f" {module}\n")
    process.send_signal(number)
    ended = finish(process)
    assert "subagents: stopped" in ended.err
    assert "Traceback" not in ended.err


def test_a_command_raises_its_soft_limit_on_open_files():
    script = (
        "import resource; from subagents.cli import main; main(['--version']); "
        "print(*resource.getrlimit(resource.RLIMIT_NOFILE))"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", script],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200)),
    )
    assert said.split()[-2:] == [b"200", b"200"]


@pytest.mark.parametrize("before", [[], ["list"], ["list", "--state-dir"], ["result"]])
def test_a_misplaced_database_url_is_not_shown(shell, before):
    refusal = shell.call(*before, "postgresql://me:s3cret@127.0.0.1/db?password=s3cret").refusal
    assert "postgresql://..." in refusal
    assert "s3cret" not in refusal
