"""One model reply, however many requests it takes: permits, retries and fallbacks."""

from contextlib import suppress
from typing import Protocol

import trio
from msgspec.structs import replace

from subagents.backoff import Backoff
from subagents.child.link import Link, RunFailed
from subagents.child.resources import ChildResources
from subagents.config.schema import Subagents
from subagents.domain.failures import Failure
from subagents.domain.lifecycle import Reason
from subagents.domain.prompt import SUMMARISER_ROLE
from subagents.domain.runs import RunSpec
from subagents.domain.schemas import ToolSchema
from subagents.domain.text import exceeds, one_line, storable
from subagents.domain.transcript import (
    AssistantTurn,
    Message,
    Note,
    Requested,
    Usage,
    UserTurn,
    checked,
)
from subagents.env import current_env
from subagents.errors import describe
from subagents.models.meter import Meter
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.tool_offers import Offer
from subagents.models.wire.schema_repair import with_real_names
from subagents.protocol.child_messages import (
    BRIEF_WAIT_SECONDS,
    Delta,
    Denied,
    ModelFailed,
    Permit,
    ProbeAnswered,
    Requesting,
)
from subagents.runloop import must_propagate

Chain = tuple[str, ...]

_NO_OFFER = Offer()
_RETRIES = 2
_RETRY_DELAY = Backoff(first=0.5, longest=BRIEF_WAIT_SECONDS)
_LONGEST_RETRY_AFTER_SECONDS = 86400.0
_PRICE_TABLE_SECONDS = 3  # less than the time that a stopped child has to exit


class Call(Protocol):
    """What a reply is wanted for: a turn or a summary."""

    @property
    def is_shown(self) -> bool:
        """Whether the reply's text is streamed to watchers, and can be a partial result."""

    def input_tokens(self) -> int:
        """About how large its request is."""

    async def build(self, model: str) -> ModelRequest | None:
        """The request for this model, or None if the permit was spent on a summary first."""

    def accept(
        self, request: ModelRequest, turn: AssistantTurn, cost: float | None
    ) -> AssistantTurn:
        """The reply, ready to store. Raises `ModelError` if it can't be used."""

    async def handle_failure(self, failure: ModelFailed, streamed: str, chain: Chain) -> Chain:
        """Deal with a request's own failure, and give the models that are still worth asking.

        `chain` begins with the model that failed, and `streamed` is its text so far.
        """


class NoModelAnswered(RunFailed):
    """Every model of a chain failed."""

    def __init__(self, failures: list[ModelFailed]) -> None:
        super().__init__(Reason.MODEL_ERROR, "; ".join(_causes(failures)))
        self.blames_credentials = failures[-1].kind in (Failure.AUTH, Failure.BILLING)


