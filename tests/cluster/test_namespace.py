import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.cluster import ROOT, NoNamespace, isolated

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_every_other_test_here_passes_on_a_real_cluster(tmp_path):
    if not (find_spec("ray") and shutil.which("bwrap")):
        pytest.skip("needs the extra `ray`, and bubblewrap")
    report = tmp_path / "report.xml"
    options = [f"--junitxml={report}", f"--basetemp={tmp_path / 'inner'}", "-pno:cacheprovider"]
    try:
        command = isolated(sys.executable, "-m", "pytest", "-n0", HERE, *options)
    except NoNamespace as why:
        pytest.skip(str(why))
    inner = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert inner.returncode == 0, inner.stdout + inner.stderr

    cases = list(ElementTree.parse(report).iter("testcase"))
    assert [case.get("name") for case in cases if case.find("skipped") is not None] == []
    sources = [path.read_text() for path in HERE.glob("test_*.py") if path != Path(__file__)]
    written = re.findall(r"def (test_\w+)", "".join(sources))
    assert {case.get("name").partition("[")[0] for case in cases} == set(written)
    assert any(case.get("name").endswith("[ray]") for case in cases)
