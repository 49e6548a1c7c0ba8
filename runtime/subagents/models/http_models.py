"""Calls to models that are behind one of the three HTTP protocols."""

from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

import attrs
import msgspec
import trio
from msgspec.structs import replace

from subagents.bounded_cache import BoundedCache
from subagents.config.clouds import CHAT, MESSAGES, RESPONSES, VERTEX_CLAUDE_PATH
from subagents.config.settings import Config
from subagents.domain.transcript import AssistantTurn, Usage
from subagents.models.cache_warmer import CacheWarmer
from subagents.models.endpoint import Endpoint, Vendor
from subagents.models.meter import Meter
from subagents.models.prices import Prices
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.quirks import Target
from subagents.models.silent_overflow import ServedWindows
from subagents.models.wire import chat, messages, refused_history, responses
from subagents.models.wire.chat_reply import ChatReply
from subagents.models.wire.encoded_history import Encoded, EncodedHistories, EncodeMessages
from subagents.models.wire.images import ImageFitter, has_images
from subagents.models.wire.output_format import blames_format, may_be_due_to_format, output_format
from subagents.models.wire.refused_options import without_refused_option
from subagents.models.wire.replay import Json, pack_reasoning, unpack_reasoning
from subagents.models.wire.reply import Reply, signs_of_life
from subagents.runloop import open_plain_nursery

_MAX_PAUSES = 8
# Enough for a first request to be on its way, before an import competes with it for the CPU.
_HEAD_START_SECONDS = 0.25


@attrs.frozen
class _Protocol:
    """Where one protocol's requests go, how they are written, and how its replies are read."""

    vendor: Vendor
    path: str
    build_body: Callable[[ModelRequest, Target, Encoded], Json]
    encode_messages: EncodeMessages
    reply: Callable[[Callable[[str], None], int], Reply]
    version_in_body: str = ""


_PROTOCOLS = {
    CHAT: _Protocol(
        "openai", "/chat/completions", chat.build_body, chat.encode_messages, ChatReply
    ),
    RESPONSES: _Protocol(
        "openai",
        "/responses",
        responses.build_body,
        responses.encode_messages,
        responses.ResponsesReply,
    ),
    MESSAGES: _Protocol(
        "anthropic",
        "/v1/messages",
        messages.build_body,
        messages.encode_messages,
        messages.MessagesReply,
    ),
}
# Vertex follows OpenAI's conventions for headers, whichever protocol it speaks.
_CLAUDE_ON_VERTEX = attrs.evolve(
    _PROTOCOLS[MESSAGES],
    vendor="openai",
    path="/{model}:streamRawPredict",
    version_in_body="vertex-2023-10-16",
)


