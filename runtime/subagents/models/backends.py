"""Sends a request to its model: one of the host's, a provider's, or the embedded engine's."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import attrs
import trio
from msgspec.structs import replace

from subagents.bounded_cache import BoundedCache
from subagents.config.clouds import MESSAGES
from subagents.config.settings import Config
from subagents.domain.text import one_line
from subagents.domain.transcript import AssistantTurn
from subagents.models.classify import classify_exception
from subagents.models.meter import Meter
from subagents.models.prices import Prices
from subagents.models.protocol import Model, ModelError, ModelRequest
from subagents.models.quirks import Quirks, Target, base_url, find_target, is_local
from subagents.models.tool_offers import ToolOffers
from subagents.models.wire import text_tools
from subagents.models.wire.reply import signs_of_life
from subagents.runloop import import_off_loop

if TYPE_CHECKING:
    from subagents.models.http_models import HttpModels
    from subagents.models.local.engines import LocalEngines

_MAX_ERROR_CHARS = 600


def has_local_engine() -> bool:
    """Whether the `local` extra is installed. It imports nothing."""
    return all(find_spec(module) for module in ("mistralrs", "huggingface_hub"))


class Backends:
    """Every model that a supervisor can call. `open_backends` makes one."""

    def __init__(self, config: Config, host_models: Mapping[str, Model]) -> None:
        self.prices = Prices(config)
        self.tool_offers = ToolOffers()
        self._config = config
        self._host_models = host_models
        self._has_address = lru_cache(maxsize=256)(self._look_for_address)
        self.host_model_names = tuple(host_models)
        self._targets = BoundedCache[str, Target]()
        self._http: HttpModels | None = None
        self._local: LocalEngines | None = None

    def complete(
        self,
        request: ModelRequest,
        on_text: Callable[[str], None],
        key: str | None = None,
        meter: Meter | None = None,
    ) -> Awaitable[AssistantTurn]:
        """Make one attempt. Cancelling it closes its connection. `key` replaces the config's.

        Raises `ModelError`, free of secrets. What a host's own model raises passes through.
        """
        # This isn't async, so that a run holds one coroutine fewer while it waits for its model.
        if (model := self._host_models.get(request.model)) is None:
            return self._call_provider(request, on_text, key, meter or Meter())
        if self._has_address(request.model):  # it is named for a provider, whose prices apply
            return self._call_after_loading_prices(model, request, on_text)
        return model.complete(request, on_text)

    async def _call_after_loading_prices(
        self, model: Model, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        await self.prices.load()
        return await model.complete(request, on_text)

    async def _call_provider(
        self, request: ModelRequest, on_text: Callable[[str], None], key: str | None, meter: Meter
    ) -> AssistantTurn:
        try:
            backend: LocalEngines | HttpModels
            if is_local(self._config, request.model):
                backend = self._local or await self._load_local(on_text)
            else:
                backend = self._http or await self._load_http(on_text)
            target = self._target(request.model)
            if (cap := request.max_output_tokens) and cap != target.info.max_tokens:
                target = Target(attrs.evolve(target.info, max_tokens=cap), target.quirks)
            if key:
                target = attrs.evolve(target, key=key)
            if target.quirks.tool_call_format == "native" or not target.quirks.supports_tools:
                return await backend.complete(request, target, on_text, meter)
            plain = text_tools.as_plain_chat(request, target.quirks)
            if request.tools:  # a call is text here, which the schema would rule out
                plain = replace(plain, output_schema=None)
            turn = await backend.complete(plain, target, text_tools.hiding_calls(on_text), meter)
            return text_tools.with_calls_read(turn)
        except Exception as error:
            cause = error if isinstance(error, ModelError) else classify_exception(error)
        # Raised out here so that it isn't chained to an error that holds the request's headers.
        message = one_line(self._config.redact(str(cause)), _MAX_ERROR_CHARS)
        raise ModelError(
            message,
            cause.kind,
            retry_after=cause.retry_after,
            usage=cause.usage,
            transient=cause.transient,
        )

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self._targets.clear()
        self._has_address.cache_clear()
        self.prices.reconfigure(config)
        if self._http:
            self._http.reconfigure(config)

    def takes_key(self, name: str) -> bool:
        return name not in self._host_models and not is_local(self._config, name)

    def takes_tools(self, name: str) -> bool:
        quirks = self._quirks(name)
        return quirks is None or quirks.supports_tools

    async def context_window(self, name: str, may_load: bool) -> int | None:
        """None if it is unknown. `may_load` allows loading the price table, which is slow."""
        window = self.prices.context_window(name)
        if self._http and (served := self._served_window(name, window)):
            return served[0]
        if window or not (may_load and self._has_address(name)) or self.prices.is_loaded:
            return window
        with suppress(OSError):  # `complete` reports it
            await self.prices.load()
        return self.window_and_source(name)[0]

    def window_and_source(self, name: str) -> tuple[int | None, str]:
        """The window in the config or the price table, unless the server reports a smaller one."""
        listed = self.prices.context_window(name)
        source = "the config" if self._config.model(name).context_window else "the price table"
        return self._served_window(name, listed) or (listed, source)

    def _served_window(self, name: str, listed: int | None) -> tuple[int, str] | None:
        if served := self._http and self._http.windows:
            if (window := served.reported.get(name)) and not (listed and listed < window):
                return window, "the server"
            if not listed and name in served.assumed:
                return served.assumed[name], "Ollama's default, as the server didn't say"
        return None

    def _look_for_address(self, name: str) -> bool:
        return bool(base_url(self._config, name.partition("/")[0]))

    def output_cap(self, name: str, window: int) -> int | None:
        """An output cap that leaves most of the window for the request, if one must be sent."""
        info = self._config.model(name)
        if info.max_tokens:
            return min(info.max_tokens, window // 2)
        needs_one = info.api == MESSAGES or is_local(self._config, name)
        if not (needs_one and (quirks := self._quirks(name))):
            return None
        return min(quirks.default_max_tokens, window // (4 if window < 100_000 else 3))

    def needs_its_reasoning(self, name: str) -> bool:
        """Whether a model stops thinking if the turns of its tool loop lose their reasoning."""
        quirks = self._config.model(name).api == MESSAGES and self._quirks(name)
        return bool(quirks and quirks.thinking_format != "adaptive")

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            for backend in (self._local, self._http):
                if backend:
                    await backend.aclose()

    async def _load_local(self, on_text: Callable[[str], None]) -> "LocalEngines":
        async with signs_of_life(on_text):
            await import_off_loop("subagents.models.local.engines")
        from subagents.models.local.engines import LocalEngines

        self._local = self._local or LocalEngines()  # another call may have come first
        return self._local

    async def _load_http(self, on_text: Callable[[str], None]) -> "HttpModels":
        async with signs_of_life(on_text):
            await import_off_loop("subagents.models.http_models")
        from subagents.models.http_models import HttpModels

        self._http = self._http or HttpModels(self._config, self.prices)
        return self._http

    def _quirks(self, name: str) -> Quirks | None:
        try:
            return None if name in self._host_models else self._target(name).quirks
        except (ModelError, ValueError):
            return None  # `complete` reports the bad setting

    def _target(self, name: str) -> Target:
        if (target := self._targets.get(name)) is None:
            target = self._targets[name] = find_target(self._config, name)
        return target


@asynccontextmanager
async def open_backends(
    config: Config, host_models: Mapping[str, Model]
) -> AsyncIterator[Backends]:
    """Nothing is loaded until a call needs it. Leaving closes it all, even when cancelled."""
    backends = Backends(config, host_models)
    try:
        yield backends
    finally:
        await backends.aclose()
