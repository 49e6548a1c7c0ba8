"""Calls to models that are behind one of the three HTTP protocols."""

from collections.abc import Callable

import attrs
import msgspec
import trio
from msgspec.structs import replace

from subagents.config.settings import Config
from subagents.domain.transcript import AssistantTurn, Usage
from subagents.models import chat, messages, refused_history, responses
from subagents.models.chat_reply import ChatReply
from subagents.models.endpoint import ANTHROPIC, OPENAI, Endpoint, Sdk
from subagents.models.images import ImageFitter, has_images
from subagents.models.prices import Prices
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.quirks import Target, base_url
from subagents.models.replay import Json, keep, kept
from subagents.models.reply import Reply, signs_of_life

_MAX_PAUSES = 8


@attrs.frozen
class _Protocol:
    """Where one protocol's requests go, how they are written, and how its replies are read."""

    sdk: Sdk
    path: str
    build_body: Callable[[ModelRequest, Target], Json]
    reply: Callable[[Callable[[str], None], int], Reply]


_PROTOCOLS = {
    chat.API: _Protocol(OPENAI, "/chat/completions", chat.build_body, ChatReply),
    responses.API: _Protocol(OPENAI, "/responses", responses.build_body, responses.ResponsesReply),
    messages.API: _Protocol(ANTHROPIC, "/v1/messages", messages.build_body, messages.MessagesReply),
}


class HttpModels:
    """The configured providers. Each is set up at its first call."""

    def __init__(self, config: Config, prices: Prices) -> None:
        self._config = config
        self._prices = prices
        self._endpoints: dict[tuple[str, str], Endpoint] = {}
        self._setting_up = trio.Lock()
        self._images = ImageFitter()

    async def complete(
        self, request: ModelRequest, target: Target, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        request = refused_history.as_last_accepted(request)
        if target.quirks.supports_images and has_images(request):
            async with signs_of_life(on_text):
                request = await self._images.fitted(request, target.quirks.max_image_side)
        omitted: list[refused_history.Omission] = []
        while True:
            try:
                turn = await self._exchange(request, target, on_text)
            except ModelError as error:
                if not (omission := refused_history.remedy_for(error, request)):
                    raise
                omitted.append(omission)
                request = refused_history.without(omission, request)
            else:
                return refused_history.with_marks(turn, omitted) if omitted else turn

    async def _exchange(
        self, request: ModelRequest, target: Target, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        """One turn, which takes several requests if the model pauses."""
        protocol = _PROTOCOLS.get(target.info.api or "")
        if protocol is None:
            raise ModelError("it has no configured provider with a supported api")
        key = (target.info.provider, protocol.sdk.module)
        endpoint = self._endpoints.get(key) or await self._set_up(key, protocol.sdk, on_text)
        asked = request
        so_far = AssistantTurn()
        for _ in range(_MAX_PAUSES):
            body = {"model": target.info.id, "stream": True} | protocol.build_body(asked, target)
            content = msgspec.json.encode(body | target.quirks.extra_body)
            reply = protocol.reply(on_text, request.max_reply_bytes)
            try:
                reply.count(so_far.text)
                await endpoint.stream(protocol.path, content, reply)
                turn = reply.finish()
            except ModelError as error:
                error.usage = _sum(so_far.usage, reply.usage)
                raise
            so_far = turn if asked is request else _joined(so_far, turn)
            if not reply.paused or so_far.calls:
                return so_far
            paused = replace(so_far, model=request.model)
            asked = replace(request, messages=(*request.messages, paused))
        raise ModelError(f"the model paused {_MAX_PAUSES} times", usage=so_far.usage)

    async def aclose(self) -> None:
        for endpoint in self._endpoints.values():
            await endpoint.aclose()

    async def _set_up(
        self, key: tuple[str, str], sdk: Sdk, on_text: Callable[[str], None]
    ) -> Endpoint:
        name = key[0]
        provider, url = self._config.providers[name], base_url(self._config, name)
        secrets = provider.api_key, *provider.headers.values()
        if problem := self._config.unresolved(url, *secrets) if url else "baseUrl is not set":
            raise ModelError(f"models.providers.{name}: {problem}")
        async with signs_of_life(on_text), self._setting_up:
            if key not in self._endpoints:
                await self._prices.load()
                self._endpoints[key] = await trio.to_thread.run_sync(
                    Endpoint, name, provider, url, sdk, abandon_on_cancel=True
                )
        return self._endpoints[key]


def _sum(first: Usage | None, second: Usage | None) -> Usage | None:
    return first + second if first and second else first or second


def _joined(first: AssistantTurn, rest: AssistantTurn) -> AssistantTurn:
    """A paused turn and its continuation, as one. Only Anthropic's protocol pauses."""
    said = [{"type": "text", "text": rest.text}] if rest.text.strip() else []
    blocks = kept(messages.API, first) + (kept(messages.API, rest) or said)
    usage = _sum(first.usage, rest.usage)
    return AssistantTurn(
        first.text + rest.text, rest.calls, usage, reasoning=keep(messages.API, blocks)
    )
