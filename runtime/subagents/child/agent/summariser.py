"""Keeps a context within its model's window, by having older turns summarised."""

from collections.abc import Awaitable, Callable

import attrs

from subagents.child.agent.router import Chain, NoModelAnswered, Router
from subagents.child.link import Link
from subagents.child.resources import ChildResources
from subagents.domain import prompt, transcript_text
from subagents.domain.context import BYTES_PER_TOKEN, Context, text_size
from subagents.domain.failures import Failure
from subagents.domain.runs import RunSpec
from subagents.domain.text import head_and_tail, one_line, storable
from subagents.domain.tool_calls import well_formed
from subagents.domain.transcript import (
    AssistantTurn,
    Entry,
    Message,
    Note,
    Summary,
    SummaryDraft,
    Usage,
    UserTurn,
    Window,
)
from subagents.domain.written_calls import tool_called_in
from subagents.errors import InvalidRequest
from subagents.models.backends import has_local_engine
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.wire.refused_history import without_reasoning
from subagents.models.wire.reply import CUT_SHORT
from subagents.policy.models import ModelCatalog
from subagents.policy.windows import Cut, Room, choose_cut, held_among, window_named_in
from subagents.protocol.child_messages import ModelFailed

# Takes a limit in characters, and gives text that is kept beside a summary, whatever that says.
Remind = Callable[[int], Awaitable[str]]

MOST_OVERFLOWS = 4

_SMALL_WINDOW = 8000
_LEAST_PART_TOKENS = 200
_ASKING_TOKENS = 250
_MOST_RETRIES = 2
_RATE_LIMIT_WORDS = "limit for a minute"


