"""The `subagents` command. Each subcommand is a plain function, imported only when it is run.

To add one, give it a module in `commands/` and a row in `_COMMANDS`. Until `main` has set its
signal handlers, Ctrl-C would print a traceback, so this module imports nothing slow.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from subagents.cli.startup import collect_garbage_less_often, importing, raise_file_limit
from subagents.errors import Forbidden, InvalidRequest

if TYPE_CHECKING:
    from cyclopts import App

# By the group that `--help` shows: each name, with its summary.
_COMMANDS = {
    "Run sub-agents": {
        "run": "Run each task in a sub-agent of its own, in parallel.",
        "delegate": "Have a lead agent split a goal and merge the results.",
        "send": "Continue a run's session, and print its answer.",
        "fork": "Try a run again from one of its turns.",
        "retry": "Run a group's members that didn't succeed again.",
        "resume": "Finish what interrupted commands left.",
    },
    "Inspect": {
        "check": "Validate a config, a handoff or a task file.",
        "models": "Show aliases, routes, chains, prices and providers.",
        "bench": "Load-test the runtime, your config or your server.",
    },
    "Serve": {
        "serve": "Run a supervisor with an HTTP API and a dashboard.",
        "mcp": "Offer the session tools to an MCP client.",
        "reload": "Have a live host read its config file again.",
        "copy-state": "Copy a stopped store to or from PostgreSQL.",
    },
    "Watch and control runs": {
        "spawn": "Start a sub-agent on a server.",
        "list": "List the live and recent runs.",
        "log": "Show a run's transcript and outcome.",
        "result": "Print a run's result, or write a group's to a file.",
        "usage": "Show tokens and cost, by day and model.",
        "steer": "Give a run a new instruction.",
        "pause": "Hold runs, groups, a tenant or everything.",
        "unpause": "Let what was paused go on.",
        "update": "Change a run's model, budget or priority, or a group's caps.",
        "kill": "Stop a run or a group.",
        "wait": "Wait for runs to end, and print their results.",
    },
    "Settle questions": {
        "questions": "List the open questions and approvals.",
        "approve": "Let a call run.",
        "deny": "Refuse a call.",
        "answer": "Answer a sub-agent's question.",
    },
}
# The module and function of each command that isn't simply `commands.NAME:NAME`.
_ELSEWHERE = {
    "list": ("list", "list_runs"),
    "unpause": ("pause", "unpause"),
    **{name: ("questions", name) for name in ("approve", "deny", "answer")},
}
# A sub-agent may not start, pause or update runs, settle questions, or change a config or store.
_NOT_FOR_CHILDREN = {
    *("run", "delegate", "send", "fork", "retry", "resume", "serve", "mcp", "spawn"),
    *("approve", "deny", "answer", "pause", "unpause", "update", "reload", "copy_state"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    with importing():
        from subagents.cli.exits import exit_code_of

    raise_file_limit()
    collect_garbage_less_often()
    return exit_code_of(lambda: _dispatch(arguments))


def build_app() -> "App":
    from cyclopts import App, Group, Parameter

    app = App(
        name="subagents",
        help="Run LLM sub-agents in parallel, and never lose a result.",
        help_format="plaintext",  # Markdown takes a sixth of the time to import
        version=_version,
        default_parameter=Parameter(negative=()),
        print_error=False,
        exit_on_error=False,
    )
    for place, (title, commands) in enumerate(_COMMANDS.items()):
        group = Group(title, sort_key=place)
        for order, (name, summary) in enumerate(commands.items()):
            app.command(_function_of(name), name, help=summary, group=group, sort_key=order)
    options = Group("Options", sort_key=len(_COMMANDS))
    app["--help"].group = app["--version"].group = options
    return app


def _function_of(command: str) -> str:
    name = command.replace("-", "_")
    module, function = _ELSEWHERE.get(name, (name, name))
    return f"{__name__}.commands.{module}:{function}"


def _dispatch(arguments: Sequence[str] | None) -> int | None:
    with importing():
        from cyclopts import UnknownCommandError

        if not os.environ.get("SUBAGENTS_CONFIG"):  # an empty one would be taken for a path
            os.environ.pop("SUBAGENTS_CONFIG", None)
        app = build_app()
        try:
            command, bound, _ = app.parse_args(arguments)  # this imports the command's module
        except UnknownCommandError as error:  # its own message would import every command
            names = ", ".join(name for commands in _COMMANDS.values() for name in commands)
            written = (error.unused_tokens or [""])[0]
            raise InvalidRequest(f'there is no command "{written}" (use {names})') from None
        if command in (app.help_print, app.version_print):  # these do little but import
            command(*bound.args, **bound.kwargs)
            return None
        if command.__name__ in _NOT_FOR_CHILDREN:
            refuse_in_a_child(command.__name__.replace("_", "-"))
    code: int | None = command(*bound.args, **bound.kwargs)
    return code


def refuse_in_a_child(name: str) -> None:
    from subagents.tools.shell.child_mark import MARK_VARIABLE

    if MARK_VARIABLE in os.environ:
        raise Forbidden(f"a sub-agent can't use `subagents {name}` ({MARK_VARIABLE} is set)")


def _version() -> str:
    from importlib.metadata import version

    return version("trio-subagents")
