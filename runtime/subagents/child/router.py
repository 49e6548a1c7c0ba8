"""One model reply, however many requests it takes: retries, fallbacks and context overflow."""

import random
from contextlib import suppress

import trio
from msgspec.structs import replace

from subagents.backoff import Backoff
from subagents.child.link import Link, RunFailed
from subagents.child.resources import ChildResources
from subagents.config.schema import Subagents
from subagents.domain.failures import Failure
from subagents.domain.lifecycle import Reason
from subagents.domain.runs import RunSpec
from subagents.domain.schemas import ToolSchema
from subagents.domain.text import exceeds, one_line, storable
from subagents.domain.transcript import (
    AssistantTurn,
    Message,
    Note,
    ToolResult,
    checked,
    last_batch,
    well_formed,
)
from subagents.errors import describe
from subagents.models.protocol import ModelError, ModelRequest
from subagents.protocol.child_messages import (
    BRIEF_WAIT_SECONDS,
    OTHERS_FIRST,
    Delta,
    Denied,
    ModelFailed,
    ProbeAnswered,
)
from subagents.runloop import must_propagate

_RETRIES = 2
_RETRY_DELAY = Backoff(first=0.5, longest=BRIEF_WAIT_SECONDS)
_LONGEST_RETRY_AFTER_SECONDS = 86400.0
_ELIDED = "[This result was removed to fit the context window.]"


