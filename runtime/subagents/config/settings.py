"""A loaded config: each agent with its defaults applied, and the facts about each model."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import attrs

from subagents.config.presets import route
from subagents.config.schema import (
    AgentTools,
    Compaction,
    Cost,
    Document,
    ModelChoice,
    ModelEntry,
    Provider,
    ProviderModel,
    Sandbox,
    SecretRef,
    Subagents,
    Tenant,
    Tenants,
    Thinking,
    ThinkingSetting,
    ToolLists,
)
from subagents.config.secrets import Secrets

AGENT_ID = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
# A variable that is still written like this after loading is not set.
UNSET_VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")


def thinking_level(setting: ThinkingSetting | None) -> Thinking | None:
    """Map the levels that only OpenClaw has onto the nearest of ours."""
    if setting == "adaptive":
        return "medium"
    return "xhigh" if setting == "max" else setting


@attrs.frozen
class ToolLimit:
    """The restrictions on tools that one block of the config makes. `path` is its key path.

    With `model`, a provider or a `provider/model`, it binds only the children that may use it.
    """

    path: str
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    profile: str | None = None
    also_allow: tuple[str, ...] = ()
    binds: Literal["all", "parent", "children", "sandboxed"] = "all"
    model: str | None = None
    ask: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: str, lists: ToolLists, **others: Any) -> "ToolLimit":
        return cls(
            path, lists.allow, lists.deny, also_allow=lists.also_allow, ask=lists.ask, **others
        )


@attrs.frozen
class Restrictions:
    """One agent's restrictions from the keys that `config/importers/openclaw.py` reads.

    `refusal` says why it can't be spawned, and `threads_off_by` is the key that forbids threads.
    """

    tool_limits: tuple[ToolLimit, ...] = ()
    exec_seconds: float | None = None
    allowed_models: tuple[str, ...] | None = None
    refusal: str | None = None
    threads_off_by: str | None = None
    # Set if it runs as an ACP agent: its entry in `acp.agents`, or "" for the one with its own id.
    acp_agent: str | None = None


@attrs.frozen(eq=False)
class Agent:
    """One agent's settings, defaults applied."""

    id: str
    name: str | None
    workspace: str | None
    instructions: str
    sandbox: Sandbox
    tools: AgentTools
    subagents: Subagents
    # Each pair is (the agent's own, the default): fallbacks are inherited apart from the primary.
    child_models: tuple[ModelChoice, ModelChoice]
    own_models: tuple[ModelChoice, ModelChoice]
    read_paths: tuple[str, ...] = ()
    allow_workspaces: tuple[str, ...] = ()
    restrictions: Restrictions = Restrictions()
    description: str = ""
    # Candidate names for the model in its Markdown definition. The first usable one is chosen.
    file_models: tuple[str, ...] = ()
    compaction: Compaction = attrs.Factory(Compaction)
    # Whether the config itself sets `sandbox.mode` to "off", which then holds for tenants too.
    declines_sandbox: bool = False

    @property
    def is_sandboxed(self) -> bool:
        return self.sandbox.mode != "off"


@attrs.frozen
class ModelInfo:
    """What the config says about one `provider/model`. None means that it doesn't say."""

    name: str
    provider: str
    id: str
    api: str
    api_is_guess: bool
    url: str
    context_window: int | None
    max_tokens: int | None
    temperature: float | None
    thinking: Thinking | None
    cost: Cost | None
    images: bool | None
    reasoning: bool | None
    compat: Mapping[str, object]


class TenantFolder(NamedTuple):
    """A tenant's own workspace or, with the tenant "", a place where we make one for each."""

    tenant: str
    path: str


@attrs.frozen(eq=False, repr=False)
class Config:
    """Everything that a supervisor is configured with. It can be pickled."""

    document: Document
    agents: Mapping[str, Agent]
    defaults: Agent
    default_agent: str
    current_dir: str
    providers: Mapping[str, Provider]
    files: tuple[str, ...]
    ignored: tuple[str, ...]
    warnings: tuple[str, ...]
    unset_variables: frozenset[str]
    hidden: Secrets
    tenants: Tenants
    # The file that it was loaded from, if any.
    path: str | None
    # Where earlier configs, of this supervisor or of its store, put tenants.
    earlier_tenant_folders: tuple[TenantFolder, ...] = ()
    # Whether the host is known to have tenants, though the document may not mention any.
    expects_tenants: bool = False
    # Whether a run that needs host code which is absent here waits, and doesn't fail. A command or
    # a shared owner sets this, as its store may hold the runs of another host.
    leaves_runs_waiting: bool = False
    _models: dict[str, ModelInfo] = attrs.field(factory=dict, init=False)

    @property
    def unset_warnings(self) -> list[str]:
        return [f"the variable {name} is not set" for name in sorted(self.unset_variables)]

    @property
    def all_agents(self) -> tuple[Agent, ...]:
        """The configured agents, after the defaults that any other agent runs on."""
        return self.defaults, *self.agents.values()

    @property
    def has_sandbox(self) -> bool:
        return any(agent.is_sandboxed for agent in self.all_agents)

    def tenant(self, tenant: str) -> Tenant:
        """A tenant's limits. One with no entry has the defaults."""
        return self.tenants.entries.get(tenant, self.tenants.defaults)

    def agent(self, agent_id: str) -> Agent:
        """An agent's settings. One that isn't configured runs on the defaults."""
        return self.agents.get(agent_id, self.defaults)

    def model(self, name: str) -> ModelInfo:
        """Join a model's entry under `agents.defaults.models` with its provider's."""
        if name not in self._models:
            if len(self._models) >= 1024:  # a spawn can name any id of an open-ended provider
                self._models.clear()
            self._models[name] = self._describe_model(name)
        return self._models[name]

    def _describe_model(self, name: str) -> ModelInfo:
        provider_name, _, model_id = name.partition("/")
        provider = self.providers.get(provider_name) or Provider()
        listed = next((m for m in provider.models if m.id == model_id), ProviderModel(model_id))
        entry = self.document.agents.defaults.models.get(name) or ModelEntry()
        way = route(provider_name, provider, model_id, listed.api or provider.api)
        return ModelInfo(
            name=name,
            provider=provider_name,
            id=way.model_id,
            api=way.api,
            api_is_guess=way.is_guess,
            url=way.url if provider_name in self.providers else "",
            context_window=entry.context_window or listed.context_window,
            max_tokens=entry.params.max_tokens or listed.max_tokens,
            temperature=entry.params.temperature,
            thinking=thinking_level(entry.params.thinking),
            cost=entry.cost or listed.cost,
            images=None if listed.input is None else "image" in listed.input,
            reasoning=listed.reasoning,
            compat=listed.compat,
        )

    def unresolved(self, *values: object) -> str | None:
        """Why these config values can't be used, if one needs a variable or secret that we lack."""
        for value in values:
            if isinstance(value, SecretRef):
                return f'a secret with source "{value.source}" can\'t be read; use "${{VARIABLE}}"'
            if self.unset_variables and isinstance(value, str):
                for name in re.findall(r"\$\{([^{}]+)\}", value):
                    if name in self.unset_variables:
                        return f"the environment variable {name} is not set"
        return None

    def redact(self, text: str, shortest: int = 6) -> str:
        """Hide the secrets. One under `shortest` is left, as it would match ordinary words."""
        return self.hidden.redactor(shortest).redact(text)
