"""What a run's steps add up to. The supervisor keeps this, so no outcome needs a child's help."""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from subagents.domain import output
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.prompt import LIMIT_LIFTED
from subagents.domain.runs import Ending, Kind, Outcome, RunSpec
from subagents.domain.text import one_line
from subagents.domain.transcript import (
    AssistantTurn,
    Checked,
    EndDecided,
    Entry,
    FilesChanged,
    Note,
    Returned,
    Spent,
    Started,
    Summary,
    SummaryDraft,
    ToolCall,
    ToolResult,
    Usage,
    UserTurn,
    WorktreeClosed,
)
from subagents.domain.verification import CHECK_ID, NO_CHECKS, Checks

NO_FINAL_REPLY = "There was no final reply, so the result is the latest tool result"
MISSED_STEER = "The run ended before it could act on the steer"
TOLD_TO_REPORT = "It was told to report, as it was near its "
# Under a smaller budget of turns, a report would be too large a part of the run.
FEWEST_TURNS_FOR_REPORT = 10

_MAX_NOTES = 20
_NOTHING = Usage()


class Limit(StrEnum):
    """What a run can be told that it is near. Stored notes hold these words, so they stay."""

    TURNS = "turn budget"
    TOKENS = "token budget"
    USD = "cost budget"
    DAILY_USD = "daily budget"
    GROUP_USD = "group's budget"
    TIME = "timeout"


_SETTINGS = {
    Limit.TURNS: "budget.turns",
    Limit.TOKENS: "budget.tokens",
    Limit.USD: "budget.usd",
    Limit.DAILY_USD: "usdPerDay",
    Limit.GROUP_USD: "total_usd",
}


