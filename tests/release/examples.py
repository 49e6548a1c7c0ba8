"""Reads examples.md."""

import re
from pathlib import Path

_PAGE = Path(__file__).with_suffix(".md").read_text(encoding="utf-8")
_BLOCKS = re.findall(r"^## (\S+) \(.*?\)\n\n```(\w+)\n(.*?)```", _PAGE, re.DOTALL | re.MULTILINE)
EXAMPLES = {name: text for name, _, text in _BLOCKS}
CONFIGS = [name for name, language, _ in _BLOCKS if language == "json5"]


def execute(*names):
    """Run Python examples in this process, and give what they define."""
    defined = {"__name__": __name__}
    for name in names:
        exec(EXAMPLES[name], defined)
    return defined
