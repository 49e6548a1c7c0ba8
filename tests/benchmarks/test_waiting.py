import pytest

from benchmarks import plan
from benchmarks.ours.__main__ import WORKLOADS
from benchmarks.report import markdown
from benchmarks.results import Results


def table_of(name, figures):
    results = Results({}, {})
    results.add(name, 40, plan.OURS_DURABLE, figures)
    return markdown(results).split("## ")[2]


@pytest.mark.parametrize("name", ["outage", "rate-limit"])
@pytest.mark.slow
async def test_runs_ride_out_ninety_minutes_with_few_requests(name, tmp_path):
    figures = await WORKLOADS[name](40, tmp_path)
    assert 90 <= figures["requests"] < 200
    assert figures["healthy_delay_seconds"] == 0
    assert "| - |" not in table_of(name, figures)


@pytest.mark.slow
async def test_the_approvals_workload_gives_every_figure_of_its_table(tmp_path):
    assert "| - |" not in table_of("approvals", await WORKLOADS["approvals"](40, tmp_path))
