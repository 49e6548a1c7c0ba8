"""What calls cost and how much a model can read: from the config, else genai-prices' table."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
import trio

from subagents.config.presets import PRESETS, preset_at
from subagents.config.schema import Cost
from subagents.config.settings import Config
from subagents.domain.transcript import Usage
from subagents.models.quirks import is_local
from subagents.runloop import run_blocking

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, ModelPrice

_TABLE_KEYS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_RENTED_MACHINES = ("modal",)  # people run their own servers there, so its prices don't apply
# The table has global prices. OpenAI and Vertex charge a tenth more for newer models in one region.
_REGIONAL_HOST = re.compile(
    r"https://([a-z]{2}\.api\.openai\.|[\w-]+-aiplatform\.|aiplatform\.\w+\.rep\.)"
)
_COSTS_MORE_IN_A_REGION = re.compile(
    r"gpt-(5\.[4-9]|[6-9])|claude-[a-z]+-(4-[5-9]|[5-9])|gemini-[3-9]"
)
_REGIONAL_FACTOR = 1.1
# After this the Gemini API bills Gemini 2.5 as the cheaper models that stand in for it. Vertex
# still serves it at its own price, which the table has only for earlier dates.
_BEFORE_GEMINI_2_5_WAS_REPLACED = datetime(2026, 11, 30, tzinfo=UTC)


@attrs.frozen
class _Tier:
    """USD per million tokens, for a call whose input is over `above` tokens."""

    above: int
    input: float
    output: float
    cache_read: float
    cache_write: float
    per_call: float


@attrs.define
class _Listing:
    """One model. Its tiers are worked out once for each price that comes into force."""

    configured: Cost
    context_window: int | None
    listed: "ModelInfo | None"
    factor: float
    priced_at: datetime | None
    tiers: dict[int, list[_Tier]] = attrs.Factory(dict)


class Prices:
    """Until `load` has run, answers come from the config alone. Unknown is None, never 0."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._table: DataSnapshot | None = None
        self._listing = lru_cache(maxsize=256)(self._new_listing)
        self._loading = trio.Lock()

    @property
    def is_loaded(self) -> bool:
        return self._table is not None

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self._listing.cache_clear()

    async def load(self) -> None:
        """Import the table that genai-prices ships, once, in a thread. It uses no network."""
        if self._table is not None:
            return
        async with self._loading:
            if self._table is None:
                self._table = await run_blocking(_load_table)
                self._listing.cache_clear()

    def knows(self, name: str) -> bool:
        return bool(self._tiers(name))

    def cost(self, name: str, usage: Usage | None) -> float | None:
        """The USD that one call cost."""
        tiers = self._tiers(name)
        if usage is None or not tiers:
            return None
        tier = next(tier for tier in reversed(tiers) if usage.input > tier.above or not tier.above)
        fresh = max(0, usage.input - usage.cache_read - usage.cache_write)
        cached = usage.cache_read * tier.cache_read + usage.cache_write * tier.cache_write
        return (fresh * tier.input + cached + usage.output * tier.output) / 1e6 + tier.per_call

    def rates(self, name: str) -> Cost | None:
        """The prices for a call of ordinary size. Some models charge more for a very long one."""
        if not (tiers := self._tiers(name)):
            return None
        return Cost(tiers[0].input, tiers[0].output, tiers[0].cache_read, tiers[0].cache_write)

    def context_window(self, name: str) -> int | None:
        return self._listing(name).context_window

    def _tiers(self, name: str) -> list[_Tier]:
        listing = self._listing(name)
        listed = listing.listed
        price = listed.get_prices(listing.priced_at or datetime.now(UTC)) if listed else None
        if (tiers := listing.tiers.get(id(price))) is None:
            tiers = listing.tiers[id(price)] = _work_out_tiers(listing, price)
        return tiers

    def _new_listing(self, name: str) -> _Listing:
        info = self._config.model(name)
        listed = self._look_up(info.url, info.id)
        seller = preset.id if (preset := preset_at(info.url)) else ""
        cost = info.cost or (Cost(0, 0) if is_local(self._config, name) else Cost())
        window = info.context_window or (listed.context_window if listed else None)
        if not window and seller == "bedrock":
            window = self._makers_window(info.id)
        whole = cost.input is not None and cost.output is not None
        is_regional = _REGIONAL_HOST.match(info.url) and _COSTS_MORE_IN_A_REGION.search(info.id)
        factor = _REGIONAL_FACTOR if is_regional and not info.cost else 1
        keeps_old_price = seller == "vertex" and "gemini-2.5" in info.id
        priced_at = _BEFORE_GEMINI_2_5_WAS_REPLACED if keeps_old_price else None
        return _Listing(cost, window, None if whole else listed, factor, priced_at)

    def _look_up(self, url: str, model_id: str) -> "ModelInfo | None":
        """The address decides who bills: a name says nothing of whose server it is."""
        if self._table is None or not url:
            return None
        price_list = preset.price_list if (preset := preset_at(url)) else None
        if price_list == "google":  # it has no entries for the GPT models that Vertex resells
            model_id = model_id.removeprefix("google/")
            price_list = "openai" if model_id.startswith("gpt-") else price_list
        with suppress(LookupError):
            seller, listed = self._table.find_provider_model(model_id, None, price_list, url)
            return None if seller.id in _RENTED_MACHINES else listed
        return _without_version(self._table, model_id) if price_list == "aws" else None

    def _makers_window(self, bedrock_id: str) -> int | None:
        maker, _, model_id = bedrock_id.partition(".")
        listed = self._look_up(PRESETS[maker].url, model_id) if maker in PRESETS else None
        return listed.context_window if listed else None


def _without_version(table: "DataSnapshot", model_id: str) -> "ModelInfo | None":
    """Bedrock's Mantle endpoint names a model without the date and version that the table has."""
    versioned = re.compile(rf"(regional\.)?{re.escape(model_id)}(-\d{{8}})?-v?\d:\d")
    models = (model for seller in table.providers if seller.id == "aws" for model in seller.models)
    return next((model for model in models if versioned.fullmatch(model.id)), None)


def _load_table() -> "DataSnapshot":
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


def _work_out_tiers(listing: _Listing, price: "ModelPrice | None") -> list[_Tier]:
    """Plain floats, as genai-prices' own arithmetic costs more CPU than the rest of a turn."""
    rates = [
        getattr(price, key, None) if own is None else own
        for own, key in zip(msgspec.structs.astuple(listing.configured), _TABLE_KEYS, strict=True)
    ]
    if rates[0] is None or rates[1] is None:
        return []
    rates = [rates[0] if rate is None else rate for rate in rates]
    per_thousand_calls = getattr(price, "requests_kcount", None) or 0
    tiers = []
    for above in sorted({0, *(t.start for rate in rates for t in getattr(rate, "tiers", ()))}):
        fresh, output, read, write = (_rate(rate, above) * listing.factor for rate in rates)
        tiers.append(_Tier(above, fresh, output, read, write, _rate(per_thousand_calls, 0) / 1000))
    return tiers


def _rate(rate: Any, above: int) -> float:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= above]
    return float(reached[-1] if reached else getattr(rate, "base", rate))
