"""Keeps a reply small enough to reach a client's model whole.

Clients cut the middle out of a long reply, and the model would never know what it had missed. So
we cut it ourselves, and say how to get the rest. Sizes are bytes of JSON, as clients count them.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import msgspec

from subagents.domain.announce import MAX_RESULT_CHARS, Announce, quote
from subagents.domain.text import head_and_tail

Reply = dict[str, Any]

MAX_ANNOUNCES = 20

_MORE_ANNOUNCES = {"moreAnnounces": "More are pending. They come with your next call."}
_PAGE_HINT = 'For the rest of a result, call subagents, action "result", with its nextOffset.'
_MORE_ENDED = " More have ended: wait for those that are pending."
_SHORTEST_PAGE = 200
_QUOTED_RESULT = re.compile(r"\A(>.*\n)+(\[Cut from .*\n)?")
# The lists that can lose rows, each with the end that matters least.
_LISTS = {"messages": 0, "sessions": -1, "recent": -1, "active": -1, "questions": -1}


def fit_reply(reply: Reply, offset: int, limit: int) -> list[str]:
    """Cut the reply, whose results start at `offset`. Returns the ids of the runs that left it."""
    limit -= _size(_MORE_ANNOUNCES)
    if _size(reply) <= limit:
        return []
    left_out = _fit_results(reply, offset, limit)
    _cut_texts(reply, reply.get("agents", ()), "description", limit)
    for key, least in _LISTS.items():
        while len(reply.get(key, ())) > 1 and _size(reply) > limit:
            reply["truncated"] = True
            del reply[key][least]
    _cut_texts(reply, reply.get("messages", ()), "content", limit)
    return left_out


def add_announces(reply: Reply, pending: list[Announce], limit: int) -> list[str]:
    """Add as many as there is room for, the oldest first. Returns their ids."""
    room = limit - _size(reply | _MORE_ANNOUNCES | {"announces": []})
    rows: list[Reply] = []
    for announce in pending[:MAX_ANNOUNCES]:
        row = _row(announce, announce.text)
        if _size(row) >= room:
            # One that can't fit any reply goes alone, with a short one, or it would never go.
            if rows or room < limit // 2:
                break
            row = _shortened(announce, room)
        rows.append(row)
        room -= _size(row) + 1
    if rows:
        reply["announces"] = rows
    if len(rows) < len(pending):
        reply |= _MORE_ANNOUNCES
    return [row["id"] for row in rows]


def _fit_results(reply: Reply, offset: int, limit: int) -> list[str]:
    key = "reply" if "reply" in reply else "result"
    rows = [row for row in reply.get("completed", [reply]) if isinstance(row.get(key), str)]
    if not rows:
        return []
    for row in rows:
        row.pop("output", None)  # the result says the same
    whole = [dict(row) for row in rows]

    def size_with(chars: int) -> int:
        for row, original in zip(rows, whole, strict=False):
            text = original[key]
            row.pop("totalChars", None)
            row.pop("nextOffset", None)
            row |= {k: original[k] for k in ("totalChars", "nextOffset") if k in original}
            row[key] = text[:chars]
            if chars < len(text):
                row.setdefault("totalChars", offset + len(text))
                row["nextOffset"] = offset + chars
        return _size(reply)

    reply["note"] = _PAGE_HINT
    left_out: list[str] = []
    while len(rows) > 1 and size_with(_SHORTEST_PAGE) > limit:
        reply["completed"].remove(row := rows.pop())
        reply["note"] = _PAGE_HINT + _MORE_ENDED
        reply["pending"].insert(0, row["runId"])
        left_out.append(row["runId"])
    size_with(_most(max(len(row[key]) for row in whole), size_with, limit))
    if not left_out and not any("nextOffset" in row for row in rows):
        del reply["note"]
    return left_out


def _cut_texts(reply: Reply, rows: list[Reply], key: str, limit: int) -> None:
    texts = [(row, row[key]) for row in rows if key in row]
    if not texts or _size(reply) <= limit:
        return

    def size_with(chars: int) -> int:
        for row, text in texts:
            row[key] = head_and_tail(text, chars)
        return _size(reply)

    reply["truncated"] = True
    size_with(_most(limit, size_with, limit))


def _shortened(announce: Announce, room: int) -> Reply:
    """Only a run's result can be read again, so any other announce stays whole."""
    if announce.kind != "result":
        return _row(announce, announce.text)
    head, _, body = announce.text.partition("\nResult:\n")
    tail = head_and_tail(_QUOTED_RESULT.sub("", body), room // 8)

    def row_with(chars: int) -> Reply:
        rest = (
            f"[Cut from {len(announce.result):,} characters. For the rest, call subagents with "
            f'action "result", target "{announce.run_id}" and offset {chars}.]\n'
        ) * (chars < len(announce.result))
        return _row(announce, f"{head}\nResult:\n{quote(announce.result[:chars])}\n{rest}{tail}")

    return row_with(_most(MAX_RESULT_CHARS, lambda chars: _size(row_with(chars)), room))


def _row(announce: Announce, text: str) -> Reply:
    return {"id": announce.id, "text": text}


def _most(at_most: int, size_with: Callable[[int], int], limit: int) -> int:
    """The most characters that keep within the limit, but at least one, so that paging ends."""
    return max(1, bisect_right(range(1, at_most + 1), limit, key=size_with))


def _size(value: object) -> int:
    return len(msgspec.json.encode(value))
