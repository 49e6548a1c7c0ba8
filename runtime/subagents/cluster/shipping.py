"""Packs the config and the host's tools and models for a worker, and names any that can't go."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ray.cloudpickle import CloudPickler

from subagents.actors.child.kit import KitSpec
from subagents.core.text import one_line
from subagents.errors import ConfigError, describe

_CANT_PACK = (
    "can't be sent to a worker ({}). Make its locks, connections and clients inside the call, or "
    "keep them in a module that the workers import"
)
_CANT_UNPACK = (
    "can't be loaded on a worker ({}). Install what it imports on every node, or send that with "
    "cluster.ray.runtimeEnv"
)


def pack(kit: KitSpec) -> bytes:
    """Raises `ConfigError`."""
    parcel = io.BytesIO()
    # One pickler for all the parts, so that an object which they share is still shared.
    pickler: pickle.Pickler = CloudPickler(parcel)  # type: ignore[no-untyped-call]
    pickler.dump((kit.config, kit.protected, [tool.name for tool in kit.tools], list(kit.models)))
    for tool in kit.tools:
        with _blame(f'the tool "{tool.name}"', _CANT_PACK):
            pickler.dump(tool)
    for name, model in kit.models.items():
        with _blame(f'the model "{name}"', _CANT_PACK):
            pickler.dump(model)
    return parcel.getvalue()


def unpack(parcel: bytes, scratch: Path) -> KitSpec:
    """The kit for one worker. Its siblings' scratch folders are beside its own, and protected.

    Raises `ConfigError`.
    """
    load = pickle.Unpickler(io.BytesIO(parcel)).load
    config, protected, tool_names, model_names = load()
    tools, models = [], {}
    for name in tool_names:
        with _blame(f'the tool "{name}"', _CANT_UNPACK):
            tools.append(load())
    for name in model_names:
        with _blame(f'the model "{name}"', _CANT_UNPACK):
            models[name] = load()
    # What is a real path on the host may lead through a link on this node.
    real = {str(Path(path).resolve()) for path in protected}
    return KitSpec(config, tools, models, scratch, sorted({*protected, *real, str(scratch.parent)}))


@contextmanager
def _blame(part: str, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(f"{part} {problem.format(one_line(describe(error), 300))}") from None
