"""What release 0.1.0 promised: its state opens, its surface stays, and its examples run."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cli.conftest import shell  # noqa: F401
from tests.cli.shell import write_config
from tests.release.make import EPOCH, STATE
from tests.support.provider import Provider, Reply
from tests.test_public_surface import surface

HERE = Path(__file__).parent
PAGE = (HERE / "examples.md").read_text()
EXAMPLES = dict(re.findall(r"## (\S+)\n\n```python\n(.*?)```", PAGE, re.DOTALL))


def test_the_releases_surface_is_all_there():
    assert not set((HERE / "public_surface.txt").read_text().splitlines()) - set(surface())


def test_a_lead_that_the_release_left_is_finished(shell, monkeypatch):  # noqa: F811
    def respond(request):
        if "sessions_spawn" not in request.tools:
            return " ".join(request.prompts).upper()
        if len(request.results) == 7:
            return Reply(calls=[("sessions_send", {"label": "idle", "message": "again"})])
        return f"Answer {len(request.prompts)}."

    real, shift = time.time, EPOCH + 60 - time.time()
    monkeypatch.setattr(time, "time", lambda: real() + shift)
    shutil.copytree(STATE, "state")
    with Provider(respond) as provider:
        config = write_config(provider.config())
        ended = shell.call("resume", "--state-dir=state", config, "--json")
    [answer] = ended.lines
    assert (ended.code, answer["result"], answer["turns"]) == (0, "Answer 2.", 6)
    assert [(child["label"], child["result"]) for child in answer["children"]] == [
        *((name, name.upper()) for name in ("idle", "ended", "unannounced", "live", "queued")),
        ("idle", "IDLE AGAIN"),
    ]

    children = [request for request in provider.requests if "sessions_spawn" not in request.tools]
    assert sorted((request.prompts, len(request.results)) for request in children) == [
        (["idle", "again"], 0),
        (["live"], 1),
        (["queued"], 0),
    ]
    last = provider.requests[-1]
    heard = " ".join([*last.results, *last.prompts])
    for result in ("ENDED", "UNANNOUNCED", "LIVE", "QUEUED", "IDLE AGAIN"):
        assert heard.count(result) == 1, result
    assert "nothing to resume" in shell.call("resume", "--state-dir=state").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "Status: success\nResult:\n> Order 17 shipped on Monday."),
        ("docs/asyncio.md", "shipped\n"),
        ("docs/models.md", "HELLO\n"),
        ("docs/api.md", ""),  # these two check themselves
        ("docs/writing-tasks.md", ""),
    ],
)
def test_an_example_of_the_release_runs(page, printed, tmp_path):
    def respond(request):
        return " ".join(request.results) or Reply(calls=[("lookup", {"order_id": "17"})])

    with Provider(respond, key="key-for-tests") as provider:
        if page == "README.md":
            url = provider.url.removesuffix("/v1")
            given = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": provider.key}
        else:
            given = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": provider.key}
        command = [sys.executable, "-c", EXAMPLES[page]]
        output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | given, text=True)
    assert printed in output
