"""`@tool`: a `Tool` from a function's signature and docstring."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, cast, get_args, get_type_hints, overload

import attrs

from subagents.domain.python_types import to_json
from subagents.domain.schemas import ToolSchema
from subagents.runloop import in_thread
from subagents.tools.arguments import Foreign
from subagents.tools.parameters import REQUIRED, Parameter, Signature
from subagents.tools.tool import Tool, ToolContext, ToolOutput

Function = Callable[..., Any]

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@overload
def tool(
    function: Function,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    ordered: bool = False,
    ask: bool | Function = False,
) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    ordered: bool = False,
    ask: bool | Function = False,
) -> Callable[[Function], Tool]: ...
def tool(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    ordered: bool = False,
    ask: bool | Function = False,
) -> Tool | Callable[[Function], Tool]:
    """Make a `Tool`, as `@tool` or `@tool(...)`.

    The model's arguments are checked against the annotations, which may be Pydantic's, and a call
    with an argument that the function lacks is not run. A parameter of type `ToolContext` gets the
    caller's, and neither it nor what a partial has bound is shown to the model. A result that isn't
    text or a `ToolOutput` is sent as JSON.

    A kill or a timeout cancels an async function. A plain one runs in a thread, which they abandon.
    A virtual clock doesn't wait for threads, so test a plain function on the real one.

    Args:
        function: A function, a bound method or a `functools.partial`.
        name, description: What the model is told. By default, the function's name and docstring.
        idempotent: Run a call again if the host died during it. An approved call never runs twice.
        ordered: Calls to such tools in one reply run one at a time, in the model's order.
        ask: Have a call wait for a stored approval. It may be a quick, plain function that says
            which calls do. That takes some of the tool's parameters by name, or else one dict of
            them all, converted and with the defaults filled in. If it raises, the call fails
            without running.

    Raises `TypeError` for a function that a model couldn't call.
    """

    def decorate(function: Function) -> Tool:
        made, parameters = _function_tool(function, name, description, aliases={}, foreign={})
        test = ask if isinstance(ask, bool) else _approval_test(ask, made.name, parameters)
        return attrs.evolve(made, idempotent=idempotent, ordered=ordered, ask=test)

    return decorate if function is None else decorate(function)


def builtin_tool(
    method: Function,
    aliases: Mapping[str, str],
    foreign: Mapping[str, Foreign] = {},
    *,
    idempotent: bool = False,
    ordered: bool = True,
) -> Tool:
    """One of our own tools, which also takes the argument names that other agents' prompts use."""
    unbound = getattr(method, "__func__", method)
    if unbound not in _builtin_calls:  # A schema is slow to work out, and every reload asks again.
        made, _ = _function_tool(method, None, None, aliases, foreign)
        _builtin_calls[unbound] = made.schema, attrs.evolve(cast(_Call, made.run), function=unbound)
    schema, call = _builtin_calls[unbound]
    return Tool(
        schema,
        attrs.evolve(call, function=method),
        any_loop=call.is_async,
        parse=call.signature.parse,
        idempotent=idempotent,
        ordered=ordered,
        origin="builtin",
    )


@attrs.frozen
class _ApprovalTest:
    """A host's `ask` function. It gets the arguments that `names` lists or, with None, a dict."""

    function: Function
    names: tuple[str, ...] | None
    defaults: dict[str, Any]

    def __call__(self, given: dict[str, Any]) -> object:
        arguments = self.defaults | given
        if self.names is None:
            return self.function(arguments)
        return self.function(**{name: arguments[name] for name in self.names})


def _approval_test(ask: Function, tool_name: str, parameters: list[Parameter]) -> _ApprovalTest:
    if not callable(ask) or inspect.iscoroutinefunction(ask):
        raise TypeError(f'tool "{tool_name}": ask must be True, False or a plain function')
    offered = [parameter.keyword for parameter in parameters]
    defaults = {each.keyword: each.default for each in parameters if each.default is not REQUIRED}
    signature = inspect.signature(ask)
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    names = tuple(name for name in offered if takes_all or name in signature.parameters)
    with suppress(TypeError):
        signature.bind(**dict.fromkeys(names))
        return _ApprovalTest(ask, names, defaults)
    with suppress(TypeError):
        signature.bind({})
        if not names:
            return _ApprovalTest(ask, None, defaults)
    raise TypeError(
        f'tool "{tool_name}": ask must take one dict, or some of these: {", ".join(offered)}'
    )


@attrs.frozen
class _Call:
    function: Function
    is_async: bool
    signature: Signature
    context_names: tuple[str, ...]

    async def __call__(self, given: dict[str, Any], context: ToolContext) -> str | ToolOutput:
        keywords = self.signature.parse(given) | dict.fromkeys(self.context_names, context)
        if self.is_async:
            result = await self.function(**keywords)
        else:
            result = await in_thread(partial(self.function, **keywords))
        return result if isinstance(result, str | ToolOutput) else to_json(result, str)


_builtin_calls: dict[Function, tuple[ToolSchema, _Call]] = {}


def _function_tool(
    function: Function,
    name: str | None,
    description: str | None,
    aliases: Mapping[str, str],
    foreign: Mapping[str, Foreign],
) -> tuple[Tool, list[Parameter]]:
    import docstring_parser

    if not callable(function) or isinstance(function, type):
        raise TypeError(f"@tool takes a function, not {function!r}; options go by keyword")
    inner, bound = _unwrap(function)
    name = name or getattr(inner, "__name__", type(inner).__name__)
    if not _VALID_NAME.fullmatch(name):
        raise TypeError(f'tool "{name}": a name must match {_VALID_NAME.pattern}; pass name=...')
    body = inner if inspect.isroutine(inner) else inspect.unwrap(type(inner).__call__)
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise TypeError(f'tool "{name}": a tool returns its result, so it can\'t be a generator')

    docs = docstring_parser.parse(inspect.getdoc(inner) or "")
    meanings = {documented.arg_name: documented.description for documented in docs.params}
    parameters: list[Parameter] = []
    context_names: list[str] = []
    for key, declared in inspect.signature(function).parameters.items():
        if key in bound:
            continue
        default = REQUIRED if declared.default is declared.empty else declared.default
        try:
            kind = _type_of(declared, getattr(body, "__globals__", {}))
            if ToolContext in (kind, *get_args(kind)):
                context_names.append(key)
                continue
            parameters.append(Parameter(key, kind, default, meanings.get(key)))
        except (TypeError, NameError) as error:
            raise TypeError(f'tool "{name}", parameter "{key}": {error}') from None

    signature = Signature(parameters, aliases, foreign)
    schema = ToolSchema(name, description or (docs.description or "").strip(), signature.schema)
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(body)
    call = _Call(function, is_async, signature, tuple(context_names))
    return Tool(schema, call, any_loop=is_async, parse=signature.parse), parameters


def _unwrap(function: Function) -> tuple[Function, set[str]]:
    """What is under any partials and decorators, and the keywords that the partials have bound."""
    bound: set[str] = set()
    while isinstance(function := inspect.unwrap(function), partial):
        bound |= function.keywords.keys()
        function = function.func
    return function, bound


def _type_of(declared: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    if declared.kind not in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
        raise TypeError(f"a model names each argument, so it can't be {declared.kind.description}")
    if declared.annotation is declared.empty:
        if declared.name in ("self", "cls"):
            raise TypeError("decorate the bound method instead, as in tool(instance.method)")
        return Any
    # One at a time, as the return type and the bound parameters' types need not be importable.
    holder = SimpleNamespace(__annotations__={"kind": declared.annotation})
    return get_type_hints(holder, namespace, include_extras=True)["kind"]
