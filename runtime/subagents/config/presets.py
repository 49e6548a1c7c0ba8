"""The providers that need no block in a config: where each is, and which variable has its key."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

import attrs
from msgspec.structs import replace

from subagents.config.clouds import AZURE, BEDROCK, CHAT, MESSAGES, RESPONSES, VERTEX, Cloud
from subagents.config.schema import Provider

# The headers in which a config may put its key.
KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")


@attrs.frozen
class Preset:
    """One well-known provider. `id` also selects its rows in the table of quirks.

    `hosts` is a pattern for its other host names, at which `price_list` applies too.
    `token_variable` holds a bearer token, which is used if there is no key.
    """

    id: str
    url: str
    key_variables: tuple[str, ...]
    api: str = CHAT
    other_names: tuple[str, ...] = ()
    needs_key: bool = True
    hosts: str = ""
    price_list: str | None = None
    token_variable: str = ""
    url_variable: str = ""
    cloud: Cloud | None = None

    @property
    def address_variables(self) -> list[str]:
        """The variables that must be set, for a preset that has no fixed address."""
        blanks = self.cloud.variables.values() if self.cloud else ()
        return [names[0] for names in blanks] or [self.url_variable]


@attrs.frozen
class Route:
    """The protocol and address for one model. If `is_guess`, the server may have only Chat."""

    api: str
    url: str
    model_id: str
    is_guess: bool = False


_ALL = (
    Preset(
        "openai",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        RESPONSES,
        hosts=r"[\w-]+\.api\.openai\.com",
        price_list="openai",
    ),
    Preset(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY",),
        MESSAGES,
        token_variable="ANTHROPIC_AUTH_TOKEN",
    ),
    Preset(
        "azure",
        "",
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        other_names=("azure-openai",),
        hosts=r".+\.(openai\.azure|cognitiveservices\.azure|services\.ai\.azure)\.(com|us|cn)",
        price_list="azure",
        url_variable="AZURE_OPENAI_ENDPOINT",
        cloud=AZURE,
    ),
    Preset(
        "bedrock",
        "",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        other_names=("amazon-bedrock",),
        hosts=r"bedrock-mantle\.[\w-]+\.api\.aws|bedrock-runtime(-fips)?\.[\w-]+\.amazonaws\.com",
        price_list="aws",
        cloud=BEDROCK,
    ),
    Preset(
        "vertex",
        "",
        ("CLOUDSDK_AUTH_ACCESS_TOKEN", "GOOGLE_OAUTH_ACCESS_TOKEN"),
        other_names=("google-vertex",),
        hosts=r"([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com",
        price_list="google",
        cloud=VERTEX,
    ),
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
    Preset("kimi", "https://api.kimi.com/coding", ("KIMI_API_KEY",), MESSAGES, ("kimi-coding",)),
    Preset("minimax", "https://api.minimax.io/anthropic", ("MINIMAX_API_KEY",), MESSAGES),
    Preset("together", "https://api.together.xyz/v1", ("TOGETHER_API_KEY",)),
    Preset("cerebras", "https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",)),
    Preset(
        "ollama",
        "http://127.0.0.1:11434/v1",
        ("OLLAMA_API_KEY",),
        needs_key=False,
        hosts=".+:11434",
        url_variable="OLLAMA_HOST",
    ),
)
PRESETS = {name: preset for preset in _ALL for name in (preset.id, *preset.other_names)}
KEY_VARIABLES = tuple(v for p in _ALL for v in (*p.key_variables, p.token_variable) if v)

# These two names also stand for a protocol, so a provider that bears one may be anyone's server.
_PROTOCOL_OWNERS = ("openai", "anthropic")
_BY_HOST = {urlsplit(preset.url).netloc: preset for preset in _ALL if preset.url}
_OLLAMA, _GOOGLE = PRESETS["ollama"], PRESETS["google"]
_OLLAMA_PATH = re.compile(r"(/api|/v1)?/*$")
# Azure's portal shows a deployment's whole address, which people paste as the resource's endpoint.
_AZURE_TARGET = re.compile(r"(?<=[^/])/(openai|anthropic|api/projects)([/?].*)?$")
# Over Chat Completions, these models refuse tools while they reason, or aren't served at all.
_NEEDS_RESPONSES = re.compile(r"gpt-(5\.[4-9]|[6-9])|gpt-5.*-(codex|pro)")


def with_presets(
    configured: Mapping[str, Provider], environ: Mapping[str, str]
) -> dict[str, Provider]:
    """The configured providers and the presets, each with its key and its address filled in."""
    names = dict.fromkeys([*configured, *PRESETS])
    return {name: _filled(name, configured.get(name) or Provider(), environ) for name in names}


def address(name: str, provider: Provider) -> str:
    """Where a provider's requests go, or "" if nowhere. Only its name can imply an address."""
    if provider.base_url:
        return provider.base_url
    preset = PRESETS.get(next((o for o in _PROTOCOL_OWNERS if name.startswith(o)), name))
    return preset.url if preset else ""


