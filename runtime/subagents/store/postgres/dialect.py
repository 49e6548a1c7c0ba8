"""The few forms in the shared statements that PostgreSQL spells another way."""

import re

_REWRITES = [
    # SQLite's hints to its planner. A `+` rules out an index, and so does its rewrite.
    (r" INDEXED BY \w+", ""),
    (r"\bCROSS JOIN\b", "JOIN"),
    (r"\+(requester|tenant)\b", r"(\1 || '')"),
    # A row that takes the next number.
    (r"\bVALUES \(NULL,", "VALUES (DEFAULT,"),
    (r"\bCAST\(([^()]+) AS BLOB\)", r"bytes_of(\1)"),
    (r"\bjson_each\(\?\)", "json_array_elements_text(CAST(? AS json))"),
]


def translate(statement: str) -> tuple[str, list[str | int]]:
    """The statement with `$1`, `$2` and so on, and the name or the index of each one's value."""
    for pattern, replacement in _REWRITES:
        statement = re.sub(pattern, replacement, statement)
    keys: list[str | int] = []

    def number(match: re.Match[str]) -> str:
        if match[0].startswith("'"):
            return match[0]
        if (key := match[1] or len(keys)) not in keys:
            keys.append(key)
        return f"${keys.index(key) + 1}"

    return re.sub(r"'[^']*'|\?|:(\w+)", number, statement), keys