class Tally(Struct, omit_defaults=True, gc=False):
    """One run's totals so far. A run that leaves memory stores them, so fields are only added."""

    turns: int = 0
    model: str | None = None
    known_usage: Usage = _NOTHING
    known_cost: float = 0
    usage_is_whole: bool = True
    cost_is_whole: bool = True
    reply: str = ""
    latest_text: str = ""
    latest_tool_result: str = ""
    open_calls: tuple[ToolCall, ...] = ()
    batch_is_clean: bool = True
    unanswered_steers: tuple[str, ...] = ()
    notes: dict[str, int] | None = None
    changed_files: tuple[str, ...] = ()
    worktree: WorktreeClosed | None = None
    ending: Ending | None = None
    reply_is_data: bool = False
    latest_tokens: int = 0
    latest_cost: float = 0
    told_to_report: bool = False
    # `turns` when it was told that it had used them all. Its final report isn't counted as a turn.
    last_turn: int | None = None
    checks: Checks = NO_CHECKS
    is_accepted: bool = False
    failed_tries: int = 0

    def for_next_try(self) -> "Tally":
        """The tally that a retry of the run starts with. Only what was spent carries over."""
        return Tally(
            model=self.model,
            known_usage=self.known_usage,
            known_cost=self.known_cost,
            usage_is_whole=self.usage_is_whole,
            cost_is_whole=self.cost_is_whole,
            failed_tries=self.failed_tries + 1,
        )

    def add(self, entry: Entry) -> None:
        if isinstance(entry, AssistantTurn):
            self.turns += 1
            self.reply, self.is_accepted = entry.text, False
            if entry.text and not entry.text.isspace():
                self.latest_text = entry.text
            self.open_calls, self.batch_is_clean, self.unanswered_steers = entry.calls, True, ()
            self.latest_tokens = entry.usage.total if entry.usage else 0
            self.latest_cost = entry.cost or 0
            if entry.model or entry.usage:  # else it is a function's or an ACP agent's
                self.model = entry.model
                self._bill(entry.usage, entry.cost)
        elif isinstance(entry, Spent):
            self.model = entry.model or self.model
            self._bill(entry.usage, entry.cost)
        elif isinstance(entry, Returned):
            self.reply_is_data = entry.is_data
        elif isinstance(entry, ToolResult):
            self.open_calls = tuple([c for c in self.open_calls if c.id != entry.call_id])
            if entry.unfinished:
                self.batch_is_clean = False
            else:
                self.latest_tool_result = entry.text
        elif isinstance(entry, Note):
            self.notes = notes = self.notes or {}
            if entry.text not in notes and len(notes) >= _MAX_NOTES:
                del notes[next(text for text in notes if not text.startswith(TOLD_TO_REPORT))]
            notes[entry.text] = notes.get(entry.text, 0) + 1
            self.told_to_report |= entry.text.startswith(TOLD_TO_REPORT)
            if entry.text == TOLD_TO_REPORT + Limit.TURNS:
                self.last_turn = self.turns
            if entry.usage:
                self._bill(entry.usage, entry.cost)
        elif isinstance(entry, Summary | SummaryDraft) and entry.model:
            self._bill(entry.usage, entry.cost)
            if isinstance(entry, Summary) and self.turns:
                self.latest_text = entry.text  # the best partial result, if the run stops now
        elif isinstance(entry, FilesChanged):
            self.changed_files = tuple(sorted({*self.changed_files, *entry.paths}))
        elif isinstance(entry, WorktreeClosed):
            self.worktree, self.changed_files = entry, entry.files
        elif isinstance(entry, EndDecided):
            self.ending = Ending(entry.status, entry.reason, entry.error, entry.partial)
        elif isinstance(entry, UserTurn) and entry.text == LIMIT_LIFTED:
            notes = self.notes or {}
            self.notes = {text: n for text, n in notes.items() if TOLD_TO_REPORT not in text}
            self.told_to_report = False
        elif isinstance(entry, UserTurn) and entry.steer is not None:
            self.unanswered_steers += (entry.text,)
        elif isinstance(entry, Checked):
            self.is_accepted, before = entry.is_accepted, self.checks
            self.checks = Checks(before.rejections + (not entry.is_accepted), before.steps + 1)
        elif isinstance(entry, Started) and entry.call_id.startswith(CHECK_ID):
            self.checks = Checks(self.checks.rejections, self.checks.steps + 1)

    @property
    def usage(self) -> Usage | None:
        return self.known_usage if self.usage_is_whole and self._was_billed else None

    @property
    def cost(self) -> float | None:
        is_known = self.cost_is_whole and (self._was_billed or self.known_cost > 0)
        return self.known_cost if is_known else None

    @property
    def unmetered(self) -> str:
        model = self.model or "a model call"
        return f"the usage or cost of {model} is unknown, so the budget can't be kept"

    @property
    def limit_told_of(self) -> Limit | None:
        if not self.told_to_report:
            return None
        told = (limit for limit in Limit if TOLD_TO_REPORT + limit in (self.notes or ()))
        return next(told, Limit.TURNS)

    def spent_budget(self, spec: RunSpec) -> tuple[Reason, str] | None:
        """The budget of its own that the run has used up."""
        if (extra := self.turns - spec.max_turns) >= 0 and extra >= self._turns_for_report(spec):
            return Reason.TURN_LIMIT, f"it used all of its {spec.max_turns} turns (budget.turns)"
        if spec.max_tokens is not None and self.known_usage.total >= spec.max_tokens:
            return Reason.BUDGET, f"it used its {spec.max_tokens} tokens (budget.tokens)"
        if spec.max_usd is not None and self.known_cost >= spec.max_usd:
            return Reason.BUDGET, f"it spent its ${spec.max_usd:g} (budget.usd)"
        return None

    def over_budget(self, spec: RunSpec) -> tuple[Reason, str] | None:
        """Why the run may not make another model call."""
        if spent := self.spent_budget(spec):
            return spent
        if (spec.max_tokens and not self.usage_is_whole) or (
            spec.max_usd and not self.cost_is_whole
        ):
            return Reason.BUDGET, self.unmetered
        return None

    def earned(self, spec: RunSpec, ending: Ending) -> Ending:
        """The ending to store, which may be worse than the one that the child reported.

        A run that was told to stop and report ends as if it had hit that limit. A success also
        needs its verifier's acceptance, and its work on a branch.
        """
        has_replied = ending.status is Status.SUCCESS or ending.reason is Reason.INVALID_OUTPUT
        if (limit := self.limit_told_of) is None or not has_replied:
            if ending.status is Status.SUCCESS and spec.verify and not self.is_accepted:
                return Ending(Status.FAILURE, Reason.UNVERIFIED, "its result was never checked")
            if ending.status is Status.SUCCESS and self.worktree and self.worktree.error:
                return Ending(Status.FAILURE, Reason.COMMIT_FAILED, self.worktree.error)
            return ending
        if limit is Limit.TIME:
            return Ending(Status.TIMEOUT, partial=ending.partial)
        reason = Reason.TURN_LIMIT if limit is Limit.TURNS else Reason.BUDGET
        error = f"it reached the end of its {limit} ({_SETTINGS[limit]})"
        return Ending(Status.FAILURE, reason, error, ending.partial)

    def outcome(
        self, spec: RunSpec, ending: Ending, runtime: float, unread_steers: Sequence[str]
    ) -> Outcome:
        succeeded = ending.status is Status.SUCCESS
        has_output = succeeded and (spec.output_schema or self.reply_is_data)
        notes = [] if succeeded else [_explain(spec, ending)]
        result = self.reply if succeeded else ending.partial or self.latest_text
        if (not result or result.isspace()) and self.latest_tool_result:
            result = self.latest_tool_result
            notes.append(NO_FINAL_REPLY)
        elif result and not succeeded and ending.reason is not Reason.UNVERIFIED:
            notes.append("The result is partial")
        if self.notes:
            for text, times in self.notes.items():
                head, _, cause = text.partition("): ")
                # The first note already gives the cause of a failure that ended the run.
                said = f"{head})" if cause and cause in (ending.error or "") else text
                notes.append(f"{said} ({times} times)" if times > 1 else said)
        notes += spec.changes
        if spec.worktree and self.turns and not self.worktree:
            notes.append(
                "Its changes are not committed, and are in its worktree in subagents.scratch"
            )
        elif self.worktree and self.worktree.error not in (None, ending.error):
            notes.append(f"Not all its work is on a branch: {self.worktree.error}")
        for text in (*self.unanswered_steers, *unread_steers):
            notes.append(f'{MISSED_STEER} "{one_line(text, 80)}"')
        return Outcome(
            run_id=spec.run_id,
            session_key=spec.session_key,
            label=spec.label,
            status=ending.status,
            reason=ending.reason,
            error=ending.error,
            result=result,
            output=output.parse(result, spec.output_schema) if has_output else None,
            notes=tuple(notes),
            model=self.model,
            usage=self.usage,
            cost=self.cost,
            turns=self.turns if spec.kind is Kind.ACP else self.last_turn or self.turns,
            runtime=runtime,
            branch=self.worktree.branch if self.worktree else None,
            changed_files=self.changed_files,
            verified=succeeded and self.is_accepted,
        )

    def _turns_for_report(self, spec: RunSpec) -> int:
        """A run that has used its turns gets one more call, in which it can only report."""
        has_had_its_chance = self.told_to_report and (
            TOLD_TO_REPORT + Limit.TURNS not in (self.notes or ())
        )
        is_asked = spec.max_turns >= FEWEST_TURNS_FOR_REPORT and spec.kind is not Kind.ACP
        return int(is_asked and spec.on_limit == "fail" and not has_had_its_chance)

    @property
    def _was_billed(self) -> bool:
        # Until a call has finished, the bill is unknown and not 0: one cut short may be charged.
        return self.model is not None or self.known_usage != _NOTHING

    def _bill(self, usage: Usage | None, cost: float | None) -> None:
        if usage is None:
            self.usage_is_whole = False
        else:
            self.known_usage += usage
        if cost is None:
            self.cost_is_whole = False
        else:
            self.known_cost += cost


def _explain(spec: RunSpec, ending: Ending) -> str:
    if ending.status is Status.FAILURE:
        return f"Failed ({ending.reason}): {ending.error}"
    what = "Killed" if ending.status is Status.KILLED else f"Timed out after {spec.timeout:g}s"
    return f"{what}; {ending.error}" if ending.error else what
