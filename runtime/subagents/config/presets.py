"""The providers that need no block in a config: where each is, and which variable has its key."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

import attrs
from msgspec.structs import replace

from subagents.config.schema import Provider

_CHAT, _RESPONSES, _MESSAGES = "openai-completions", "openai-responses", "anthropic-messages"


@attrs.frozen
class Preset:
    """One well-known provider. `id` also selects its rows in the table of quirks."""

    id: str
    url: str
    key_variables: tuple[str, ...]
    api: str = _CHAT
    other_names: tuple[str, ...] = ()
    needs_key: bool = True


_ALL = (
    Preset("openai", "https://api.openai.com/v1", ("OPENAI_API_KEY",), _RESPONSES),
    Preset("anthropic", "https://api.anthropic.com", ("ANTHROPIC_API_KEY",), _MESSAGES),
    Preset("openrouter", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)),
    Preset(
        "google",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        other_names=("gemini",),
    ),
    Preset("xai", "https://api.x.ai/v1", ("XAI_API_KEY",)),
    Preset("groq", "https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
    Preset("mistral", "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",)),
    Preset("deepseek", "https://api.deepseek.com", ("DEEPSEEK_API_KEY",)),
    Preset("zai", "https://api.z.ai/api/paas/v4", ("ZAI_API_KEY", "Z_AI_API_KEY")),
    Preset("moonshot", "https://api.moonshot.ai/v1", ("MOONSHOT_API_KEY",)),
    Preset("kimi", "https://api.kimi.com/coding", ("KIMI_API_KEY",), _MESSAGES, ("kimi-coding",)),
    Preset("minimax", "https://api.minimax.io/anthropic", ("MINIMAX_API_KEY",), _MESSAGES),
    Preset("together", "https://api.together.xyz/v1", ("TOGETHER_API_KEY",)),
    Preset("cerebras", "https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",)),
    Preset("ollama", "http://127.0.0.1:11434/v1", ("OLLAMA_API_KEY",), needs_key=False),
)
PRESETS = {name: preset for preset in _ALL for name in (preset.id, *preset.other_names)}
KEY_VARIABLES = tuple(variable for preset in _ALL for variable in preset.key_variables)

# These two names also stand for a protocol, so a provider that bears one may be anyone's server.
_PROTOCOL_OWNERS = ("openai", "anthropic")
_BY_HOST = {urlsplit(preset.url).netloc: preset for preset in _ALL}
_OLLAMA, _GOOGLE = PRESETS["ollama"], PRESETS["google"]
_OLLAMA_PATH = re.compile(r"(/api|/v1)?/*$")


def with_presets(
    configured: Mapping[str, Provider], environ: Mapping[str, str]
) -> dict[str, Provider]:
    """The configured providers and the presets, each with its key and its protocol filled in."""
    names = dict.fromkeys([*configured, *PRESETS])
    return {name: _filled(name, configured.get(name) or Provider(), environ) for name in names}


def address(name: str, provider: Provider) -> str:
    """Where a provider's requests go, or "" if nowhere. Only its name can imply an address."""
    if provider.base_url:
        return provider.base_url
    preset = PRESETS.get(next((o for o in _PROTOCOL_OWNERS if name.startswith(o)), name))
    return preset.url if preset else ""


def preset_behind(name: str, provider: Provider) -> Preset | None:
    """Whose server answers a provider's requests: its address tells, or else its name."""
    by_name = None if name in _PROTOCOL_OWNERS else PRESETS.get(name)
    return _BY_HOST.get(_host(address(name, provider))) or by_name


def _filled(name: str, provider: Provider, environ: Mapping[str, str]) -> Provider:
    url, key = provider.base_url, provider.api_key
    if preset := PRESETS.get(name):
        url = url or environ.get(f"{name.upper().replace('-', '_')}_BASE_URL")
        key = key or next(filter(None, map(environ.get, preset.key_variables)), None)
    provider = replace(provider, base_url=url, api_key=key.strip() if isinstance(key, str) else key)
    if chat_url := _chat_address(name, provider):
        own = provider.api
        models = tuple(replace(m, api=None) if m.api == own else m for m in provider.models)
        return replace(provider, api=_CHAT, base_url=chat_url, models=models)
    return replace(provider, api=provider.api or _default_api(name, provider))


def _chat_address(name: str, provider: Provider) -> str | None:
    """We don't speak Ollama's own protocol or Google's, but both also offer Chat Completions."""
    url = provider.base_url
    has_no_path = url and url.rstrip("/").count("/") == 2
    if provider.api == "ollama" or (name == "ollama" and not provider.api and has_no_path):
        return _OLLAMA_PATH.sub("/v1", url, count=1) if url else _OLLAMA.url
    if provider.api == "google-generative-ai" and (not url or _host(url) == _host(_GOOGLE.url)):
        return _GOOGLE.url
    return None


def _host(url: str) -> str:
    return url.partition("://")[2].partition("/")[0]


def _default_api(name: str, provider: Provider) -> str:
    if name == "anthropic":
        return _MESSAGES
    # Any other address may have only Chat, even where the preset prefers another protocol.
    preset = preset_behind(name, provider)
    return preset.api if preset and address(name, provider).startswith(preset.url) else _CHAT
