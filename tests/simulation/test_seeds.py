import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from benchmarks.simulation import __main__ as command
from benchmarks.simulation.generator import history_of
from benchmarks.simulation.history import Crash
from benchmarks.simulation.runner import simulate
from subagents.store.operations.steers import AddSteer


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 10))]
)
def test_a_history_breaks_no_rule(seed):
    assert simulate(history_of(seed)).violation is None


@pytest.mark.slow
def test_a_seed_gives_the_same_report_in_any_process():
    seed = next(s for s in count() if any(type(step) is Crash for step in history_of(s).steps))

    def report(hash_seed):
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "benchmarks.simulation",
                f"--seed={seed}",
                "--seeds=1",
                "--json",
            ],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            check=True,
        )
        return json.loads(done.stdout)

    first = report("1")
    assert first == report("2")
    assert first["crashes"] > 0


@pytest.mark.slow
def test_a_failure_is_shrunk_and_can_be_replayed(monkeypatch, capsys):
    monkeypatch.setattr(AddSteer, "apply", lambda self, transaction: True)  # it stores nothing
    seed = next(s for s in range(20) if simulate(history_of(s)).violation)
    monkeypatch.setattr(sys, "argv", ["simulation", f"--seed={seed}", "--seeds=1", "--json"])
    assert command.main() == 1
    output = capsys.readouterr()
    assert json.loads(output.out)["violations"] == 1
    assert 2 <= output.err.count("),\n") <= 6
    assert f"python -m benchmarks.simulation --seed {seed} --seeds 1" in output.err
