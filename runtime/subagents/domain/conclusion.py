"""All that is stored when a run ends: its outcome, its announce, and how long it is kept."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from subagents.config.settings import Config
from subagents.domain.announce import Announce, announce_of, is_announced
from subagents.domain.figures import duration
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.runs import SESSION_IDLE_SECONDS, Ending, Outcome, RunSpec
from subagents.domain.tally import Tally

_NOTEWORTHY_WAIT_SECONDS = 60


class ArchivePolicy(Struct, frozen=True):
    """Seconds from a run's end until it is archived, by agent. 0 is never."""

    default: float
    by_agent: dict[str, float]


class Conclusion(Struct, frozen=True, gc=False):
    """The end of one run. Times are seconds since the epoch, and None is never."""

    outcome: Outcome
    announce: Announce | None
    ended_at: float
    archive_at: float | None
    erase_at: float | None


def conclude(
    spec: RunSpec,
    tally: Tally,
    ending: Ending,
    runtime: float,
    unread_steers: Sequence[str],
    archive: ArchivePolicy,
    now: float,
    waited_for_model: float = 0,
    idle: float = 0,
) -> Conclusion:
    ending = tally.earned(spec, ending)
    outcome = tally.outcome(spec, ending, runtime, unread_steers)
    if idle:
        outcome = replace(outcome, idle=min(round(idle, 3), runtime))
    if waited_for_model >= _NOTEWORTHY_WAIT_SECONDS:
        note = f"Waited {duration(waited_for_model)} for a model"
        outcome = replace(outcome, notes=(*outcome.notes, note))
    # Whoever sent a steer would take a silent success to mean that it was followed.
    missed_steer = bool(unread_steers or tally.unanswered_steers) and spec.announce != "never"
    announced = missed_steer or is_announced(spec, ending.status, tally.reply)
    announce = announce_of(spec, outcome) if announced else None
    return Conclusion(outcome, announce, now, *retention_of(spec, ending.status, archive, now))


def waited_too_long(why: str, max_wait: float) -> Ending:
    """The ending of a run that can't wait any longer for a model."""
    limit = f"a run waits at most {duration(max_wait)} (subagents.maxWaitMinutes)"
    return Ending(Status.FAILURE, Reason.MODEL_ERROR, f"{why}; {limit}")


def retention_of(
    spec: RunSpec, status: Status, archive: ArchivePolicy, now: float
) -> tuple[float | None, float | None]:
    """When a run that ends now is to be archived, and when erased."""
    archive_after = archive.by_agent.get(spec.agent_id, archive.default)
    stays_open = spec.mode == "session" and status is not Status.KILLED
    lapses_at = now + max(archive_after, SESSION_IDLE_SECONDS if stays_open else 0)
    erase_at = None if spec.cleanup == "keep" else lapses_at if stays_open else now
    return lapses_at if archive_after else None, erase_at


def archive_policy(config: Config) -> ArchivePolicy:
    return ArchivePolicy(
        config.defaults.subagents.archive_after_minutes * 60,
        {name: agent.subagents.archive_after_minutes * 60 for name, agent in config.agents.items()},
    )
