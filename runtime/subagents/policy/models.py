"""From the names that users write to a chain of usable `provider/model` names."""

import re
from collections.abc import Iterable, Sequence
from datetime import date
from typing import Literal

import attrs

from subagents.bounded_cache import BoundedCache
from subagents.config.presets import PRESETS, address, has_key, is_hosted, preset_behind
from subagents.config.schema import ModelChoice, Provider
from subagents.config.settings import Agent, Config
from subagents.domain.text import one_line
from subagents.errors import Forbidden, InvalidRequest, missing_extra
from subagents.policy.retired_models import is_retired
from subagents.policy.tool_names import matches

LOCAL_PROVIDER = "local"
TINY_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_MODEL = "local/HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_LOCAL_MODEL = "local/Qwen/Qwen3-1.7B"
APIS = ("openai-completions", "openai-responses", "anthropic-messages")

# Where a caller's keys come from: the config, the host's `credentials` hook, or nowhere.
KeySource = Literal["config", "hook", "none"]

_HOSTED_DEFAULTS = {"anthropic": "anthropic/claude-sonnet-5-6", "openai": "openai/gpt-6.2-sol"}
_BUILTIN_ALIASES = {
    "tiny": TINY_MODEL,
    "small": SMALL_MODEL,
    "local": DEFAULT_LOCAL_MODEL,
    "sonnet": "anthropic/claude-sonnet-5-6",
    "opus": "anthropic/claude-opus-5-6",
    "haiku": "anthropic/claude-haiku-5-5",
}
_NO_MODEL = (
    "no model is configured. Set ANTHROPIC_API_KEY or OPENAI_API_KEY; or set OPENAI_BASE_URL and "
    'name a model as "openai/<id>"; or set agents.defaults.model in a config file. '
) + missing_extra("Running a model on this machine", "local")


@attrs.frozen
class Chain:
    """The models to try, in order, and warnings of those that are retired or were left out."""

    models: tuple[str, ...]
    warnings: tuple[str, ...] = ()


