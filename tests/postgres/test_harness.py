"""The failover harness finds nothing, and does find a missing fence."""

import json
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pgbouncer")]


def torment(*options):
    command = [sys.executable, "-m", "benchmarks.postgres.failover", *options]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    return (
        done.returncode,
        report["activity"],
        {k for k, found in report["faults"].items() if found},
    )


def test_each_fault_breaks_nothing():
    code, activity, broken = torment("--faults=10")
    assert (code, broken) == (0, set())
    assert activity["runs resumed"]
    assert activity["epochs with writes"] > 5


def test_without_the_fence_a_stale_write_is_seen():
    code, _, broken = torment(
        "--faults=4", "--lease=6", "--no-fence", "--only", "lease ended early"
    )
    assert code == 1
    assert "epochs with a stale owner's write" in broken
