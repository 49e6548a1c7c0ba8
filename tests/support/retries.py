import pytest


@pytest.fixture
def quick_retries(monkeypatch):
    """For a test on real sockets or threads that counts a model's tries, and times none."""
    monkeypatch.setattr("subagents.child.router._FIRST_RETRY_SECONDS", 0.01)
