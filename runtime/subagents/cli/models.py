"""`subagents models`."""

from collections.abc import Iterator, Sequence

from subagents.cli.exits import run_async
from subagents.cli.flags import ConfigFlag
from subagents.cli.table import plain_table, print_table
from subagents.cli.terminal import say
from subagents.config.loading import load_config
from subagents.config.settings import Agent, Config
from subagents.domain.announce import count
from subagents.errors import InvalidRequest
from subagents.models.backends import has_local_engine
from subagents.models.prices import Prices
from subagents.policy.models import ModelCatalog

_Row = Sequence[str]


class _AsWritten(ModelCatalog):
    """Gives whole chains, with the models that can't be used on this machine."""

    def problem(self, name: str) -> None:
        return None


def models(*, config: ConfigFlag = None) -> None:
    loaded = load_config(config)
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
        ("Provider", "API", "Key"): list(_provider_rows(loaded)),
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


def _provider_rows(config: Config) -> Iterator[_Row]:
    for name, provider in config.providers.items():
        key = config.unresolved(provider.api_key) or ("set" if provider.api_key else "none")
        yield name, provider.api or "", key