class Summariser:
    """Makes the summaries of one attempt. Each is stored, whole, in the step that applies it."""

    __slots__ = ("_context", "_link", "_remind", "_resources", "_router", "_settings", "_spec")

    def __init__(
        self,
        spec: RunSpec,
        context: Context,
        link: Link,
        router: Router,
        resources: ChildResources,
        remind: Remind | None = None,
    ) -> None:
        self._remind = remind
        self._spec, self._context, self._link = spec, context, link
        self._router, self._resources = router, resources
        self._settings = resources.config.agent(spec.agent_id).compaction

    async def window(self, model: str) -> int | None:
        """The model's context window, as listed or as an overflow has shown it."""
        # A short task fits any window, so a first request needn't wait for the price table.
        messages = self._context.messages
        may_overflow = len(messages) > 1 or len(messages[0].text) > _SMALL_WINDOW
        listed = await self._resources.backends.context_window(model, may_load=may_overflow)
        learned = self._context.windows.get(model)
        return min(listed, learned) if listed and learned else listed or learned

    def room(self, model: str, window: int) -> Room:
        return Room.of(window, self._resources.backends.output_cap(model, window), self._settings)

    async def make_room(self, model: str) -> bool:
        """Summarise if the next request would come too near the window. True if it did."""
        if not self._settings.enabled or (window := await self.window(model)) is None:
            return False
        return await self.make_room_in(window, model)

    async def make_room_in(self, window: int, model: str) -> bool:
        if not self._settings.enabled:
            return False
        room, tokens = self.room(model, window), self._context.tokens()
        if tokens <= room.limit:
            return False
        cut = choose_cut(self._context, room)
        # If what must be kept fills the window, a summary at every turn would gain nothing.
        if cut.frees <= (0 if tokens > window - room.reply else window // 10):
            return False
        await self._summarise(model, room, cut, len(self._context.messages))
        return True

    async def recover(self, model: str, overflows: int) -> bool:
        """Shrink a context that was refused, and by more each time. False if it can't be."""
        window = max(self._context.tokens(), _SMALL_WINDOW)
        window = min(window, await self.window(model) or window) >> (overflows - 1)
        room = self.room(model, max(window, 256))
        for keeps_latest in (True, False):
            if (cut := choose_cut(self._context, room, keeps_latest=keeps_latest)).frees > 0:
                await self._summarise(model, room, cut, cut.at)
                return True
        return False

    async def learn_window(self, failure: ModelFailed, tokens_sent: int) -> None:
        """Store the window that an overflow shows, if it is smaller than was thought."""
        if _RATE_LIMIT_WORDS in failure.error:
            return
        inferred = tokens_sent * 9 // 10 if tokens_sent > _SMALL_WINDOW // 2 else None
        tokens = window_named_in(failure.error) or inferred
        if tokens and tokens < (await self.window(failure.model) or tokens + 1):
            self._add(Window(failure.model, tokens))

    async def _summarise(self, model: str, room: Room, cut: Cut, sendable: int) -> None:
        context = self._context
        # Get this first: a cancellation after the model call would lose a reply that was billed.
        reminder = await self._remind(room.window // 20 * BYTES_PER_TOKEN) if self._remind else ""
        old = context.messages[: cut.at]
        if self._settings.enabled and (
            turn := await self._ask_for_summary(model, room, cut.at, sendable)
        ):
            notes = [Note("Older turns were summarised to fit the context window")]
        else:
            so_far = context.draft.text if context.draft else context.summary.text
            dropped = (message for message in old if message not in cut.held)
            turn = AssistantTurn(transcript_text.cut_down(so_far, dropped, room.summary))
            notes = [Note("Older turns were removed, with no summary, to fit the context window")]
        if cut.released:
            notes.append(Note("The oldest steers and messages no longer fit word for word"))
        recent = self._turns_to_keep(model, context.messages[cut.at :])
        repeats, repeated = context.repeats()
        summary = Summary(
            turn.text,
            number=context.summary.number + 1,
            turns=context.summary.turns + _turns_in(context.messages) - _turns_in(recent),
            held=cut.held,
            recent=tuple(recent),
            model=turn.model,
            usage=turn.usage,
            cost=turn.cost,
            windows=tuple(context.windows.items()),
            density=context.density,
            repeats=repeats,
            repeated=repeated,
            reminder=reminder,
        )
        self._add(summary, *notes)

    def _turns_to_keep(self, model: str, recent: list[Message]) -> list[Message]:
        """The turns to keep, without reasoning, whose signature covers the turns now gone."""
        end = max((at + 1 for at, m in enumerate(recent) if not isinstance(m, UserTurn)), default=0)
        thought = any(isinstance(m, AssistantTurn) and m.reasoning for m in recent)
        if not (thought and self._resources.backends.needs_its_reasoning(model)):
            return list(map(without_reasoning, recent))
        # Turns with no reasoning would stop this model from thinking, so they go as plain text.
        told = f"{prompt.LATEST_TURNS}\n\n{transcript_text.in_full(recent[:end])}"
        inputs = [m for m in recent[:end] if not isinstance(m, AssistantTurn)]
        images = tuple(image for message in inputs for image in message.images)
        return [*held_among(recent[:end]), UserTurn(told, images), *recent[end:]]

    async def _ask_for_summary(
        self, model: str, room: Room, at: int, sendable: int
    ) -> AssistantTurn | None:
        """A summary of the messages before `at`, or None if no model will write one."""
        chain = tuple(dict.fromkeys((*self._chosen_model(), model, *self._spec.models)))
        ends = [end for end in dict.fromkeys((sendable, at)) if chain[0] == model]
        record = transcript_text.in_full(self._context.messages[:at])
        call = _SummaryCall(self, self._context, self._router.request, room, record, ends)
        while True:
            try:
                turn = await self._router.complete(chain, call)
            except NoModelAnswered as failure:
                if failure.blames_credentials:
                    raise  # the run can't go on anyway, so keep its history whole for a later one
                if call.cut_short is None:
                    return None
                turn = call.cut_short
            text = head_and_tail(turn.text.strip(), room.window // 5 * BYTES_PER_TOKEN)
            if call.reaches >= len(record):
                return AssistantTurn(text, (), turn.usage, turn.cost, turn.model)
            self._add(SummaryDraft(text, call.reaches, turn.model, turn.usage, turn.cost))
            call.retries, call.cut_short = 0, None

    def _chosen_model(self) -> tuple[str, ...]:
        if not (written := self._settings.model):
            return ()
        config, backends = self._resources.config, self._resources.backends
        daily = config.agent(self._spec.agent_id).subagents.budget.usd_per_day
        try:
            catalog = ModelCatalog(config, backends.host_model_names, has_local_engine())
            model = catalog.resolve(written)
            if (self._spec.max_usd or daily) and not backends.prices.knows(model):
                raise InvalidRequest(f"{model} has no known price, and the run has a USD budget")
            return (model,)
        except InvalidRequest as error:
            self._add(Note(f"compaction.model was passed over: {error}"))
            return ()

    def _add(self, *entries: Entry) -> None:
        for entry in entries:
            self._context.add(entry)
        self._link.record(*entries)


@attrs.define
class _SummaryCall:
    """The `Call` for a summary. It adds its request to the context, which a provider has cached.

    If that won't fit or fails, it sends `record`, the context as plain text, a part at a time.
    `ends` are the numbers of messages that it may send, and `reaches` is how much of the record
    the latest request covered. `cut_short` is a summary that hit the output cap.
    """

    summariser: Summariser
    context: Context
    request: Callable[..., ModelRequest]
    room: Room
    record: str
    ends: list[int]
    reaches: int = 0
    retries: int = 0
    overflows: int = 0
    cut_short: AssistantTurn | None = None
    is_shown = False
    _tokens_sent: int = 0

    def input_tokens(self) -> int:
        return self._tokens_sent or min(self.context.tokens(), self.room.window)

    async def build(self, model: str) -> ModelRequest:
        context, known = self.context, await self.summariser.window(model)
        window = known or self.room.window
        if self.overflows:
            window = min(window, self._tokens_sent)
        room = self.summariser.room(model, max(window, 256))
        free = window - room.reply - _ASKING_TOKENS
        words = min(room.summary, self.room.summary) * 2 // 3 // (1 + bool(self.cut_short))
        ask = UserTurn(prompt.ask_for_summary(words))
        for end in () if context.draft else self.ends:
            if (tokens := context.tokens(end)) <= free:
                self.reaches, self._tokens_sent = len(self.record), tokens
                messages = (*context.messages[:end], ask)
                return self.request(model, known, context.system, messages, context.tools)
        notes, start = (context.draft.text, context.draft.read) if context.draft else ("", 0)
        task, density = one_line(context.messages[0].text, window // 10), max(context.density, 1)
        tokens = max(int(free / density) - text_size(notes + task), _LEAST_PART_TOKENS)
        part = transcript_text.next_part(self.record, start, tokens)
        told = UserTurn(prompt.part_of_record(task, notes, part))
        self.reaches, self._tokens_sent = start + len(part), int(text_size(told.text) * density)
        return self.request(model, known, prompt.SUMMARISER_ROLE, (told, ask), ())

    def accept(
        self, request: ModelRequest, turn: AssistantTurn, cost: float | None
    ) -> AssistantTurn:
        tools = [tool.name for tool in request.tools]
        if turn.calls or not turn.text.strip() or tool_called_in(turn.text, tools, False):
            raise ModelError("it was asked for a summary, and gave none", usage=turn.usage)
        return well_formed(turn, request.model, cost, set(), ())

    async def handle_failure(self, failure: ModelFailed, streamed: str, chain: Chain) -> Chain:
        self.ends = []
        if failure.kind is Failure.OVERFLOW:
            await self.summariser.learn_window(failure, 0)
            self.cut_short = None  # it summarised a part of another size
            self.overflows += 1
            self._tokens_sent = self._tokens_sent * 2 // 3
            return chain if self.overflows <= 2 * MOST_OVERFLOWS else chain[1:]
        self.retries += 1
        if CUT_SHORT in failure.error and streamed.strip():
            if self.cut_short:  # it has already been asked for half the length
                self.retries += _MOST_RETRIES
            # Use this if no whole summary comes. Its usage was billed with its failure.
            self.cut_short = AssistantTurn(storable(streamed), (), Usage(), 0, failure.model)
        return chain if self.retries <= _MOST_RETRIES else chain[1:]


def _turns_in(messages: list[Message]) -> int:
    return sum(isinstance(message, AssistantTurn) for message in messages)