def preset_behind(name: str, provider: Provider) -> Preset | None:
    """The preset whose server answers a provider's requests, by its address or else its name."""
    if provider.api == "ollama":
        return _OLLAMA
    by_name = None if name in _PROTOCOL_OWNERS else PRESETS.get(name)
    return preset_at(address(name, provider)) or by_name


def preset_at(url: str) -> Preset | None:
    host = _host(url)
    others = (preset for preset in _ALL if preset.hosts and re.fullmatch(preset.hosts, host))
    return _BY_HOST.get(host) or next(others, None)


def is_hosted(name: str, provider: Provider) -> bool:
    """Whether a provider is at the address that its name implies, and not at a user's server."""
    preset = PRESETS.get(name)
    if preset and preset.cloud and provider.base_url:
        return preset_at(provider.base_url) is preset
    return not provider.base_url


def has_key(provider: Provider) -> bool:
    in_url = "@" in (provider.base_url or "").partition("//")[2].partition("/")[0]
    in_header = any(name.lower() in KEY_HEADERS for name in provider.headers)
    return bool(provider.api_key) or in_header or in_url


def route(name: str, provider: Provider, model_id: str, api: str | None) -> Route:
    """`api` is the protocol that the config names, if it does."""
    url, preset = address(name, provider), preset_behind(name, provider)
    if preset and preset.cloud and (found := preset.cloud.locate(url, model_id)):
        service, url = found
        sent_id = model_id if "/" in model_id else service.publisher + model_id
        return Route(api or service.api, url, sent_id, not api and service.api == RESPONSES)
    if api:
        return Route(CHAT if api == provider.api == "ollama" else api, url, model_id)
    if name == "anthropic":
        return Route(MESSAGES, url, model_id)
    if preset is None or preset.cloud:
        if _NEEDS_RESPONSES.search(model_id.lower()):
            return Route(RESPONSES, url, model_id, is_guess=True)
    elif url.startswith(preset.url) or preset.id == "openai":
        return Route(preset.api, url, model_id)
    # Any other address may have only Chat, even where the preset prefers another protocol.
    return Route(CHAT, url, model_id)


def _filled(name: str, provider: Provider, environ: Mapping[str, str]) -> Provider:
    url, key = provider.base_url, provider.api_key
    if preset := PRESETS.get(name):
        url = url or environ.get(f"{name.upper().replace('-', '_')}_BASE_URL")
        if not url and (written := environ.get(preset.url_variable, "").strip()):
            url = _ollama_address(written) if preset is _OLLAMA else _AZURE_TARGET.sub("", written)
        url = preset.cloud.address(url, environ) if preset.cloud else url
        # A cloud's block that has its key in a header must not get another account's beside it.
        if not (preset.cloud and has_key(provider)):
            key = key or next(filter(None, map(environ.get, preset.key_variables)), None)
        token = environ.get(preset.token_variable, "").strip()
        if token and not key and not has_key(replace(provider, base_url=url)):
            headers = provider.headers | {"authorization": f"Bearer {token}"}
            provider = replace(provider, headers=headers)
    provider = replace(provider, base_url=url, api_key=key.strip() if isinstance(key, str) else key)
    if chat_url := _chat_address(name, provider):
        own = provider.api
        models = tuple(replace(m, api=None) if m.api == own else m for m in provider.models)
        return replace(
            provider, api=own if own == "ollama" else CHAT, base_url=chat_url, models=models
        )
    return provider


def _ollama_address(written: str) -> str:
    """`OLLAMA_HOST` may lack a scheme, host or port, and may be where the server listens."""
    scheme, _, rest = written.rpartition("://")
    host, slash, path = rest.partition("/")
    host = re.sub(r"^(0\.0\.0\.0|\[::\]|)(?=:\d+$|$)", "127.0.0.1", host, count=1)
    if not scheme and not re.search(r":\d+$", host):
        host += ":11434"
    return _OLLAMA_PATH.sub("/v1", f"{scheme or 'http'}://{host}{slash}{path}", count=1)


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
    return re.split("[/?#]", url.partition("://")[2])[0].rpartition("@")[2].lower()
