"""A real llama.cpp server with the tiny model: three protocols, as someone else wrote them."""

import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import pytest

from subagents.policy.models import TINY_MODEL

TEMPLATE = Path(__file__).with_name("llama_template.jinja")
CONTEXT_TOKENS = 2048
# Found on import, as a test may have moved the home folder by the time that it's needed.
_CACHE = platformdirs.user_cache_path("trio-subagents-tests")


def tiny_folder():
    """The tiny model's files, downloaded on first use."""
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "tokenizer*.json", "model.safetensors"]
    return Path(snapshot_download(TINY_MODEL.partition("/")[2], allow_patterns=patterns))


@contextmanager
def llama_server(scratch):
    """Yield the server's base URL. Skips the test if `llama-server` isn't on the PATH."""
    program = shutil.which("llama-server") or pytest.skip("llama.cpp's llama-server is not on PATH")
    command = [program, "--model", _tiny_gguf(), "--host", "127.0.0.1", "--port", "0", "--offline"]
    command += ["--jinja", "--chat-template-file", TEMPLATE, "--ctx-size", str(CONTEXT_TOKENS)]
    command += ["--parallel", "1", "--threads", "1"]
    log = scratch / "llama.log"
    with log.open("wb") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            deadline = time.monotonic() + 120
            while not (ready := re.search(rb"is listening on (http://\S+)", log.read_bytes())):
                alive = process.poll() is None and time.monotonic() < deadline
                assert alive, log.read_text(errors="replace")[-2000:]
                time.sleep(0.05)
            yield ready[1].decode() + "/v1"
        finally:
            process.kill()


def _tiny_gguf():
    cached = _CACHE / "tiny-q8.gguf"
    if not cached.exists():
        from tests.support.llama_gguf import convert

        _CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = cached.with_suffix(f".{os.getpid()}")
        convert(tiny_folder(), unfinished)
        unfinished.replace(cached)
    return cached
