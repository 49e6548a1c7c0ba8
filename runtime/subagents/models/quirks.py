"""How models and servers differ, as data. A model's `compat` in the config overrides the table."""

import re
from typing import Any
from urllib.parse import urlsplit

import attrs
import msgspec

from subagents.config.schema import Count, Thinking
from subagents.config.settings import Config, ModelInfo
from subagents.models.protocol import ModelError
from subagents.policy.models import LOCAL_PROVIDER

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_HOSTED_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}


class Quirks(msgspec.Struct, frozen=True, rename="camel"):
    """The defaults suit a server and a model that we know nothing about."""

    supports_tools: bool = True
    supports_images: bool = False
    supports_temperature: bool = True
    supports_usage_in_streaming: bool = True
    supports_prompt_cache_key: bool = False
    supports_cache_control: bool = True
    supports_reasoning_effort: bool = True
    supported_reasoning_efforts: tuple[str, ...] = ("low", "medium", "high")
    requires_assistant_after_tool_result: bool = False
    always_thinks: bool = False
    thinking_format: str = ""
    max_tokens_field: str = "max_tokens"
    default_max_tokens: Count = 8192
    call_id_pattern: str = "[A-Za-z0-9_-]{1,40}"
    extra_body: dict[str, Any] = {}
    extra_assistant_fields: dict[str, Any] = {}
    extra_call_fields: dict[str, Any] = {}
    local_sampling: dict[str, Any] = {}

    def effort(self, thinking: Thinking | None) -> str | None:
        """The model's nearest effort at or above this level, or None to ask for nothing."""
        offered = self.supported_reasoning_efforts
        if thinking is None or not self.supports_reasoning_effort or not offered:
            return None
        if thinking == "off":
            return offered[0] if self.always_thinks or offered[0] == "none" else None
        return next((e for e in _EFFORTS[_EFFORTS.index(thinking) :] if e in offered), offered[-1])


def _efforts(names: str) -> dict[str, Any]:
    return {"supportedReasoningEfforts": names.split()}


# Every row that matches applies, later ones last. A model's pattern is sought in its id.
_BY_MODEL: dict[str, dict[str, Any]] = {
    r"gpt-4o|gpt-4\.|gpt-[5-9]|^o[134](?!-mini)|^o4-mini|claude|gemini": {"supportsImages": True},
    r"codex-spark": {"supportsImages": False},
    r"gpt-[34]|gpt-5-chat|claude-3-(?!7)": {"supportsReasoningEffort": False},
    r"gpt-[5-9]|^o[134]": {
        "alwaysThinks": True,
        "supportsTemperature": False,
        "maxTokensField": "max_completion_tokens",
    },
    r"gpt-5(-mini|-nano|-20|$)": _efforts("minimal low medium high"),
    r"gpt-5\.1": _efforts("none low medium high"),
    r"gpt-5\.[2-9]": _efforts("none low medium high xhigh"),
    r"gpt-5\.1-codex": _efforts("low medium high"),
    r"gpt-5\.[2-9]-codex|gpt-[6-9]": _efforts("low medium high xhigh"),
    r"gpt-5\.\d-pro": _efforts("medium high xhigh"),
    r"gpt-5-pro": _efforts("high"),
    r"gpt-5\.\d-chat": _efforts("medium"),
    r"claude-3-(?![57])": {"defaultMaxTokens": 4096},
    r"claude-(3-7|[a-z]+-[4-9])": {"defaultMaxTokens": 32_000},
    r"claude-[a-z]+-(4[-.][6-9]|[5-9])": {
        "thinkingFormat": "adaptive",
        "defaultMaxTokens": 64_000,
        **_efforts("low medium high max"),
    },
    r"claude-[a-z]+-(4[-.][7-9]|[5-9])": {
        "supportsTemperature": False,
        **_efforts("low medium high xhigh max"),
    },
    r"claude-[a-z]+-[5-9]": {"alwaysThinks": True},
    r"kimi": {"callIdPattern": ".{1,40}"},  # it gets confused unless its own ids come back
    r"qwen3": {"localSampling": {"temperature": 0.7, "top_p": 0.8, "top_k": 20}},
    r"smollm2-135m": {
        "supportsTools": False,
        "defaultMaxTokens": 512,
        # Left alone it loops until the cap. Token 2 ends a reply.
        "localSampling": {"temperature": 0, "frequency_penalty": 0.4, "logit_bias": {"2": 4}},
    },
}
_BY_HOST: dict[str, dict[str, Any]] = {
    "api.openai.com": {"maxTokensField": "max_completion_tokens", "supportsPromptCacheKey": True},
    "api.mistral.ai": {
        "callIdPattern": "[A-Za-z0-9]{9}",
        "supportsUsageInStreaming": False,
        "requiresAssistantAfterToolResult": True,
    },
    "api.deepseek.com": {"extraAssistantFields": {"reasoning_content": ""}},
    "generativelanguage.googleapis.com": {
        # Google's stand-in for the signature that a call made by another model lacks.
        "extraCallFields": {
            "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
        }
    },
}


@attrs.frozen
class Target:
    """One model: what the config says about it, and its quirks."""

    info: ModelInfo
    quirks: Quirks

    @property
    def temperature(self) -> float | None:
        return self.info.temperature if self.quirks.supports_temperature else None


def is_local(config: Config, name: str) -> bool:
    """Whether `name` runs on the embedded engine. A configured provider may take its prefix."""
    return name.startswith(f"{LOCAL_PROVIDER}/") and LOCAL_PROVIDER not in config.providers


def base_url(config: Config, provider_name: str) -> str:
    """Where a provider's requests go, or "" if nowhere. Only its name can imply a hosted one."""
    provider = config.providers.get(provider_name)
    if provider is None:
        return ""
    hosted = (url for name, url in _HOSTED_URLS.items() if provider_name.startswith(name))
    return provider.base_url or next(hosted, "")


def find_target(config: Config, name: str) -> Target:
    """Raises `ModelError` if the model's `compat` holds a bad value."""
    info = config.model(name)
    found: dict[str, object] = {}
    for pattern, row in _BY_MODEL.items():
        if re.search(pattern, info.id.lower()):
            found |= row
    found |= _BY_HOST.get(urlsplit(base_url(config, info.provider)).hostname or "", {})
    if info.images is not None:
        found["supportsImages"] = info.images
    if info.reasoning is not None:
        found["supportsReasoningEffort"] = info.reasoning
    try:
        quirks = msgspec.convert({**found, **info.compat}, Quirks)
        re.compile(quirks.call_id_pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise ModelError(f"its compat setting is invalid: {error}") from None
    return Target(info, quirks)
