"""The outside record of what the host did, and the judgement on it."""

from collections import Counter, defaultdict

from benchmarks.crash import records
from benchmarks.crash.groups import GroupLedger

# What the model may be told in place of a settled call's result, after a steer that interrupts or
# a crash in the middle of the call.
_CUT_SHORT = ("A new instruction interrupted you", "Its outcome is unknown")


class Ledger:
    """Takes the records of every life of the host, and names what went wrong."""

    def __init__(self) -> None:
        self.accepted: dict[str, str] = {}
        self.of_groups = GroupLedger()
        self._asked: dict[str, records.Asked] = {}
        self._steers: list[records.Steered] = []
        self._last_seen: dict[str, list[str]] = {}
        self._seen_twice: set[str] = set()
        self._effects: Counter[records.Effect] = Counter()
        self._endings: dict[str, set[records.Ended]] = defaultdict(set)
        self._announces: dict[str, list[records.Announced]] = defaultdict(list)
        self._stored: dict[str, str | None] = {}
        self._question_ids: dict[str, set[str]] = defaultdict(set)
        self._approving: set[str] = set()
        self._unapproved: list[str] = []
        self._settled: dict[str, list[str]] = defaultdict(list)
        self._told: dict[str, set[str]] = defaultdict(set)
        self._refusals = 0

    def add(self, record: records.Record) -> None:
        match record:
            case records.Opening():
                pass
            case records.Asked():
                self._asked[record.ticket] = record
            case records.Accepted():
                self.accepted[record.ticket] = record.run_id
            case records.Steered():
                self._steers.append(record)
            case records.Saw(ticket, steers):
                self._last_seen[ticket] = steers
                self._seen_twice.update(text for text in steers if steers.count(text) > 1)
            case records.Effect():
                self._effects[record] += 1
                if record.tool == "refund" and record.call not in self._approving:
                    self._unapproved.append(record.call)
            case records.Questioned():
                self._question_ids[record.call].add(record.id)
            case records.Deciding():
                if record.verdict == "approve":
                    self._approving.add(record.call)
            case records.Settled():
                self._settled[record.call].append(record.verdict)
            case records.Told():
                self._told[record.call].add(record.text)
            case records.Refused():
                self._refusals += 1
            case records.Ended():
                self._endings[record.ticket].add(record)
            case records.Announced():
                self._announces[record.ticket].append(record)
            case records.Stored():
                self._stored[record.ticket] = record.reason
            case _:
                self.of_groups.add(record)

    def faults(self) -> dict[str, list[str]]:
        """For each guarantee, the tickets, steers or calls for which it was broken."""
        return {
            "accepted runs lost": [t for t in self.accepted if t not in self._stored],
            "runs with two outcomes": [t for t in self._endings if self._ended_twice(t)],
            "announces missing": [t for t in self.accepted if t not in self._announces],
            "announces misrouted": [t for t in self._announces if self._misrouted(t)],
            "acknowledged steers lost": [s.text for s in self._steers if self._lost(s)],
            "non-idempotent calls repeated": self._repeated("charge"),
            "acknowledged answers lost": [c for c in self._settled if self._answer_lost(c)],
            "calls run unapproved": self._unapproved,
            "approved calls repeated": self._repeated("refund"),
            "runs failed by an outage": [
                t for t, why in self._stored.items() if why == "model error"
            ],
            **self.of_groups.faults(),
        }

    def activity(self) -> dict[str, int]:
        """How much there was to get wrong. Without it, a clean result would mean nothing."""
        statuses = Counter(next(iter(self._endings[ticket])).status for ticket in self._stored)
        return {
            "runs accepted": len(self.accepted),
            **{f"runs ended in {status}": count for status, count in statuses.most_common()},
            "runs resumed": sum(self._noted(ticket, "Resumed") for ticket in self._stored),
            "runs ended as interrupted": list(self._stored.values()).count("interrupted"),
            "runs stored but never acknowledged": len(self._endings.keys() - self.accepted.keys()),
            "announces delivered again": sum(len(a) > 1 for a in self._announces.values()),
            "steers acknowledged": len(self._steers),
            "steers named in the notes": sum(self._noted(s.ticket, s.text) for s in self._steers),
            "non-idempotent calls made": sum(effect.tool == "charge" for effect in self._effects),
            "idempotent calls repeated": len(self._repeated("look_up")),
            "questions settled": len(self._settled),
            "approved calls made": sum(effect.tool == "refund" for effect in self._effects),
            "requests failed by an outage": self._refusals,
            **self.of_groups.activity(),
        }

    def _ended_twice(self, ticket: str) -> bool:
        # A repeat under a new id is a second announce, which no sink could know to drop.
        ids = {announce.id for announce in self._announces.get(ticket, ())}
        return len(self._endings[ticket]) > 1 or len(ids) > 1

    def _misrouted(self, ticket: str) -> bool:
        asked = self._asked[ticket]
        wanted = (asked.requester, asked.route)
        return any((a.requester, a.route) != wanted for a in self._announces[ticket])

    def _lost(self, steer: records.Steered) -> bool:
        # The last request counts, since one that a crash cut short has had no effect.
        seen = steer.text in self._last_seen.get(steer.ticket, ())
        return steer.text in self._seen_twice or not (seen or self._noted(steer.ticket, steer.text))

    def _answer_lost(self, call: str) -> bool:
        """Whether it was asked or settled again, or the model was told something else."""
        verdict, *again = self._settled[call]
        if again or len(self._question_ids[call]) > 1:
            return True
        wanted = {"approve": "ok", "deny": "it was denied"}.get(verdict, verdict)
        if told := self._told.get(call):
            return not all(any(w in text for w in (wanted, *_CUT_SHORT)) for text in told)
        endings = self._endings.get(call.partition("/")[0], ())
        return any(ended.status == "success" for ended in endings)

    def _noted(self, ticket: str, text: str) -> bool:
        return any(text in note for ended in self._endings.get(ticket, ()) for note in ended.notes)

    def _repeated(self, tool: str) -> list[str]:
        return [e.call for e, times in self._effects.items() if e.tool == tool and times > 1]