class Router:
    """Gets one attempt its replies. The supervisor picks each model, as it holds the cooldowns."""

    __slots__ = (
        "_clock",
        "_has_streamed",
        "_is_probe",
        "_is_shown",
        "_limits",
        "_link",
        "_move_stall_at",
        "_offer",
        "_parts_sent",
        "_resources",
        "_spec",
        "_stall",
        "_streamed",
    )

    def __init__(
        self, spec: RunSpec, limits: Subagents, link: Link, resources: ChildResources
    ) -> None:
        self._spec, self._limits, self._link, self._resources = spec, limits, link, resources
        self._stall: trio.CancelScope | None = None
        self._is_probe = self._is_shown = self._has_streamed = False
        self._streamed: list[str] = []
        # The clock is read for each streamed event, and `trio.current_time` is slower.
        self._clock, self._move_stall_at = trio.lowlevel.current_clock(), 0.0
        self._offer = _NO_OFFER
        self._parts_sent: tuple[int, ...] = ()

    async def complete(self, chain: Chain, call: Call) -> AssistantTurn:
        """Raises `RunFailed` when the chain or a budget is exhausted, or `MustWait`."""
        failures: list[ModelFailed] = []
        while chain:
            permit = await self._link.ask_model(chain, call.input_tokens)
            if isinstance(permit, Denied):
                dropped = [failure for failure in failures if failure.model not in chain]
                causes = _causes(dropped) if permit.reason is Reason.MODEL_ERROR else []
                raise RunFailed(permit.reason, "; ".join([*causes, permit.text]))
            if (request := await call.build(permit.model)) is None:
                continue
            if isinstance(key := await self._key_for(request.model), ModelFailed):
                # The host's hook failed, and not the provider, so no cooldown is reported.
                failures.append(key)
                self._link.record(key.note())
                chain = _without(chain, request.model)
                continue
            if self._link.is_paused:  # it was paused after it got the permit
                continue
            self._is_probe = permit.is_probe
            self._record(request, call)
            result = await self._call(request, call, key)
            if isinstance(result, AssistantTurn):
                return result
            offers = self._resources.backends.tool_offers
            if result.kind is Failure.REJECTED and offers.learn_from_refusal(request, result.error):
                self._link.send(result)
                continue
            failures.append(result)
            chain = await self._after_failure(chain, result, call, permit)
        raise NoModelAnswered(failures)

    def request(
        self,
        model: str,
        window: int | None,
        system: str,
        messages: tuple[Message, ...],
        tools: tuple[ToolSchema, ...],
    ) -> ModelRequest:
        spec, backends = self._spec, self._resources.backends
        return ModelRequest(
            model,
            system,
            messages,
            self._offered(model, tools) if tools and backends.takes_tools(model) else (),
            spec.thinking or self._resources.config.model(model).thinking,
            spec.session_key,
            self._limits.max_reply_bytes,
            window and backends.output_cap(model, window),
            spec.tenant,
        )

    def _record(self, request: ModelRequest, call: Call) -> None:
        """Store the request. Only a summary's has messages that the transcript lacks."""
        link, (digests, parts) = self._link, self._resources.request_parts.of(request)
        entry = Requested(digests)
        if not call.is_shown:
            kept = 0 if request.system == SUMMARISER_ROLE else len(request.messages) - 1
            added = tuple(m for m in request.messages[kept:] if isinstance(m, UserTurn))
            entry = Requested(digests, kept, added)
        are_new, self._parts_sent = digests != self._parts_sent, digests
        link.send(Requesting(link.run_id, link.attempt, entry, parts if are_new else ()))

    def _offered(self, model: str, tools: tuple[ToolSchema, ...]) -> tuple[ToolSchema, ...]:
        before, self._offer = self._offer, self._resources.backends.tool_offers.offer(model, tools)
        for note in self._offer.notes:
            if note not in before.notes:
                self._link.record(Note(note))
        return self._offer.tools

    async def _key_for(self, model: str) -> str | ModelFailed | None:
        """The key that the host lends for one call. With None, the config's is used."""
        link = self._link
        if not (link.has_credentials_hook and self._resources.backends.takes_key(model)):
            return None
        if isinstance(answer := await link.ask_key(model.partition("/")[0]), Denied):
            return ModelFailed(link.run_id, link.attempt, model, Failure.AUTH, answer.text)
        if answer.key:
            self._resources.config.hidden.lend(answer.key, link.run_id)
        return answer.key

    async def _after_failure(
        self,
        chain: Chain,
        failure: ModelFailed,
        call: Call,
        permit: Permit,
    ) -> Chain:
        """Report a failure, and give the models that are still worth asking for."""
        model, kind, others = failure.model, failure.kind, _without(chain, failure.model)
        retry, is_brief = permit.retries + 1, (failure.retry_after or 0) <= BRIEF_WAIT_SECONDS
        if kind is Failure.UNAVAILABLE and retry <= _RETRIES and is_brief and not permit.is_probe:
            self._link.send(failure)
            jitter = current_env().uniform(0.75, 1.25)
            await trio.sleep(failure.retry_after or _RETRY_DELAY.after(retry) * jitter)
            return chain
        if kind in (Failure.UNAVAILABLE, Failure.RATE_LIMIT):
            verdict = await self._link.ask_whose_failure(failure)
            if isinstance(verdict, Denied):
                return others
            return (*others, model) if verdict.others_first else chain
        self._link.send(failure)
        if kind in (Failure.OVERFLOW, Failure.REJECTED):
            return await call.handle_failure(failure, "".join(self._streamed), (model, *others))
        return others

    async def _call(
        self, request: ModelRequest, call: Call, key: str | None
    ) -> AssistantTurn | ModelFailed:
        """Make one request. Whatever it used is billed, even if it fails or is cancelled."""
        link, seconds = self._link, self._limits.stall_seconds
        earlier, self._streamed, self._is_shown = link.streamed, [], call.is_shown
        now = self._clock.current_time()
        self._move_stall_at = now + seconds / 1000
        if call.is_shown:
            link.streamed, link.is_streaming = self._streamed, True
        meter, turn, self._has_streamed = Meter(), None, False
        try:
            with trio.CancelScope(deadline=now + seconds) as self._stall:
                turn = await self._resources.backends.complete(request, self._on_text, key, meter)
                turn = self._checked(request, turn, call)
                self._streamed = []
                if call.is_shown:
                    earlier = link.streamed = []
                return turn
            raise ModelError(
                f"it sent nothing for {seconds:g}s (stallSeconds)", Failure.UNAVAILABLE
            )
        except BaseException as error:
            is_stopped = must_propagate(error)
            is_cut = is_stopped or bool(self._stall and self._stall.cancelled_caught)
            usage = await self._estimate(request, call, meter, is_cut)
            if not is_stopped:
                cost = turn.cost if isinstance(turn, AssistantTurn) else meter.reported_cost
                return self._failure(request.model, error, usage, cost)
            if usage:
                text = (
                    f"A call to {request.model} was cut short, so its usage is partly an estimate"
                )
                cost = self._resources.backends.prices.cost(request.model, usage)
                link.record(Note(text, usage, cost, request.model))
            raise
        finally:
            self._stall, link.is_streaming = None, False
            if earlier:  # the partial result is the most that any unfinished reply said
                link.streamed = ["".join(max(link.streamed, earlier, key=_length))]

    async def _estimate(
        self, request: ModelRequest, call: Call, meter: Meter, is_cut: bool
    ) -> Usage | None:
        """The usage of a reply that wasn't read to its end, which a provider still charges for.

        None if no reply began, or if the call failed with all its output already reported.
        """
        model, backends = request.model, self._resources.backends
        if not is_cut:
            is_owed = meter.has_unreported_output
        elif model in backends.host_model_names:
            # An estimate with no price would make the run's whole cost unknown.
            is_owed = self._has_streamed and backends.prices.knows(model)
        elif (is_owed := meter.has_begun) and not backends.prices.knows(model):
            with trio.move_on_after(_PRICE_TABLE_SECONDS, shield=True), suppress(OSError):
                await backends.prices.load()
        with suppress(ValueError):  # the server's counts are absurd
            if is_owed:
                usage = meter.estimate(request, call.input_tokens(), "".join(self._streamed))
                return checked(Note("", usage)).usage
        return None

    def _checked(self, request: ModelRequest, turn: AssistantTurn, call: Call) -> AssistantTurn:
        if exceeds(turn.text, request.max_reply_bytes):
            problem = f"its reply is over {request.max_reply_bytes} bytes (maxReplyBytes)"
            raise ModelError(problem, usage=turn.usage)
        cost = turn.cost
        if cost is None and turn.usage:
            cost = self._resources.backends.prices.cost(request.model, turn.usage)
        turn = call.accept(request, turn, cost)
        if names := self._offer.real_names:  # before it is stored, so that every guard sees them
            calls = tuple(with_real_names(each, names.get(each.name)) for each in turn.calls)
            turn = replace(turn, calls=calls)
        if self._is_probe:
            self._report_probe()
        return turn

    def _failure(
        self, model: str, cause: BaseException, estimate: Usage | None, cost: float | None
    ) -> ModelFailed:
        """`cost` is what the model itself said that the call cost."""
        link, resources = self._link, self._resources
        kind, wait, transient, usage = Failure.REJECTED, None, False, None
        if isinstance(cause, ModelError):
            with suppress(TypeError, ValueError):  # a host's model may give bad values
                kind, transient = Failure(cause.kind), bool(cause.transient)
                if cause.retry_after and cause.retry_after > 0:
                    wait = min(float(cause.retry_after), _LONGEST_RETRY_AFTER_SECONDS)
                usage = checked(Note("", cause.usage, cost)).usage
        text, usage = one_line(resources.config.redact(describe(cause)), 500), estimate or usage
        cost = (cost or resources.backends.prices.cost(model, usage)) if usage else None
        return ModelFailed(
            link.run_id, link.attempt, model, kind, text, wait, transient, usage, cost
        )

    def _on_text(self, text: str) -> None:
        if self._stall is None:
            return
        self._has_streamed = True
        # Moving a deadline costs more than decoding a chunk, so it moves only once it is
        # a thousandth of `stallSeconds` behind.
        if (now := self._clock.current_time()) > self._move_stall_at:
            seconds = self._limits.stall_seconds
            self._stall.deadline, self._move_stall_at = now + seconds, now + seconds / 1000
        if self._is_probe:
            self._report_probe()
        if text:
            link = self._link
            self._streamed.append(text)
            if self._is_shown and self._resources.text_is_watched:
                link.send(Delta(link.run_id, link.attempt, storable(text)))

    def _report_probe(self) -> None:
        self._is_probe = False
        self._link.send(ProbeAnswered(self._link.run_id, self._link.attempt))


def _causes(failures: list[ModelFailed]) -> list[str]:
    latest = {failure.model: failure.error for failure in failures}
    return [f"{model}: {error}" for model, error in latest.items()]


def _length(pieces: list[str]) -> int:
    return sum(map(len, pieces))


def _without(chain: Chain, model: str) -> Chain:
    return tuple(other for other in chain if other != model)
