"""The peers' virtual environments, which are made once and kept in the user's cache folder."""

import hashlib
import importlib.metadata
import subprocess
import sys
import venv
from pathlib import Path

import platformdirs

REQUIREMENTS = {
    "autogen": ("autogen-agentchat==0.7.5", "autogen-ext[openai]==0.7.5"),
    "langchain": (
        "langchain==1.7.1",
        "langchain-openai==1.8.11",
        "langgraph==1.3.6",
        "langgraph-checkpoint-sqlite==3.1.2",
    ),
    "on-postgres": (
        "dbos==3.9.0",
        "langchain==1.7.1",
        "langgraph==1.3.6",
        "langgraph-checkpoint-postgres==3.2.0",
        "langgraph-checkpoint-sqlite==3.1.2",
        "psycopg[binary,pool]",
    ),
    "openai-agents": ("openai-agents==0.28.0",),
    "pydantic-ai": ("pydantic-ai-slim[openai]==2.82.0",),
}
DEFAULT_HOME = platformdirs.user_cache_path("trio-subagents") / "peers"


def python_for(name: str, home: Path) -> Path:
    """The interpreter of this peer's environment, installing it first if need be."""
    requirements = (*REQUIREMENTS[name], "psutil")
    digest = hashlib.sha256(repr((sys.version, requirements)).encode()).hexdigest()
    folder = home.absolute() / f"{name}-{digest[:8]}"
    python, complete = folder / "bin" / "python", folder / "complete"
    if not complete.exists():
        print(f"Installing {name} into {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, *requirements], check=True)
        complete.touch()
    return python


def versions_in(python: Path) -> dict[str, str]:
    """Every package in an environment, since only the peer's own are pinned."""
    folders = [str(folder) for folder in python.parent.parent.glob("lib/*/site-packages")]
    found = importlib.metadata.distributions(path=folders)
    return dict(sorted((package.name.lower(), package.version) for package in found))
