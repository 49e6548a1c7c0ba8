"""Model requests that pass through the host's `around_model`."""

import math
from collections.abc import Callable

import attrs
import trio
from msgspec.structs import replace

from subagents.child.agent.router import Call, Chain, Router
from subagents.child.hooks import HookCall, HookError
from subagents.child.link import RunFailed
from subagents.domain.lifecycle import Reason
from subagents.domain.tool_calls import well_formed
from subagents.domain.transcript import AssistantTurn, Spent, Usage
from subagents.errors import Refused
from subagents.models.backends import has_local_engine
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.tool_offers import Offer
from subagents.policy.models import ModelCatalog
from subagents.policy.tool_names import matches
from subagents.policy.tools import tool_policy
from subagents.protocol.child_messages import (
    BRIEF_WAIT_SECONDS,
    Denied,
    ModelFailed,
    Permit,
    ReleasePermit,
)
from subagents.runloop import open_plain_nursery

# The turn budget counts replies, and so would not stop a hook that makes requests for ever.
_MOST_REQUESTS = 25


@attrs.frozen
class _RawCall:
    """The `Call` of a request whose reply goes to the hook, and not yet to the transcript."""

    is_shown: bool
    input_tokens: Callable[[], int]

    async def build(self, model: str) -> ModelRequest | None:
        raise AssertionError("the hook makes the request")

    def accept(
        self, request: ModelRequest, turn: AssistantTurn, cost: float | None
    ) -> AssistantTurn:
        return well_formed(turn, request.model, cost, set(), [tool.name for tool in request.tools])

    async def handle_failure(self, failure: ModelFailed, streamed: str, chain: Chain) -> Chain:
        return chain[1:]


@attrs.define
class _Exchange:
    """One call of the hook.

    The loop got a permit and a `key` for `request`, and `has_permit` is True until they are used.
    `unbilled` and `failure` hold the latest reply and failure until the supervisor is told of them.
    `answered` names the models that replied. `idle` expires when the hook has made no request for
    a while.
    """

    request: ModelRequest
    call: Call
    key: str | None
    has_permit: bool = True
    requests: int = 0
    unbilled: AssistantTurn | None = None
    failure: ModelFailed | None = None
    answered: list[str] = attrs.Factory(list)
    request_lock: trio.Lock = attrs.Factory(trio.Lock)
    idle: trio.CancelScope = attrs.Factory(trio.CancelScope)


