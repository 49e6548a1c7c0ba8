"""The copies of corrupt records. Each is named for its record, and is erased with it."""

from subagents.store.connection import Connection

_RUN_WITH_ID = "runs WHERE id = ?"
# Where a record is, by the word before its key, as in "step 7" or "the terms of group 3".
_NUMBERED = {
    "step": "steps WHERE number = ?",
    "steer": "steers WHERE number = ?",
    "attachment": "attachments WHERE rowid = ?",
    "group": "groups WHERE number = ?",
    "run": "runs WHERE number = ?",
}
_NAMED = {
    "run": (_RUN_WITH_ID,),
    "route": (_RUN_WITH_ID,),
    "question": ("questions WHERE id = ?",),
    "announce": ("outbox WHERE id = ?", _RUN_WITH_ID),
}


def erase_orphans(db: Connection) -> None:
    """Remove each copy whose record is no longer stored."""
    places = db.execute("SELECT place FROM damaged").fetchall()
    if orphans := [(place,) for (place,) in places if not _is_stored(db, place)]:
        db.executemany("DELETE FROM damaged WHERE place = ?", orphans)


def _is_stored(db: Connection, place: str) -> bool:
    words, _, key = place.rpartition(" ")
    kind = words.rpartition(" ")[2]
    if kind in _NUMBERED and key.isdecimal() and len(key) < 19:  # it must fit in 64 bits
        return db.exists(_NUMBERED[kind], (int(key),))
    return any(db.exists(rows, (key,)) for rows in _NAMED.get(kind, ()))
