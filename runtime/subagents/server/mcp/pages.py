"""Keeps a reply small enough to reach a client's model whole.

Clients cut the middle out of a long reply, and the model would never know what it had missed. So
we cut it ourselves, and say how to get the rest. Sizes are bytes of JSON, as clients count them.

The default limit suits Codex, which cuts at about 12,000 bytes.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from subagents.client.session_tools.schemas import ToolReply
from subagents.domain.announce import MAX_RESULT_CHARS, Announce, quote
from subagents.domain.text import head_and_tail

MAX_ANNOUNCES = 20

_MORE_ANNOUNCES = {"moreAnnounces": "More are pending. They come with your next call."}
_PAGE_HINT = 'For the rest of a result, call subagents, action "result", with its nextOffset.'
_MORE_ENDED = " More have ended: wait for those that are pending."
_QUESTION_HINT = "A question that is cut here comes whole among the announces."
_GOES_ON = "\n[It goes on in the reply to your next call. Any tool will do.]"
_SHORTEST_PAGE = 200
_QUOTED_RESULT = re.compile(r"\A(>.*\n)+(\[Cut from .*\n)?")
# The lists that may lose rows, each with the index of its least useful row.
_LISTS = {"messages": 0, "sessions": -1, "recent": -1, "active": -1, "groups": -1}


class Carried(NamedTuple):
    """The announces that a reply completes, and how far it gets with one that goes in parts."""

    ids: list[str]
    offsets: dict[str, int]


def fit_reply(reply: ToolReply, offset: int, limit: int) -> list[str]:
    """Cut the reply, whose results start at `offset`. Returns the ids of the runs that left it."""
    limit -= _size(_MORE_ANNOUNCES)
    if _size(reply) <= limit:
        return []
    _fit_questions(reply, limit // 3)
    left_out = _fit_results(reply, offset, limit)
    _cut_texts(reply, reply.get("agents", ()), "description", limit)
    for key, least in _LISTS.items():
        while len(reply.get(key, ())) > 1 and _size(reply) > limit:
            reply["truncated"] = True
            del reply[key][least]
    _cut_texts(reply, reply.get("messages", ()), "content", limit)
    return left_out


def add_announces(
    reply: ToolReply, pending: list[Announce], limit: int, offsets: Mapping[str, int]
) -> Carried:
    """Add as many as there is room for, the oldest first.

    `offsets` says, by id, how many characters of an announce earlier replies have carried.
    """
    room = limit - _size(reply | _MORE_ANNOUNCES | {"announces": []})
    rows: list[ToolReply] = []
    carried = Carried([], {})
    for announce in pending[:MAX_ANNOUNCES]:
        start = offsets.get(announce.id, 0)
        row = _part(announce, start, len(announce.text))
        if _size(row) >= room:
            # One that fits no reply is cut. It goes alone, in a reply that is otherwise short.
            if rows or room < limit // 2:
                break
            if announce.kind != "result":  # only a run's result can be read again
                end = carried.offsets[announce.id] = _end_of_part(announce, start, room)
                rows.append(_part(announce, start, end))
                break
            row = _shortened(announce, room)
        rows.append(row)
        carried.ids.append(announce.id)
        room -= _size(row) + 1
    if rows:
        reply["announces"] = rows
    if len(carried.ids) < len(pending):
        reply |= _MORE_ANNOUNCES
    return carried


def _fit_questions(reply: ToolReply, room: int) -> None:
    """Cut the questions to `room`. Nothing is lost, as each also comes as an announce."""
    rows = reply.get("questions", [])
    if _size(rows) <= room:
        return
    reply.setdefault("questionCount", len(rows))
    reply |= {"truncated": True, "note": f"{reply['note']} {_QUESTION_HINT}"}
    del rows[room // (2 * _SHORTEST_PAGE) :]
    for row in rows:
        if _size(row.get("choices")) > room // (2 * len(rows)):
            del row["choices"]
    _cut_texts({"questions": rows}, rows, "text", room)


def _fit_results(reply: ToolReply, offset: int, limit: int) -> list[str]:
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

    about_questions = f"{reply['note']} " if "questions" in reply else ""
    reply["note"] = about_questions + _PAGE_HINT
    left_out: list[str] = []
    while len(rows) > 1 and size_with(_SHORTEST_PAGE) > limit:
        reply["completed"].remove(row := rows.pop())
        reply["note"] = about_questions + _PAGE_HINT + _MORE_ENDED
        reply["pending"].insert(0, row["runId"])
        left_out.append(row["runId"])
    size_with(_most(max(len(row[key]) for row in whole), size_with, limit))
    if not left_out and not any("nextOffset" in row for row in rows):
        del reply["note"]
        reply |= {"note": about_questions.strip()} if about_questions else {}
    return left_out


def _cut_texts(reply: ToolReply, rows: list[ToolReply], key: str, limit: int) -> None:
    texts = [(row, row[key]) for row in rows if key in row]
    if not texts or _size(reply) <= limit:
        return

    def size_with(chars: int) -> int:
        for row, text in texts:
            row[key] = head_and_tail(text, chars)
        return _size(reply)

    reply["truncated"] = True
    size_with(_most(limit, size_with, limit))


def _shortened(announce: Announce, room: int) -> ToolReply:
    """A run's announce with the start of its result, and where to read on."""
    head, _, body = announce.text.partition("\nResult:\n")
    tail = head_and_tail(_QUOTED_RESULT.sub("", body), room // 8)

    def row_with(chars: int) -> ToolReply:
        rest = (
            f"[Cut from {len(announce.result):,} characters. For the rest, call subagents with "
            f'action "result", target "{announce.run_id}" and offset {chars}.]\n'
        ) * (chars < len(announce.result))
        return _row(announce, f"{head}\nResult:\n{quote(announce.result[:chars])}\n{rest}{tail}")

    return row_with(_most(MAX_RESULT_CHARS, lambda chars: _size(row_with(chars)), room))


def _part(announce: Announce, start: int, end: int) -> ToolReply:
    text = announce.text
    if (start, end) == (0, len(text)):
        return _row(announce, text)
    # The rest of a quoted line is marked again, or it could pass for words of ours.
    line = text.rfind("\n", 0, start) + 1
    mark = "> " * (line < start and text[line] == ">")
    shown = "[Continued.]\n" * bool(start) + mark + text[start:end] + _GOES_ON * (end < len(text))
    return _row(announce, shown) | {"offset": start, "totalChars": len(text)}


def _end_of_part(announce: Announce, start: int, room: int) -> int:
    longest = min(room, len(announce.text) - start - 1)
    return start + _most(longest, lambda n: _size(_part(announce, start, start + n)), room)


def _row(announce: Announce, text: str) -> ToolReply:
    return {"id": announce.id, "text": text}


def _most(at_most: int, size_with: Callable[[int], int], limit: int) -> int:
    """The most characters that keep within the limit, but at least one, so that paging ends."""
    return max(1, bisect_right(range(1, at_most + 1), limit, key=size_with))


def _size(value: object) -> int:
    return len(msgspec.json.encode(value))
