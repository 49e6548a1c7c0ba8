"""Reads the docs, so that tests can run what they show."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def text_of(place):
    """A page such as `api.md`, or one of its `##` sections, such as `api.md#Testing your host`."""
    page, _, heading = str(place).partition("#")
    text = (DOCS / page).read_text(encoding="utf-8")
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text


def blocks(place, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text_of(place), re.DOTALL)


def block(place, language="python"):
    [code] = blocks(place, language)
    return code


def defined_in(place):
    """The names that its Python examples define."""
    names = {"__name__": __name__}
    for code in blocks(place):
        exec(code, names)
    return names