class HookedRouter(Router):
    """Calls the hook for each request that the router makes, so also for a retry or a fallback.

    Bills come from what the models reported, and never from what the hook returns.
    """

    __slots__ = ("_exchange",)

    _exchange: _Exchange

    async def _call(
        self, request: ModelRequest, call: Call, key: str | None
    ) -> AssistantTurn | ModelFailed:
        link, hook = self._link, self._resources.hooks.around_model
        assert hook is not None
        request = replace(request, run_id=link.run_id)
        self._exchange = _Exchange(request, call, key)
        seconds = self._limits.hook_timeout_seconds
        try:
            with link.keep_in_memory():
                async with open_plain_nursery() as nursery:
                    nursery.start_soon(self._release_permit_when_idle)
                    calling = HookCall("around_model", link.run_id, seconds, self._proceed)
                    returned = await calling.run(hook, request)
                    nursery.cancel_scope.cancel()
            return self._result(returned)
        except HookError as error:
            why = self._resources.config.redact(f"the host's around_model hook failed ({error})")
            raise RunFailed(Reason.MODEL_ERROR, why) from None
        finally:
            self._streamed = []  # text that the hook has not returned must not become a summary
            self._bill()
            self._report_failure()

    def _result(self, returned: object) -> AssistantTurn | ModelFailed:
        exchange = self._exchange
        if isinstance(returned, ModelError):
            self._bill()
            failure, exchange.failure = exchange.failure, None
            return failure or self._failure(exchange.request.model, returned, None, None)
        if not isinstance(returned, AssistantTurn):
            raise HookError(f"it must return an AssistantTurn, not {type(returned).__name__}")
        self._report_failure()
        models = exchange.answered or [exchange.request.model]
        model = returned.model if returned.model in models else models[-1]
        if not (exchange.unbilled and exchange.unbilled.model == model):
            self._release_permit()
        bill = exchange.unbilled or AssistantTurn(usage=Usage(), cost=0)
        turn = replace(returned, usage=bill.usage, cost=bill.cost)
        self._is_probe = False
        result: AssistantTurn | ModelFailed
        try:
            result = self._checked(replace(exchange.request, model=model), turn, exchange.call)
        except ModelError as error:
            result = self._failure(model, error, bill.usage, bill.cost)
        except (AttributeError, TypeError, ValueError):
            raise HookError("a field of its AssistantTurn has the wrong type") from None
        exchange.unbilled = None
        return result

    async def _proceed(
        self, request: ModelRequest | None = None, *, stream: bool = False
    ) -> AssistantTurn:
        """A run has one permit at a time, so requests that are made together take turns."""
        exchange = self._exchange
        async with exchange.request_lock:
            exchange.idle.deadline = math.inf
            try:
                request = await self._checked_request(
                    exchange.request if request is None else request
                )
                key = await self._permit_for(request.model)
                raw = _RawCall(stream and exchange.call.is_shown, exchange.call.input_tokens)
                # Arguments get their real names once, in the reply that the hook returns.
                offer, self._offer = self._offer, Offer()
                try:
                    result = await super()._call(request, raw, key)
                finally:
                    self._offer = offer
            finally:
                exchange.idle.deadline = trio.current_time() + BRIEF_WAIT_SECONDS
            if isinstance(result, AssistantTurn):
                exchange.unbilled = result
                exchange.answered.append(result.model)
                return result
            exchange.failure = result
            raise ModelError(
                result.error,
                result.kind,
                retry_after=result.retry_after,
                transient=result.transient,
            )

    async def _checked_request(self, asked: object) -> ModelRequest:
        """The request that the hook gave to `proceed`, checked. Raises `HookError`.

        The supervisor checks its model too, against `allowModels`, when it gives a permit.
        """
        exchange, spec, original = self._exchange, self._spec, self._exchange.request
        config, backends = self._resources.config, self._resources.backends
        if not isinstance(asked, ModelRequest):
            raise HookError(f"proceed takes a ModelRequest, not {type(asked).__name__}")
        exchange.requests += 1
        if exchange.requests > _MOST_REQUESTS:
            raise HookError(f"it made over {_MOST_REQUESTS} requests for one reply")
        asked = replace(asked, tenant=original.tenant)
        if asked.model == original.model:
            return asked
        written, agent = str(asked.model), config.agent(spec.agent_id)
        try:
            catalog = ModelCatalog(config, backends.host_model_names, has_local_engine(), "hook")
            model = catalog.resolve(written)
        except Refused as refusal:
            raise HookError(str(refusal)) from None
        if model not in spec.models:
            listed = agent.restrictions.allowed_models
            if listed and not (matches(written, listed) or matches(model, listed)):
                raise HookError(f'modelPolicy.allow lacks "{model}"')
            rules = tool_policy(config, agent, spec.tools, spec.models)
            if rules != tool_policy(config, agent, spec.tools, (*spec.models, model)):
                raise HookError(f'the config gives "{model}" fewer tools than this run has')
            if spec.max_usd is not None and not backends.prices.knows(model):
                raise HookError(f'a USD budget needs a price for "{model}"')
        cap = asked.max_output_tokens
        return replace(
            asked,
            model=model,
            tools=asked.tools if backends.takes_tools(model) else (),
            max_output_tokens=None if cap == original.max_output_tokens else cap,
        )

    async def _permit_for(self, model: str) -> str | None:
        """Wait for a permit for one request, and return its key."""
        exchange = self._exchange
        has_permit, exchange.has_permit = exchange.has_permit, False
        if has_permit and model == exchange.request.model:
            return exchange.key
        self._bill()
        self._report_failure()
        permit = await self._link.ask_model((model,), exchange.call.input_tokens)
        if isinstance(permit, Denied):
            if permit.reason is not Reason.MODEL_ERROR:
                raise RunFailed(permit.reason, permit.text)
            raise HookError(f'it can\'t call "{model}": {permit.text}')
        if isinstance(key := await self._key_for(model), ModelFailed):
            raise HookError(key.error)
        self._is_probe = permit.is_probe
        return key

    async def _after_failure(
        self, chain: Chain, failure: ModelFailed, call: Call, permit: Permit
    ) -> Chain:
        """If the hook switched models, the failure counts against the chain's own model."""
        asked, chosen = permit.model, failure.model
        chain = tuple(dict.fromkeys(chosen if model == asked else model for model in chain))
        chain = await super()._after_failure(chain, failure, call, permit)
        return tuple(asked if model == chosen else model for model in chain)

    async def _release_permit_when_idle(self) -> None:
        """Other runs may wait for what a permit holds: a share of a budget, or a model's probe."""
        exchange = self._exchange
        if not exchange.requests:
            exchange.idle.deadline = trio.current_time() + BRIEF_WAIT_SECONDS
        while True:
            with exchange.idle:
                await trio.sleep_forever()
            exchange.idle = trio.CancelScope()
            if not exchange.request_lock.locked():
                self._release_permit()

    def _release_permit(self) -> None:
        self._exchange.has_permit = False
        self._bill()
        self._link.send(ReleasePermit(self._link.run_id, self._link.attempt))

    def _bill(self) -> None:
        if reply := self._exchange.unbilled:
            self._exchange.unbilled = None
            self._link.record(Spent(reply.usage, reply.cost, reply.model))

    def _report_failure(self) -> None:
        if failure := self._exchange.failure:
            self._exchange.failure = None
            self._link.send(failure)
