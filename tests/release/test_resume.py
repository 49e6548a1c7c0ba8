"""`subagents resume` finishes the commands that were killed on an earlier release."""

import time

import pytest

from tests.cli.conftest import shell  # noqa: F401
from tests.cli.shell import write_config
from tests.release.archives import EPOCH, clock_from, flags_for, unpack
from tests.release.make import API_OF
from tests.support.provider import CHAT, Provider, Reply


def respond(request):
    if "sessions_spawn" not in request.tools:
        return " ".join(request.prompts).upper()
    if len(request.results) == 7:
        return Reply(calls=[("sessions_send", {"label": "idle", "message": "again"})])
    return f"Answer {len(request.prompts)}."


@pytest.fixture
def resume(shell, tmp_path, request, monkeypatch):  # noqa: F811
    """Resumes an archive's command. Gives the lines that it prints, and the model's requests."""

    def resume(name):
        monkeypatch.setattr(time, "time", clock_from(EPOCH + 60))
        where, api = flags_for(unpack(name, tmp_path, request)), API_OF[name.rpartition("-")[0]]
        with Provider(respond) as provider:
            config = write_config(provider.config(api=api))
            ended = shell.call("resume", *where, config, "--json")
        assert ended.code == 0, ended
        assert "nothing to resume" in shell.call("resume", *where).err
        (live,) = [each for each in provider.requests if each.prompts == ["live"]]
        assert len(live.results) == 1
        assert api == CHAT or "Hmm." in live.text  # its stored reasoning is sent back
        return ended.lines, provider.requests

    return resume


@pytest.mark.parametrize(
    "left_by",
    ["0.1.0-sqlite", "0.2.0-sqlite", pytest.param("0.2.0-postgres", marks=pytest.mark.slow)],
)
def test_a_lead_is_finished(resume, left_by):
    [answer], requests = resume(f"delegate-{left_by}")
    assert (answer["result"], answer["turns"]) == ("Answer 2.", 6)
    assert [(child["label"], child["result"]) for child in answer["children"]] == [
        *((name, name.upper()) for name in ("idle", "ended", "unannounced", "live", "queued")),
        ("idle", "IDLE AGAIN"),
    ]
    children = [request.prompts for request in requests if "sessions_spawn" not in request.tools]
    assert sorted(children) == [["idle", "again"], ["live"], ["queued"]]
    heard = " ".join([*requests[-1].results, *requests[-1].prompts])
    for result in ("ENDED", "UNANNOUNCED", "LIVE", "QUEUED", "IDLE AGAIN"):
        assert heard.count(result) == 1, result


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_a_run_for_each_line_is_finished_and_then_ranked(resume, database):
    lines, requests = resume(f"each-0.2.0-{database}")
    *members, ranking = [line["result"] for line in lines if line.get("kind") != "group"]
    assert members == ["ENDED", "LIVE", "QUEUED"]
    assert all(word in ranking for word in (*members, "RANK THEM"))
    assert len(requests) == 3
