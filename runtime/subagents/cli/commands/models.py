"""`subagents models`."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from cyclopts import Parameter

from subagents.cli.exits import FAILED, OK, run_async
from subagents.cli.flags import ConfigFlag
from subagents.cli.output.table import plain_table, print_table
from subagents.cli.output.terminal import say
from subagents.config.loading import load_config
from subagents.config.presets import has_key, is_hosted
from subagents.config.settings import Agent, Config
from subagents.domain.figures import count
from subagents.errors import InvalidRequest
from subagents.models.backends import has_local_engine
from subagents.models.prices import Prices
from subagents.models.probe import Step, probe_model
from subagents.models.quirks import base_url
from subagents.models.transport.network_settings import network_settings
from subagents.policy.models import ModelCatalog

_Row = Sequence[str]


class _AsWritten(ModelCatalog):
    """Gives whole chains, with the models that can't be used on this machine."""

    def problem(self, name: str) -> None:
        return None


def models(
    model: Annotated[
        str | None, Parameter(help="The model to probe. Default: the one that a run would get.")
    ] = None,
    /,
    *,
    probe: Annotated[
        bool, Parameter(help="Make one small round trip with a tool call, and report on it.")
    ] = False,
    config: ConfigFlag = None,
) -> int:
    if probe:
        return _probe(load_config(config), model)
    if model:
        raise InvalidRequest("a model can be named only with --probe")
    _list(load_config(config))
    return OK


def _probe(config: Config, written: str | None) -> int:
    catalog = ModelCatalog(config, (), has_local_engine())
    model = catalog.chain(config.agent(config.default_agent), written).models[0]
    found = run_async(probe_model, config, model)
    if found.steps:
        headers = ("Request", "Seconds", "Tokens in", "Tokens out", "Cost")
        print_table(plain_table(headers, map(_step_row, found.steps)))
        say()
    if found.window:
        say(f"Window: {found.window:,} tokens, from {found.window_source}")
    else:
        say("Window: unknown until a request overflows; set the model's contextWindow")
    if proxy := _proxy_of(config, model):
        say(f"Proxy: {proxy}")
    if found.problem:
        say(config.redact(f"{model} failed: {found.problem}"))
    else:
        say(f"{model} works{', with tools' if found.used_tools else '; it takes no tools'}")
    for warning in catalog.retirements([model]):
        say(warning)
    return FAILED if found.problem else OK


def _proxy_of(config: Config, model: str) -> str:
    try:
        return network_settings(base_url(config, config.model(model).provider)).shown_proxy
    except ValueError:  # the probe reports a malformed address
        return ""


def _step_row(step: Step) -> _Row:
    usage = step.usage
    tokens = (str(usage.input), str(usage.output)) if usage else ("unknown", "unknown")
    cost = "unknown" if step.cost is None else f"${step.cost:.6f}"
    return step.name, f"{step.seconds:.2f}", *tokens, cost


def _list(loaded: Config) -> None:
    prices = Prices(loaded)
    run_async(prices.load)
    catalog, written = ModelCatalog(loaded, (), has_local_engine()), _AsWritten(loaded, (), True)
    agent = loaded.agent(loaded.default_agent)
    routes = {"(default)": _chain(catalog, agent)} | dict(_routes(written, agent))
    chained = [name for chain in routes.values() for name in chain if "/" in name.split()[0]]
    names = list(dict.fromkeys([*catalog.known(), *catalog.aliases().values(), *chained]))
    own = [_chain(written, agent, name) for name in names]
    problems = [(name, problem) for name in names if (problem := catalog.problem(name))]
    tables: dict[_Row, Sequence[_Row]] = {
        ("Model", "Alias", "In $/M", "Out $/M", "Context"): [
            _model_row(name, catalog, prices) for name in names
        ],
        ("Route", "Chain"): [(name, " > ".join(chain)) for name, chain in routes.items()],
        ("Named model", "Falls back to"): [(c[0], " > ".join(c[1:])) for c in own if c[1:]],
        ("Provider", "API", "Key"): list(_provider_rows(loaded, names)),
        ("Can't be used", "Because"): problems,
    }
    for place, (headers, rows) in enumerate(tables.items()):
        if rows:
            if place:
                say()
            print_table(plain_table(headers, ([*map(loaded.redact, row)] for row in rows)))


def _routes(catalog: ModelCatalog, default: Agent) -> Iterator[tuple[str, list[str]]]:
    """The default agent's, then those of the others that differ from them."""
    shared = {name: _chain(catalog, default, route=name) for name in default.subagents.routes}
    yield from shared.items()
    for agent in catalog.config.agents.values():
        for name in agent.subagents.routes:
            if (chain := _chain(catalog, agent, route=name)) != shared.get(name):
                yield f"{name} (agent {agent.id})", chain


def _chain(
    catalog: ModelCatalog, agent: Agent, model: str | None = None, route: str | None = None
) -> list[str]:
    try:
        return list(catalog.chain(agent, model, route).models)
    except InvalidRequest as error:
        return [f"none: {error}"]


def _model_row(name: str, catalog: ModelCatalog, prices: Prices) -> _Row:
    aliases = [alias for alias, target in catalog.aliases().items() if target == name]
    rates, window = prices.rates(name), prices.context_window(name)
    cost = (f"{rates.input:g}", f"{rates.output:g}") if rates else ("unknown", "unknown")
    return name, ", ".join(aliases), *cost, count(window) if window else ""


def _provider_rows(config: Config, models: list[str]) -> Iterator[_Row]:
    named = {"openai", *config.document.models.providers, *(m.partition("/")[0] for m in models)}
    for name, provider in config.providers.items():
        if name not in named and not has_key(provider) and is_hosted(name, provider):
            continue  # a preset that isn't in use
        key = config.unresolved(provider.api_key) or ("set" if has_key(provider) else "none")
        own = [model for model in models if model.partition("/")[0] == name] or [f"{name}/"]
        yield name, ", ".join(sorted({config.model(model).api for model in own})), key
