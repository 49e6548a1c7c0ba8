"""Where commands keep their state."""

from pathlib import Path

import platformdirs


def state_root() -> Path:
    """The platform's place for this program's state. `run` and `delegate` use `runs/` in it."""
    return platformdirs.user_state_path("subagents")
