import pytest

from tests.cli.shell import Shell
from tests.support.provider import Provider
from tests.support.retries import quick_retries  # noqa: F401


@pytest.fixture
def shell(tmp_path, monkeypatch, capfd):
    """The working directory is an empty folder, and no process outlives the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))  # where macOS keeps state
    with Shell(capfd) as shell:
        yield shell


@pytest.fixture
def provider():
    """It answers each task with the task, in capitals."""
    with Provider(lambda request: request.prompts[0].upper()) as server:
        yield server
