import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.crash import records
from benchmarks.crash.ledger import Ledger

ROOT = Path(__file__).parents[2]


def crash(*arguments):
    command = [sys.executable, "-m", "benchmarks.crash", "--json", "--runs=100", *arguments]
    ended = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=False)
    report = json.loads(ended.stdout)
    broken = {name for name, cases in report["faults"].items() if cases}
    return ended.returncode, broken, report["activity"]


def test_a_host_that_is_killed_under_load_loses_nothing():
    code, broken, activity = crash("--kills=3")
    assert (code, broken) == (0, set())
    assert activity["kills"] >= 3
    assert activity["runs accepted"] >= 100
    assert activity["runs resumed"] > 0
    assert activity["members"] > activity["dependents accepted"] > 0
    assert activity["steers acknowledged"] > 0
    assert activity["idempotent calls repeated"] > 0
    assert activity["questions settled"] > activity["approved calls made"] > 0


def test_a_broken_guarantee_is_caught():
    code, broken, _ = crash("--kills=1", "--sabotage=misroute")
    assert (code, broken) == (1, {"announces misrouted"})


ENDED = records.Ended("t", "run", "success", "first", ())
ANNOUNCED = records.Announced("t", "run", "me", {"desk": 1})
SAW = records.Saw("t", ["<steer>"])
STORED = records.Stored("t", None)
DECIDING = records.Deciding("t/0/2", "approve")
REFUND = records.Effect("refund", "t/0/2")
TOLD = records.Told("t/0/3", "<answer>")
GROUP_ANNOUNCED = records.GroupAnnounced("g", "group", "text")
GROUP_STORED = records.GroupStored("g", ["success"])
DEPENDENT_STORED = records.DependentStored("g")
MEMBER_ASKED = records.MemberAsked("g", "0", "session")
CLEAN = [
    records.GroupAccepted("g", "group", 1),
    records.DependentAccepted("g", "dependent"),
    MEMBER_ASKED,
    records.DependentAsked("g", ["success"]),
    GROUP_ANNOUNCED,
    GROUP_STORED,
    DEPENDENT_STORED,
    records.Asked("t", "me", {"desk": 1}),
    records.Accepted("t", "run"),
    records.Steered("t", "<steer>"),
    records.Effect("charge", "t/0/0"),
    records.Effect("look_up", "t/0/1"),
    records.Questioned("t/0/2", "first"),
    DECIDING,
    REFUND,
    records.Settled("t/0/3", "<answer>"),
    TOLD,
    SAW,
    ENDED,
    ANNOUNCED,
    STORED,
]


@pytest.mark.parametrize(
    ("without", "added", "fault"),
    [
        ([], [ENDED, ANNOUNCED, SAW, records.Effect("look_up", "t/0/1")], None),
        ([SAW, ENDED], [records.Ended("t", "run", "killed", "", ('missed "<steer>"',))], None),
        ([STORED], [], "accepted runs lost"),
        ([], [records.Ended("t", "run", "success", "second", ())], "runs with two outcomes"),
        ([], [records.Announced("t", "new id", "me", {"desk": 1})], "runs with two outcomes"),
        ([ANNOUNCED], [], "announces missing"),
        ([], [records.Announced("t", "run", "you", {"desk": 1})], "announces misrouted"),
        ([], [records.Announced("t", "run", "me", {"desk": 2})], "announces misrouted"),
        ([SAW], [], "acknowledged steers lost"),
        ([], [records.Saw("t", [])], "acknowledged steers lost"),
        ([], [records.Saw("t", ["<steer>", "<steer>"])], "acknowledged steers lost"),
        ([], [records.Effect("charge", "t/0/0")], "non-idempotent calls repeated"),
        ([DECIDING], [DECIDING], "calls run unapproved"),
        ([], [REFUND], "approved calls repeated"),
        ([TOLD], [], "acknowledged answers lost"),
        ([TOLD], [records.Told("t/0/3", "Nobody answered")], "acknowledged answers lost"),
        ([], [records.Settled("t/0/3", "<answer>")], "acknowledged answers lost"),
        ([], [records.Stored("t", "model error")], "runs failed by an outage"),
        ([GROUP_STORED], [], "groups with members lost or doubled"),
        ([], [records.GroupAccepted("g", "other", 1)], "groups with members lost or doubled"),
        ([GROUP_ANNOUNCED], [], "groups without exactly one announce"),
        ([], [records.GroupAnnounced("g", "group", "new")], "groups without exactly one announce"),
        ([], [MEMBER_ASKED], "dependents started early"),
        ([], [records.DependentAsked("g", [])], "dependents started early"),
        ([DEPENDENT_STORED], [], "dependents left behind"),
    ],
)
def test_the_ledger_names_each_fault_and_allows_harmless_repeats(without, added, fault):
    ledger = Ledger()
    for record in [*(record for record in CLEAN if record not in without), *added]:
        ledger.add(record)
    assert [name for name, cases in ledger.faults().items() if cases] == [fault] * bool(fault)