@attrs.frozen(eq=False)
class ModelCatalog:
    """The models that can be named: the config's, the host's own, and the embedded engine's.

    One with `allow_lists` has only the models that are on all of them, and never names another.
    """

    config: Config
    host_models: tuple[str, ...]
    has_local_engine: bool
    keys: KeySource = "config"
    allow_lists: tuple[tuple[str, ...], ...] = ()
    _chains: BoundedCache[tuple[object, ...], Chain] = attrs.field(factory=BoundedCache, init=False)

    def permits(self, name: str) -> bool:
        if not self.allow_lists:
            return True
        aliases = self._all_aliases()
        return all(
            matches(name, tuple(aliases.get(each.strip().lower(), each) for each in allowed))
            for allowed in self.allow_lists
        )

    def aliases(self) -> dict[str, str]:
        return {alias: name for alias, name in self._all_aliases().items() if self.permits(name)}

    def _all_aliases(self) -> dict[str, str]:
        entries = self.config.document.agents.defaults.models
        return _BUILTIN_ALIASES | {e.alias.lower(): name for name, e in entries.items() if e.alias}

    def known(self) -> list[str]:
        """Every model that the host or the config lists by its full name."""
        providers = self.config.providers.items()
        listed = [f"{name}/{model.id}" for name, provider in providers for model in provider.models]
        entries = self.config.document.agents.defaults.models
        return list(filter(self.permits, dict.fromkeys([*self.host_models, *listed, *entries])))

    def resolve(self, written: str) -> str:
        """The full name of a usable model. Raises `Refused`, and never picks a default."""
        name = self._full_name(written.strip())
        if problem := self.config.unresolved(name) or self.problem(name):
            refusal = InvalidRequest if self.permits(name) else Forbidden
            raise refusal(f'model "{one_line(written, 100)}" can\'t be used: {problem}')
        return name

    def problem(self, name: str) -> str | None:
        """Why a request to this `provider/model` could not even be sent."""
        if not self.permits(name):
            return f"it is not in allowModels (choose from: {self._choices()})"
        if name in self.host_models:
            return None
        prefix, _, model_id = name.partition("/")
        provider = self.config.providers.get(prefix)
        if provider is None and prefix == LOCAL_PROVIDER and model_id:
            return None if self.has_local_engine else missing_extra("it", "local")
        if provider is None and prefix and model_id and name in self.known():
            return f"models.providers.{prefix} is not configured, and there is no such preset"
        preset = PRESETS.get(prefix)
        open_ended = provider and _takes_any_id(prefix, provider)
        if provider is None or not model_id or not (open_ended or name in self.known()):
            return f"it is unknown (choose from: {self._choices()})"
        path = f"models.providers.{prefix}"
        values = (provider.base_url, provider.api_key, *provider.headers.values())
        if unresolved := self.config.unresolved(*values):
            return f"{path}: {unresolved}"
        if (api := self.config.model(name).api) not in APIS:
            return f'{path}.api is "{api}", which is not supported (use {", ".join(APIS)})'
        if not address(prefix, provider):
            needed = " and ".join(preset.address_variables) if preset else ""
            return f"{path}.baseUrl is not set" + (f", nor a valid {needed}" if needed else "")
        if self.keys == "none" and has_key(provider):
            return (
                "the tenant has no key for it. Give open_supervisor a credentials hook, or set "
                "the tenant's sharedKeys"
            )
        needs_key = is_hosted(prefix, provider) and (not preset or preset.needs_key)
        if needs_key and not has_key(provider) and self.keys != "hook":
            return f"{preset.key_variables[0] if preset else f'{path}.apiKey'} is not set"
        if provider.base_url and not provider.base_url.startswith(("http://", "https://")):
            return f"{path}.baseUrl must start with http:// or https://"
        return None

    def could_match(self, entry: str) -> bool:
        """Whether an entry of `allowModels` covers any model that can be named."""
        pattern = self._all_aliases().get(entry.strip().lower(), entry).strip().lower()
        if any(matches(name, (pattern,)) for name in self.known()):
            return True
        open_ended = [n for n, own in self.config.providers.items() if _takes_any_id(n, own)]
        fixed = re.split(r"[*?[]", pattern)[0]
        return any(
            prefix.startswith(fixed)
            if fixed != pattern and "/" not in fixed
            else fixed.startswith(prefix)
            for prefix in (f"{name.lower()}/" for name in (*open_ended, LOCAL_PROVIDER))
        )

    def retirements(self, names: Iterable[str]) -> list[str]:
        """A warning for each of these models that its provider has retired."""
        warnings = []
        for name in names:
            prefix, _, model_id = name.partition("/")
            provider = None if name in self.host_models else self.config.providers.get(prefix)
            preset = preset_behind(prefix, provider) if provider else None
            if preset and is_retired(preset.id, model_id, date.today()):
                current = _HOSTED_DEFAULTS[preset.id]
                warnings.append(f'model "{name}" has been retired; a current one is {current}')
        return warnings

    def chain(
        self,
        agent: Agent,
        model: str | None = None,
        task_type: str | None = None,
        requester_model: str | None = None,
    ) -> Chain:
        """Apply the order of precedence, then find the chosen model's fallbacks."""
        key = (agent, model, task_type, requester_model)
        if (chain := self._chains.get(key)) is None:
            chain = self._chains[key] = self._choose(*key)
        return chain

    def _choose(
        self, agent: Agent, model: str | None, task_type: str | None, requester_model: str | None
    ) -> Chain:
        route = self._route(agent, task_type) if task_type else ModelChoice()
        if model:
            return self._with_fallbacks(model, [])
        from_file = ModelChoice(next(filter(self._is_usable, agent.file_models), None))
        order = [
            route,
            from_file,
            *agent.child_models,
            ModelChoice(requester_model),
            *agent.own_models,
        ]
        chain = self._first_of(order)
        if agent.file_models and not from_file.primary and not route.primary:
            # A published agent file names its author's model. Lacking that only earns a warning.
            warning = (
                f'agent "{agent.id}" asks for the model "{one_line(agent.file_models[0], 100)}", '
                f"which can't be used here, so it gets {chain.models[0]}"
            )
            return Chain(chain.models, (*chain.warnings, warning))
        return chain

    def _is_usable(self, written: str) -> bool:
        try:
            return bool(self.resolve(written))
        except (InvalidRequest, Forbidden):
            return False

    def _first_of(self, order: list[ModelChoice]) -> Chain:
        for position, choice in enumerate(order):
            if choice.primary:
                # An agent may set only `fallbacks`, and inherit the primary from further down.
                earlier = [c for c in order[:position] if c.fallbacks is not None]
                return self._with_fallbacks(choice.primary, earlier + order[position:])
        return self._with_fallbacks(self._default(), order)

    def _with_fallbacks(self, primary: str, settings: Sequence[ModelChoice]) -> Chain:
        models = [self.resolve(primary)]
        entry = self.config.document.agents.defaults.models.get(models[0])
        options = [entry.fallbacks if entry else None, *(s.fallbacks for s in settings)]
        warnings = []
        for fallback in next((option for option in options if option is not None), ()):
            try:
                models.append(self.resolve(fallback))
            except Forbidden:
                pass  # `allowModels` hides it from this caller, so no warning names it
            except InvalidRequest as error:
                warnings.append(f"fallback {error}")
        return Chain(tuple(dict.fromkeys(models)), (*warnings, *self.retirements(models)))

    def _route(self, agent: Agent, task_type: str) -> ModelChoice:
        routes = agent.subagents.routes
        for name, route in routes.items():
            if name.lower() == task_type.strip().lower():
                return ModelChoice(route) if isinstance(route, str) else route
        choices = ", ".join(sorted(routes)) or "none; add them under subagents.routes"
        raise InvalidRequest(f'unknown taskType "{one_line(task_type, 100)}" (routes: {choices})')

    def _default(self) -> str:
        if own := next(filter(self.permits, self.host_models), None):
            return own
        for name, provider in self.config.document.models.providers.items():
            if provider.models and not self.problem(first := f"{name}/{provider.models[0].id}"):
                return first
        for name, default in _HOSTED_DEFAULTS.items():
            if has_key(self.config.providers[name]):
                return default
        if self.has_local_engine and not self.config.providers["openai"].base_url:
            return DEFAULT_LOCAL_MODEL
        raise InvalidRequest(_NO_MODEL)

    def _full_name(self, written: str) -> str:
        known = self.known()
        if written in known:
            return written
        key = written.lower()
        alias = self.aliases().get(key)
        if alias and alias != _BUILTIN_ALIASES.get(key):
            return alias
        same = [name for name in known if key in (name.lower(), name.lower().partition("/")[2])]
        if len(same) > 1:
            raise InvalidRequest(f'model "{written}" is ambiguous (choose from: {", ".join(same)})')
        return same[0] if same else alias or written

    def _choices(self) -> str:
        aliases = [alias for alias, name in self.aliases().items() if self._has_provider(name)]
        open_ended = [
            f"{name}/<id>"
            for name, provider in self.config.providers.items()
            if not provider.models and self._has_provider(name)
        ]
        named = [each for allowed in self.allow_lists for each in allowed if "/" in each]
        local = ["local/<hub id or folder>"] if self.has_local_engine else []
        known = [name for name in self.known() if self._has_provider(name)]
        full_names = filter(self.permits, [*known, *named, *open_ended, *local])
        choices = [*sorted(aliases), *dict.fromkeys(full_names)]
        if self.allow_lists and not choices:
            return "none"
        return one_line(", ".join(choices), 1000) or f"none, as {_NO_MODEL}"

    def _has_provider(self, name: str) -> bool:
        prefix = name.partition("/")[0]
        if provider := self.config.providers.get(prefix):
            if self.keys == "none" and has_key(provider):
                return False
            is_reachable = bool(address(prefix, provider))
            return is_reachable and (has_key(provider) or not is_hosted(prefix, provider))
        return name in self.host_models or (prefix == LOCAL_PROVIDER and self.has_local_engine)


def _takes_any_id(name: str, provider: Provider) -> bool:
    is_known = name in _HOSTED_DEFAULTS or (name in PRESETS and is_hosted(name, provider))
    return is_known or not provider.models
