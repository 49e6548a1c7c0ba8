"""The web app and the script in docs/deploying.md."""

import subprocess
import sys

import httpx2
import pytest

from tests.server.browser import free_port, listening
from tests.support.manual import blocks


@pytest.mark.slow
def test_web_workers_and_a_script_share_one_store(tmp_path, monkeypatch):
    app, script = blocks("deploying.md")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "web.py").write_text(app)
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "web:app", "--workers", "2", "--port", str(port)]
    http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
    with listening(command, port), http:
        run_id = http.post("/jobs", params={"task": "Hello"}).json()
        assert http.get(f"/jobs/{run_id}").json() == "Done."
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Done.\n"
