"""Git's settings as text: reading them from `git config --null --list`, and writing a config."""

from collections.abc import Iterable

Setting = tuple[str, str]

# Who commits where the user has no identity, or where it must not be shown.
FALLBACK_IDENTITY = {"user.name": "Sub-agent", "user.email": "subagent@localhost"}


def parse_setting(entry: str) -> Setting:
    """A listed key and its value. A key with no value is true."""
    key, has_value, value = entry.partition("\n")
    return key, value if has_value else "true"


def config_text(settings: Iterable[Setting]) -> str:
    lines = []
    for key, value in settings:
        if "." not in key:  # Git lists a key that is outside any section, but never uses it
            continue
        section, *subsection, name = key.split(".")
        header = f'{section} "{escaped(".".join(subsection))}"' if subsection else section
        lines.append(f'[{header}]\n\t{name} = "{escaped(value)}"\n')
    return "".join(lines)


def escaped(text: str) -> str:
    """As Git reads it between double quotes."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
