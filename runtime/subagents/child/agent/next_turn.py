"""The request for a model's next turn, and what is done when that request fails."""

from collections import Counter
from collections.abc import Awaitable, Sequence

from msgspec.structs import replace

from subagents.child.agent.router import Chain, Router
from subagents.child.agent.summariser import MOST_OVERFLOWS, Summariser
from subagents.child.link import Link
from subagents.domain import prompt
from subagents.domain.attachments import LEAST_BYTES_TO_CACHE
from subagents.domain.context import Context
from subagents.domain.failures import Failure
from subagents.domain.history import last_batch
from subagents.domain.runs import RunSpec
from subagents.domain.tally import TOLD_TO_REPORT
from subagents.domain.tool_calls import well_formed
from subagents.domain.transcript import AssistantTurn, Message, Note, ToolResult, UserTurn
from subagents.models.classify import BAD_CALL
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.wire.reply import CUT_SHORT
from subagents.protocol.child_messages import ModelFailed

# How many times in a row a model is told to correct its reply.
MOST_CORRECTIONS = 2

_EMPTY = "the reply had no text and no tool call"


class NextTurn:
    """The `Call` of each turn in one attempt."""

    __slots__ = ("_chain", "_context", "_link", "_overflows", "_router", "_spec", "_summariser")
    is_shown = True

    def __init__(
        self,
        spec: RunSpec,
        context: Context,
        link: Link,
        router: Router,
        summariser: Summariser,
    ) -> None:
        self._spec, self._chain = spec, spec.models
        self._context, self._link = context, link
        self._router, self._summariser = router, summariser
        self._overflows: Counter[str] | None = None

    @property
    def likely_model(self) -> str:
        latest = self._context.latest_model
        return latest if latest and latest in self._chain else self._chain[0]

    def take(self) -> Awaitable[AssistantTurn]:
        """Raises `RunFailed` when the chain or a budget is exhausted, or `MustWait`."""
        self._overflows, chain = None, self._chain
        if windows := self._context.windows:
            # A model that has overflowed comes last while the context is too large for it.
            tokens = self._context.tokens()
            chain = tuple(sorted(chain, key=lambda model: windows.get(model, tokens) < tokens))
        return self._router.complete(chain, self)

    def input_tokens(self) -> int:
        return self._context.tokens()

    async def build(self, model: str) -> ModelRequest | None:
        window = await self._summariser.window(model)
        if window and await self._summariser.make_room_in(window, model):
            return None
        context, link = self._context, self._link
        if near := link.nears_limit:
            link.nears_limit = None
            notice = UserTurn(prompt.report_now(near.limit))
            if notice not in context.messages[-1:]:
                context.add(notice)
                link.record(notice, Note(TOLD_TO_REPORT + near.limit))
        messages = tuple(context.messages)
        request = self._router.request(model, window, context.system, messages, context.tools)
        spec = self._spec
        if spec.output_schema and not context.notices_in_a_row(prompt.NEAR_LIMIT):
            request = replace(request, output_schema=spec.output_schema)
        if spec.group and context.common_bytes() >= LEAST_BYTES_TO_CACHE:
            request = replace(request, cache_key=spec.group)
        return request

    def accept(
        self, request: ModelRequest, turn: AssistantTurn, cost: float | None
    ) -> AssistantTurn:
        if not (turn.calls or turn.text.strip() or _has_nothing_to_add(turn, request.messages)):
            raise ModelError(_EMPTY, usage=turn.usage)
        used, summaries = self._context.call_ids, self._context.summary.number
        offered = [tool.name for tool in request.tools] if turn.calls else []
        return well_formed(turn, request.model, cost, used, offered, summaries)

    async def handle_failure(self, failure: ModelFailed, streamed: str, chain: Chain) -> Chain:
        if failure.kind is Failure.OVERFLOW:
            return await self._after_overflow(failure, chain)
        if CUT_SHORT in failure.error:
            notice = UserTurn(prompt.CUT_REPLY)
        elif BAD_CALL in failure.error:
            notice = UserTurn(prompt.refused_call(failure.error))
        elif _EMPTY in failure.error:
            notice = UserTurn(prompt.EMPTY_REPLY)
        else:
            return chain[1:]
        if self._context.notices_in_a_row(prompt.LOST_REPLY) >= MOST_CORRECTIONS:
            return chain[1:]
        self._context.add(notice)
        self._link.record(notice)
        return chain

    async def _after_overflow(self, failure: ModelFailed, chain: Chain) -> Chain:
        model, others, summariser = chain[0], chain[1:], self._summariser
        overflows = self._overflows = self._overflows or Counter()
        overflows[model] += 1
        await summariser.learn_window(failure, self._context.tokens())
        own = await summariser.window(model) or 0
        # A model whose window isn't known may be larger, and is worth one try.
        untried = (other for other in others if other not in overflows)
        if larger := [m for m in untried if (await summariser.window(m) or own + 1) > own]:
            return tuple(dict.fromkeys((*larger, *chain)))
        if overflows[model] <= MOST_OVERFLOWS and await summariser.recover(model, overflows[model]):
            return chain
        return others


def _has_nothing_to_add(empty: AssistantTurn, messages: Sequence[Message]) -> bool:
    """Whether an empty reply is acceptable: it follows calls that succeeded, and has no reasoning.

    A model that reasons and then says nothing has stalled.
    """
    results = messages[last_batch(messages)[0] :]
    has_failed = any(isinstance(result, ToolResult) and result.is_error for result in results)
    return bool(results) and not has_failed and not empty.reasoning
