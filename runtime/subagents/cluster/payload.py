"""Packs the config and the host's own code for a worker, and names any part that can't go."""

import dataclasses
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct
from ray.cloudpickle import CloudPickler

from subagents.child.resources import ResourceSpec
from subagents.domain.text import one_line
from subagents.errors import ConfigError, describe

_HOOKS = "around_tool or around_model"
_CANT_PACK = (
    "can't be sent to a worker ({}). A lock, a client or a Struct class can stay at the top level "
    "of a module that the workers import, with the code that uses it"
)
_CANT_UNPACK = (
    "can't be loaded on a worker ({}). Install what it imports on every node, or send that with "
    "cluster.ray.runtimeEnv"
)


class _Pickler(CloudPickler):
    """Cloudpickle copies a class that can't be imported. This makes the copy work with msgspec."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is dataclasses.MISSING:  # A copy of it would count as each field's default.
            return "MISSING"
        reduced = super().reducer_override(obj)  # type: ignore[no-untyped-call]
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) > 2:
            if issubclass(obj, Struct):  # its copy would have no fields, and nothing would say so
                raise pickle.PicklingError(f"the Struct {obj.__qualname__} can't be imported")
            attributes, _ = reduced[2]
            attributes.pop("__msgspec_cache__", None)
        return reduced


def pack(resources: ResourceSpec) -> bytes:
    """Each part is pickled separately, so that a `ConfigError` can name the one that fails."""
    payload = io.BytesIO()
    # One pickler for all the parts, so that an object which they share is still shared.
    pickler: pickle.Pickler = _Pickler(payload)  # type: ignore[no-untyped-call]
    pickler.dump(
        (
            resources.config,
            resources.protected,
            [tool.name for tool in resources.tools],
            list(resources.models),
            list(resources.functions),
        )
    )
    pickler.dump(resources.session_tools)
    for tool in resources.tools:
        with _naming_failure(f'the tool "{tool.name}"', _CANT_PACK):
            pickler.dump(tool)
    for name, model in resources.models.items():
        with _naming_failure(f'the model "{name}"', _CANT_PACK):
            pickler.dump(model)
    for name, function in resources.functions.items():
        with _naming_failure(f'the runtime "{name}"', _CANT_PACK):
            pickler.dump(function)
    with _naming_failure(_HOOKS, _CANT_PACK):
        pickler.dump(resources.hooks)
    return payload.getvalue()


def unpack(payload: bytes, scratch: Path) -> ResourceSpec:
    """The resources for one worker. Its siblings' scratch folders, beside its own, are protected.

    Raises `ConfigError`.
    """
    load = pickle.Unpickler(io.BytesIO(payload)).load
    config, protected, tool_names, model_names, function_names = load()
    session_tools, tools, models, functions = load(), [], {}, {}
    for name in tool_names:
        with _naming_failure(f'the tool "{name}"', _CANT_UNPACK):
            tools.append(load())
    for name in model_names:
        with _naming_failure(f'the model "{name}"', _CANT_UNPACK):
            models[name] = load()
    for name in function_names:
        with _naming_failure(f'the runtime "{name}"', _CANT_UNPACK):
            functions[name] = load()
    with _naming_failure(_HOOKS, _CANT_UNPACK):
        hooks = load()
    # What is a real path on the host may lead through a link on this node.
    real = {str(Path(path).resolve()) for path in protected}
    return ResourceSpec(
        config,
        tools,
        models,
        scratch,
        sorted({*protected, *real, str(scratch.parent)}),
        session_tools,
        functions,
        hooks,
    )


@contextmanager
def _naming_failure(part: str, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(f"{part} {problem.format(one_line(describe(error), 300))}") from None