class Router:
    """Gets one attempt its replies. The supervisor picks each model, as it holds the cooldowns."""

    __slots__ = (
        "_call_ids",
        "_elide_before",
        "_elided_at",
        "_limits",
        "_link",
        "_probing",
        "_resources",
        "_spec",
        "_stall",
        "_too_small",
    )

    def __init__(
        self, spec: RunSpec, limits: Subagents, link: Link, resources: ChildResources
    ) -> None:
        self._spec, self._limits, self._link, self._resources = spec, limits, link, resources
        self._stall: trio.CancelScope | None = None
        self._probing = False
        self._call_ids: set[str] | None = None
        self._elide_before = self._elided_at = 0
        self._too_small: tuple[str, ...] = ()

    async def complete(
        self, system: str, messages: list[Message], tools: tuple[ToolSchema, ...]
    ) -> AssistantTurn:
        """Raises `RunFailed` when the chain or a budget is exhausted, or `MustWait`."""
        chain = self._spec.models
        if self._too_small:
            chain = tuple(model for model in chain if model not in self._too_small)
        failures: list[ModelFailed] = []
        while chain:
            permit = await self._link.ask_model(chain)
            if isinstance(permit, Denied):
                dropped = [failure for failure in failures if failure.model not in chain]
                causes = _causes(dropped) if permit.reason is Reason.MODEL_ERROR else []
                raise RunFailed(permit.reason, "; ".join([*causes, permit.text]))
            self._probing = permit.probe
            result = await self._call(self._request(permit.value, system, messages, tools))
            if isinstance(result, AssistantTurn):
                return result
            failures.append(result)
            chain = await self._after_failure(chain, failures, messages, permit.probe)
        raise RunFailed(Reason.MODEL_ERROR, "; ".join(_causes(failures)))

    async def _after_failure(
        self,
        chain: tuple[str, ...],
        failures: list[ModelFailed],
        messages: list[Message],
        was_probe: bool,
    ) -> tuple[str, ...]:
        """Report the latest failure, and give the models that are still worth asking for."""
        failure = failures[-1]
        model, kind, others = failure.model, failure.kind, _without(chain, failure.model)
        repeats = sum(earlier.model == model and earlier.kind is kind for earlier in failures)
        retry = repeats % (_RETRIES + 1)
        can_retry = retry and not was_probe and (failure.retry_after or 0) <= BRIEF_WAIT_SECONDS
        if kind is Failure.UNAVAILABLE and can_retry:
            self._link.send(failure)
            jitter = random.uniform(0.75, 1.25)
            await trio.sleep(failure.retry_after or _RETRY_DELAY.after(retry) * jitter)
            return chain
        if kind in (Failure.UNAVAILABLE, Failure.RATE_LIMIT):
            verdict = await self._link.ask_whose_failure(failure)
            if isinstance(verdict, Denied):
                return others
            return (*others, model) if verdict.value == OTHERS_FIRST else chain
        self._link.send(failure)
        if kind is Failure.OVERFLOW:
            window = self._resources.backends.prices.context_window
            own = window(model) or 0
            # A model whose window isn't known may be larger, and is worth one try.
            if larger := tuple(other for other in others if (window(other) or own + 1) > own):
                self._too_small += (model,)
                return larger
            if repeats == 1 and self._elide(messages):
                return (model, *others)
        return others

    def _elide(self, messages: list[Message]) -> bool:
        """Drop the results before the latest batch from now on, or that batch's if none is left."""
        for end in (last_batch(messages)[0], len(messages)):
            if any(_is_bulky(message) for message in messages[self._elide_before : end]):
                self._elide_before, self._elided_at = end, len(messages)
                return True
        return False

    def _request(
        self, model: str, system: str, messages: list[Message], tools: tuple[ToolSchema, ...]
    ) -> ModelRequest:
        if cut := self._elide_before:
            # Reasoning may be signed over all that came before it, which has now changed.
            stale = map(
                _unsigned, [*map(_elided, messages[:cut]), *messages[cut : self._elided_at]]
            )
            messages = [*stale, *messages[self._elided_at :]]
        spec, resources = self._spec, self._resources
        return ModelRequest(
            model,
            system,
            tuple(messages),
            tools if resources.backends.takes_tools(model) else (),
            spec.thinking or resources.config.model(model).thinking,
            spec.session_key,
            self._limits.max_reply_bytes,
        )

    async def _call(self, request: ModelRequest) -> AssistantTurn | ModelFailed:
        link, seconds = self._link, self._limits.stall_seconds
        earlier, link.streamed = link.streamed, []
        try:
            with trio.move_on_after(seconds) as self._stall:
                turn = await self._resources.backends.complete(request, self._on_text)
                turn = self._checked(request, turn)
                earlier = link.streamed = []
                return turn
            raise ModelError(
                f"it sent nothing for {seconds:g}s (stallSeconds)", Failure.UNAVAILABLE
            )
        except BaseException as error:
            if must_propagate(error):
                raise
            return self._failure(request.model, error)
        finally:
            self._stall = None
            if earlier:  # the partial result is the most that any unfinished reply said
                link.streamed = ["".join(max(link.streamed, earlier, key=_length))]

    def _checked(self, request: ModelRequest, turn: AssistantTurn) -> AssistantTurn:
        if exceeds(turn.text, request.max_reply_bytes):
            problem = f"its reply is over {request.max_reply_bytes} bytes (maxReplyBytes)"
            raise ModelError(problem, usage=turn.usage)
        cost = turn.cost
        if cost is None and turn.usage:
            cost = self._resources.backends.prices.cost(request.model, turn.usage)
        if self._call_ids is None:
            self._call_ids = {m.call_id for m in request.messages if isinstance(m, ToolResult)}
        offered = [tool.name for tool in request.tools] if turn.calls else []
        turn = well_formed(turn, request.model, cost, self._call_ids, offered)
        self._report_probe()
        return turn

    def _failure(self, model: str, cause: BaseException) -> ModelFailed:
        link, resources = self._link, self._resources
        kind, wait, transient, usage = Failure.REJECTED, None, False, None
        if isinstance(cause, ModelError):
            with suppress(TypeError, ValueError):  # what a host's model got wrong is left out
                kind, transient = Failure(cause.kind), bool(cause.transient)
                if cause.retry_after and cause.retry_after > 0:
                    wait = min(float(cause.retry_after), _LONGEST_RETRY_AFTER_SECONDS)
                usage = checked(Note("", cause.usage)).usage
        text = one_line(resources.config.redact(describe(cause)), 500)
        cost = resources.backends.prices.cost(model, usage) if usage else None
        return ModelFailed(
            link.run_id, link.attempt, model, kind, text, wait, transient, usage, cost
        )

    def _on_text(self, text: str) -> None:
        if self._stall is None:
            return
        # Moving a deadline costs more than decoding a chunk, so it moves only once it is
        # a thousandth of `stallSeconds` behind.
        seconds = self._limits.stall_seconds
        if (deadline := trio.current_time() + seconds) - self._stall.deadline > seconds / 1000:
            self._stall.deadline = deadline
        self._report_probe()
        if text:
            link = self._link
            link.streamed.append(text)
            if self._resources.text_is_watched:
                link.send(Delta(link.run_id, link.attempt, storable(text)))

    def _report_probe(self) -> None:
        if self._probing:
            self._probing = False
            self._link.send(ProbeAnswered(self._link.run_id, self._link.attempt))


def _causes(failures: list[ModelFailed]) -> list[str]:
    latest = {failure.model: failure.error for failure in failures}
    return [f"{model}: {error}" for model, error in latest.items()]


def _length(pieces: list[str]) -> int:
    return sum(map(len, pieces))


def _without(chain: tuple[str, ...], model: str) -> tuple[str, ...]:
    return tuple(other for other in chain if other != model)


def _is_bulky(message: Message) -> bool:
    return isinstance(message, ToolResult) and (len(message.text) > 200 or bool(message.images))


def _elided(message: Message) -> Message:
    return replace(message, text=_ELIDED, images=()) if _is_bulky(message) else message


def _unsigned(message: Message) -> Message:
    return replace(message, reasoning=()) if isinstance(message, AssistantTurn) else message
