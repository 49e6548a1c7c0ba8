"""One model reply, however many requests it takes: retries, fallbacks and context overflow."""

import random
from contextlib import suppress

import trio
from msgspec.structs import replace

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
from subagents.protocol.child_messages import AskModel, Delta, Denied, ModelFailed, ModelRecovered
from subagents.runloop import must_propagate

_RETRIES = 2
_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 30
_PATIENCE_SECONDS = 600
_ELIDED = "[This result was removed to fit the context window.]"


class Router:
    """The supervisor picks from the chain, as it holds the cooldowns and the budgets."""

    __slots__ = (
        "_call_ids",
        "_elide_before",
        "_elided_at",
        "_kit",
        "_limits",
        "_link",
        "_probing",
        "_spec",
        "_stall",
        "_streamed",
        "_too_small",
        "_unfinished",
    )

    def __init__(self, spec: RunSpec, limits: Subagents, link: Link, kit: ChildResources) -> None:
        self._spec, self._limits, self._link, self._kit = spec, limits, link, kit
        self._streamed: list[str] = []
        self._unfinished = ""
        self._stall: trio.CancelScope | None = None
        self._probing: str | None = None
        self._call_ids: set[str] | None = None
        self._elide_before = self._elided_at = 0
        self._too_small: tuple[str, ...] = ()

    @property
    def partial(self) -> str:
        """The most that was streamed of a reply that never completed."""
        longest = max("".join(self._streamed), self._unfinished, key=len)
        return storable(longest[: self._limits.max_reply_bytes])

    async def complete(
        self, system: str, messages: list[Message], tools: tuple[ToolSchema, ...]
    ) -> AssistantTurn:
        """Raises `RunFailed` when the chain or a budget is exhausted."""
        link, chain = self._link, self._spec.models
        if self._too_small:
            chain = tuple(model for model in chain if model not in self._too_small)
        failures: list[tuple[str, ModelError]] = []
        patience: float = _PATIENCE_SECONDS
        while chain:
            asked_at = trio.current_time()
            ticket = link.ticket()
            permit = await link.ask(
                ticket, AskModel(link.run_id, link.attempt, ticket, chain, patience)
            )
            if isinstance(permit, Denied):
                raise RunFailed(permit.reason, permit.text)
            model = permit.value
            self._probing = model if permit.probe else None
            result = await self._call(self._request(model, system, messages, tools))
            if isinstance(result, AssistantTurn):
                return result
            failures.append((model, result))
            if result.kind is Failure.RATE_LIMIT:
                patience -= trio.current_time() - asked_at
                if patience <= 0:
                    chain = _without(chain, model)
            else:
                chain = await self._next_chain(chain, failures, messages)
        causes = dict(failures)
        raise RunFailed(Reason.MODEL_ERROR, "; ".join(f"{m}: {e}" for m, e in causes.items()))

    async def _next_chain(
        self,
        chain: tuple[str, ...],
        failures: list[tuple[str, ModelError]],
        messages: list[Message],
    ) -> tuple[str, ...]:
        model, error = failures[-1]
        repeats = sum(m == model and e.kind is error.kind for m, e in failures)
        if error.kind is Failure.UNAVAILABLE and repeats <= _RETRIES:
            backoff = _FIRST_RETRY_SECONDS * 2 ** (repeats - 1) * random.uniform(0.75, 1.25)
            await trio.sleep(min(error.retry_after or backoff, _LONGEST_RETRY_SECONDS))
            return chain
        if error.kind is Failure.OVERFLOW:
            window = self._kit.backends.prices.context_window
            own = window(model) or 0
            # A model whose window isn't known may be larger, and is worth one try.
            if larger := tuple(m for m in _without(chain, model) if (window(m) or own + 1) > own):
                self._too_small += (model,)
                return larger
            if repeats == 1 and self._elide(messages):
                return (model, *_without(chain, model))
        return _without(chain, model)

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
        spec, kit = self._spec, self._kit
        return ModelRequest(
            model,
            system,
            tuple(messages),
            tools if kit.backends.takes_tools(model) else (),
            spec.thinking or kit.config.model(model).thinking,
            spec.session_key,
            self._limits.max_reply_bytes,
        )

    async def _call(self, request: ModelRequest) -> AssistantTurn | ModelError:
        backends, seconds = self._kit.backends, self._limits.stall_seconds
        if self._streamed:
            self._unfinished, self._streamed = self.partial, []
        try:
            with trio.move_on_after(seconds) as self._stall:
                return self._checked(request, await backends.complete(request, self._on_text))
            raise ModelError(
                f"it sent nothing for {seconds:g}s (stallSeconds)", Failure.UNAVAILABLE
            )
        except BaseException as error:
            if must_propagate(error):
                raise
            return self._report(request.model, error)
        finally:
            self._stall = None

    def _checked(self, request: ModelRequest, turn: AssistantTurn) -> AssistantTurn:
        if exceeds(turn.text, request.max_reply_bytes):
            problem = f"its reply is over {request.max_reply_bytes} bytes (maxReplyBytes)"
            raise ModelError(problem, usage=turn.usage)
        cost = turn.cost
        if cost is None and turn.usage:
            cost = self._kit.backends.prices.cost(request.model, turn.usage)
        if self._call_ids is None:
            self._call_ids = {m.call_id for m in request.messages if isinstance(m, ToolResult)}
        turn = well_formed(turn, request.model, cost, self._call_ids)
        self._note_recovery()
        self._streamed, self._unfinished = [], ""
        return turn

    def _report(self, model: str, cause: BaseException) -> ModelError:
        link, kit = self._link, self._kit
        kind, wait, usage = Failure.REJECTED, None, None
        if isinstance(cause, ModelError):
            with suppress(TypeError, ValueError):  # what a host's model got wrong is left out
                kind = Failure(cause.kind)
                if cause.retry_after and cause.retry_after > 0:
                    wait = min(float(cause.retry_after), 86400.0)
                usage = checked(Note("", cause.usage)).usage
        text = one_line(kit.config.redact(describe(cause)), 500)
        cost = kit.backends.prices.cost(model, usage) if usage else None
        link.send(ModelFailed(link.run_id, link.attempt, model, kind, text, wait, usage, cost))
        return ModelError(text, kind, retry_after=wait)

    def _on_text(self, text: str) -> None:
        if self._stall is None:
            return
        # Moving a deadline costs more than decoding a chunk, so it moves in steps of a thousandth.
        seconds = self._limits.stall_seconds
        if (deadline := trio.current_time() + seconds) - self._stall.deadline > seconds / 1000:
            self._stall.deadline = deadline
        self._note_recovery()
        if text:
            self._streamed.append(text)
            if self._kit.text_is_watched:
                self._link.send(Delta(self._link.run_id, self._link.attempt, storable(text)))

    def _note_recovery(self) -> None:
        if self._probing:
            self._link.send(ModelRecovered(self._link.run_id, self._link.attempt, self._probing))
            self._probing = None


def _without(chain: tuple[str, ...], model: str) -> tuple[str, ...]:
    return tuple(other for other in chain if other != model)


def _is_bulky(message: Message) -> bool:
    return isinstance(message, ToolResult) and (len(message.text) > 200 or bool(message.images))


def _elided(message: Message) -> Message:
    return replace(message, text=_ELIDED, images=()) if _is_bulky(message) else message


def _unsigned(message: Message) -> Message:
    return replace(message, reasoning=()) if isinstance(message, AssistantTurn) else message
