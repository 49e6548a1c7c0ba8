"""How a run gets into the registry: by a spawn, a follow-up message or a restart."""

import logging
import uuid
from collections import deque
from functools import partial

import attrs
import trio
from msgspec.structs import replace

from subagents.domain.runs import Outcome, RunSpec
from subagents.domain.transcript import Note
from subagents.errors import InvalidRequest, Refused, StoreError, SupervisorClosed, describe
from subagents.future import Slot
from subagents.policy import admission
from subagents.policy.admission import Admitted
from subagents.protocol.requests import FollowUp, Spawn
from subagents.runloop import wall_time
from subagents.store import moves, queries
from subagents.store.writer import Need
from subagents.supervisor.registry import LiveRun, PendingSteer
from subagents.supervisor.runner import Runner, interrupted
from subagents.supervisor.scheduler import MAX_CRASHES
from subagents.supervisor.state import State

_LONGEST_ABSENCE_SECONDS = 24 * 3600
_OPEN_THREAD_SECONDS = 30
_SPAWNS_PER_COMMIT = 32

log = logging.getLogger("subagents.runs")


@attrs.frozen
class Accepted:
    """A committed run, and the slot for its outcome; None there means that the store has it."""

    spec: RunSpec
    outcome: Slot[Outcome] | Slot[None]
    warnings: tuple[str, ...] = ()


# None tells a follow-up that its session has moved on.
Reply = Slot[Accepted | None]


class Intake:
    def __init__(self, state: State, runner: Runner) -> None:
        self._state = state
        self._runner = runner
        self._waiting: deque[tuple[Spawn, Reply]] = deque()
        self._committing = 0

    def spawn(self, request: Spawn, reply: Reply) -> None:
        self._waiting.append((request, reply))
        self._admit_some()

    def _admit_some(self) -> None:
        """Only a commit's worth at a time. So in a burst the first runs finish, and free their
        memory, while the last are still only requests, and the store's thread isn't starved."""
        while self._waiting and self._committing < _SPAWNS_PER_COMMIT:
            request, reply = self._waiting.popleft()
            try:
                self._admit(request, reply)
            except (Refused, SupervisorClosed) as refusal:
                reply.fill(refusal)

    def _admit(self, request: Spawn, reply: Reply) -> None:
        state, requester = self._state, request.caller.key
        state.check_open()
        admitted = admission.admit(state.policy, request, self._counts(requester), *_id_and_time())
        for warning in admitted.warnings:
            log.warning("run %s: %s", admitted.spec.run_id, state.policy.config.redact(warning))
        state.registry.count_in(requester)
        if admitted.wants_thread:
            state.nursery.start_soon(self._open_thread, admitted, reply)
        else:
            self._commit(reply, admitted)

    def follow_up(self, request: FollowUp, reply: Reply) -> None:
        state, counts = self._state, self._counts(request.previous.requester)
        admitted = admission.admit_follow_up(state.policy, request, counts, *_id_and_time())
        state.registry.count_in(admitted.spec.requester)
        state.store.submit(
            Need.OFFER,
            partial(self._committed, admitted, reply),
            moves.accept_follow_up,
            admitted,
            state.registry.next_number(),
            request.previous.run_id,
        )

    def restore(self, startup: queries.Startup) -> None:
        state, now = self._state, wall_time()
        state.registry.last_number = startup.last_number
        state.spend.today().update(startup.spent_today)
        away = now - (startup.last_seen or now)
        for stored in startup.unfinished:
            run = LiveRun(
                stored.spec,
                moves.Place(stored.number, stored.session),
                tally=stored.tally,
                steers={number: PendingSteer(text) for number, text in stored.steers.items()},
                attempt=stored.attempt,
                crashes=stored.crashes + stored.was_running,
                earlier_seconds=stored.elapsed,
            )
            state.registry.runs[run.spec.run_id] = run
            state.registry.count_in(run.spec.requester)
            if problem := self._readmit(run, away) if stored.intact else queries.CORRUPT:
                self._runner.end(run, interrupted(problem))
                continue
            if stored.was_running:
                state.store.submit(
                    Need.INSIST, None, moves.requeue, run.place, stored.elapsed, run.crashes
                )
            if run.attempt:
                state.record(run, Note("Resumed after a restart"))
            self._runner.scheduler.add(run)

    def _readmit(self, run: LiveRun, away: float) -> str | None:
        if run.crashes >= MAX_CRASHES:
            return f"the host crashed {run.crashes} times while it ran, and it made no progress"
        if away > _LONGEST_ABSENCE_SECONDS:
            return "the host was away for over 24 hours"
        try:
            run.spec = admission.readmit(self._state.policy, run.spec)
        except Refused as refusal:
            return f"it can't resume under the current config: {refusal}"
        return None

    def _counts(self, requester: str) -> admission.Counts:
        live = self._state.registry.counts.get(requester, 0)
        return admission.Counts(live, self._state.spend.of(requester))

    async def _open_thread(self, admitted: Admitted, reply: Reply) -> None:
        state, spec = self._state, admitted.spec
        try:
            with trio.fail_after(_OPEN_THREAD_SECONDS):
                route, thread = await state.host.open_thread(spec.route, spec.label or spec.summary)
        except Exception as error:
            why = state.policy.config.redact(describe(error))
            refusal = InvalidRequest(f"the thread could not be opened: {why}")
            state.mailbox.post(partial(self._committed, admitted, reply), refusal)
        else:
            bound = replace(admitted, spec=replace(spec, route=route, thread=thread))
            state.mailbox.post(partial(self._commit, reply), bound)

    def _commit(self, reply: Reply, admitted: Admitted) -> None:
        def stored(place: moves.Place | StoreError) -> None:
            self._committing -= 1
            self._committed(admitted, reply, place)
            self._admit_some()

        self._committing += 1
        number = self._state.registry.next_number()
        self._state.store.submit(Need.OFFER, stored, moves.accept, admitted, number)

    def _committed(
        self,
        admitted: Admitted,
        reply: Reply,
        place: moves.Place | StoreError | Refused | None,
    ) -> None:
        state, spec = self._state, admitted.spec
        if not isinstance(place, moves.Place):
            state.registry.count_out(spec.requester)
            reply.fill(place)
            return
        is_whole = place.run == place.session and not admitted.files
        run = LiveRun(spec, place, admitted.opening if is_whole else None)
        state.registry.runs[spec.run_id] = run
        reply.fill(Accepted(spec, run.outcome, admitted.warnings))
        if state.suspended:  # its thread was still being opened
            run.outcome.fill(SupervisorClosed("the supervisor is suspended"))
        state.publish_state(run)
        self._runner.scheduler.add(run)


def _id_and_time() -> tuple[str, float]:
    return str(uuid.uuid4()), wall_time()