class HttpModels:
    """The configured providers. Each is set up at its first call."""

    def __init__(self, config: Config, prices: Prices) -> None:
        self._config = config
        self._prices = prices
        self._endpoints: dict[tuple[str, str, Vendor], Endpoint] = {}
        # The endpoints of earlier configs, which calls in flight may still be using.
        self._replaced: list[Endpoint] = []
        self._images = ImageFitter()
        self._histories = EncodedHistories()
        self.windows = ServedWindows()
        # By model and tenant, the errors that were cured by leaving an option out.
        self._refusals = BoundedCache[tuple[str, str | None], tuple[ModelError, ...]]()
        # By model, tenant and output schema, whether the server refuses that schema as a format.
        self._refuses_schema = BoundedCache[tuple[str, str | None, str | None], bool]()
        self._warmer = CacheWarmer()

    def reconfigure(self, config: Config) -> None:
        for name, url, vendor in list(self._endpoints):
            if config.providers.get(name) != self._config.providers[name]:
                self._replaced.append(self._endpoints.pop((name, url, vendor)))
        self._config = config
        self._refusals.clear()
        self._refuses_schema.clear()
        self.windows = ServedWindows()

    async def complete(
        self, request: ModelRequest, target: Target, on_text: Callable[[str], None], meter: Meter
    ) -> AssistantTurn:
        complete = self._complete if self._prices.is_loaded else self._complete_while_prices_load
        turn = await complete(request, target, on_text, meter)
        # A gateway reports 0 for a model whose price it doesn't know.
        is_unpriced = turn.cost == 0 and self._prices.knows(request.model)
        return replace(turn, cost=None) if is_unpriced else turn

    async def _complete_while_prices_load(
        self, request: ModelRequest, target: Target, on_text: Callable[[str], None], meter: Meter
    ) -> AssistantTurn:
        # Prices are slow to import, and aren't needed until the reply is in.
        outcome: AssistantTurn | ModelError
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._load_prices_soon)
            try:
                outcome = await self._complete(request, target, on_text, meter)
            except ModelError as error:
                outcome = error
            async with signs_of_life(on_text):
                await self._prices.load()
            nursery.cancel_scope.cancel()
        if isinstance(outcome, ModelError):
            raise outcome
        return outcome

    async def _load_prices_soon(self) -> None:
        await trio.sleep(_HEAD_START_SECONDS)
        with suppress(Exception):  # it is tried again once the reply is in
            await self._prices.load()

    async def _complete(
        self, request: ModelRequest, target: Target, on_text: Callable[[str], None], meter: Meter
    ) -> AssistantTurn:
        """Ask again at once for as long as a refusal blames something that can be left out."""
        address = refused_history.address_mark(target.info.url)
        refusals = self._refusals.get((request.model, request.tenant)) or ()
        for refusal in refusals:
            target = without_refused_option(target, refusal) or target
        marks: list[str] = []
        schema_key, is_schema_blamed = (request.model, request.tenant, request.output_schema), False
        if request.output_schema and self._refuses_schema.get(schema_key):
            request = replace(request, output_schema=None)
        while True:
            sent = refused_history.without_refused_parts(request, address, marks)
            try:
                if request.cache_key:
                    async with self._warmer.after_first_reply(request, on_text) as on_reply:
                        turn = await self._exchange(sent, target, on_reply, meter)
                else:
                    turn = await self._exchange(sent, target, on_text, meter)
            except ModelError as error:
                if plainer := without_refused_option(target, error):
                    target, refusals = plainer, (*refusals, ModelError(str(error)))
                elif mark := refused_history.mark_for(error, sent):
                    marks.append(mark)
                elif output_format(request, target.quirks) and may_be_due_to_format(error):
                    request = replace(request, output_schema=None)
                    is_schema_blamed = blames_format(error)
                else:
                    raise
            else:
                if is_schema_blamed:
                    self._refuses_schema[schema_key] = True
                if refusals:
                    self._refusals[request.model, request.tenant] = refusals
                return refused_history.with_marks(turn, address, marks)

    async def _exchange(
        self, request: ModelRequest, target: Target, on_text: Callable[[str], None], meter: Meter
    ) -> AssistantTurn:
        """One turn, which takes several requests if the model pauses."""
        info = target.info
        protocol = _PROTOCOLS.get(info.api)
        if protocol is None or info.provider not in self._config.providers:
            raise ModelError("it has no configured provider with a supported api")
        if info.api == MESSAGES and VERTEX_CLAUDE_PATH in info.url:
            protocol = _CLAUDE_ON_VERTEX
        endpoint = self._endpoint(info.provider, info.url, protocol.vendor)
        path = protocol.path.format(model=quote(info.id, "@"))
        if target.quirks.supports_images and has_images(request):
            async with signs_of_life(on_text):
                request = await self._images.fitted(request, target.quirks.max_image_side)
        asked = request
        so_far = AssistantTurn()
        for _ in range(_MAX_PAUSES):
            content = self._encode(protocol, asked, target)
            reply = protocol.reply(on_text, request.max_reply_bytes)
            reply.preset = target.quirks.preset
            meter.reply, meter.earlier = reply, so_far.usage
            try:
                reply.count_bytes(so_far.text)
                await endpoint.stream(path, content, reply, target.key)
                await self.windows.check(asked, target, endpoint, reply)
                turn = reply.finish()
            except ModelError as error:
                error.usage = _sum(so_far.usage, reply.usage)
                raise
            so_far = turn if asked is request else _joined(so_far, turn)
            if not reply.is_paused or so_far.calls:
                return so_far
            paused = replace(so_far, model=request.model)
            asked = replace(request, messages=(*request.messages, paused))
        raise ModelError(f"the model paused {_MAX_PAUSES} times", usage=so_far.usage)

    def _encode(self, protocol: _Protocol, request: ModelRequest, target: Target) -> bytes:
        earlier = self._histories.start_of(request, target.quirks, protocol.encode_messages)
        version = protocol.version_in_body
        body: Json = {"anthropic_version": version} if version else {"model": target.info.id}
        body["stream"] = True
        body |= protocol.build_body(request, target, earlier)
        return msgspec.json.encode(body | target.quirks.extra_body)

    async def aclose(self) -> None:
        for endpoint in (*self._endpoints.values(), *self._replaced):
            await endpoint.aclose()

    def _endpoint(self, name: str, url: str, vendor: Vendor) -> Endpoint:
        if endpoint := self._endpoints.get((name, url, vendor)):
            return endpoint
        provider = self._config.providers[name]
        secrets = provider.api_key, *provider.headers.values()
        if problem := self._config.unresolved(url, *secrets) if url else "baseUrl is not set":
            raise ModelError(f"models.providers.{name}: {problem}")
        endpoint = self._endpoints[name, url, vendor] = Endpoint(name, provider, url, vendor)
        return endpoint


def _sum(first: Usage | None, second: Usage | None) -> Usage | None:
    return first + second if first and second else first or second


def _joined(first: AssistantTurn, rest: AssistantTurn) -> AssistantTurn:
    """A paused turn and its continuation, as one. Only Anthropic's protocol pauses."""
    said = [{"type": "text", "text": rest.text}] if rest.text.strip() else []
    blocks = unpack_reasoning(MESSAGES, first) + (unpack_reasoning(MESSAGES, rest) or said)
    usage = _sum(first.usage, rest.usage)
    cost = None if first.cost is None or rest.cost is None else first.cost + rest.cost
    return AssistantTurn(
        first.text + rest.text, rest.calls, usage, cost, reasoning=pack_reasoning(MESSAGES, blocks)
    )
