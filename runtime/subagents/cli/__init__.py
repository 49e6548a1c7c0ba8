"""The `subagents` command. Each subcommand is a plain function, imported only when it is run."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from cyclopts import App, Group, Parameter, UnknownCommandError

from subagents.cli.exits import exit_code_of
from subagents.errors import InvalidRequest

_COMMANDS = {
    "Run sub-agents": {
        "run": ("run:run", "Run each task in a sub-agent of its own, in parallel."),
        "delegate": ("delegate:delegate", "Have a lead agent split a goal and merge the results."),
        "resume": ("resume:resume", "Finish what interrupted commands left."),
    },
    "Inspect": {
        "check": ("check:check", "Validate a config, a handoff or a task file."),
        "models": ("models:models", "Show aliases, routes, chains, prices and providers."),
        "bench": ("bench:bench", "Measure the runtime on this machine."),
    },
    "Serve": {
        "serve": ("serving:serve", "Run a supervisor with an HTTP API and a dashboard."),
        "mcp": ("serving:mcp", "ToolSet the session tools to an MCP client."),
    },
    "Control a running server": {
        "spawn": ("remote:spawn", "Start a sub-agent."),
        "list": ("remote:list_runs", "List the live and recent runs."),
        "log": ("remote:log", "Show a run's transcript."),
        "steer": ("remote:steer", "Give a run a new instruction."),
        "kill": ("remote:kill", "Stop a run."),
        "wait": ("remote:wait", "Wait for runs to end, and print their results."),
    },
}


def build_app() -> App:
    app = App(
        name="subagents",
        help="Run LLM sub-agents in parallel, and never lose a result.",
        version=partial(version, "trio-subagents"),
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    for place, (title, commands) in enumerate(_COMMANDS.items()):
        group = Group(title, sort_key=place)
        for order, (name, (function, summary)) in enumerate(commands.items()):
            app.command(f"{__name__}.{function}", name, help=summary, group=group, sort_key=order)
    options = Group("Options", sort_key=len(_COMMANDS))
    app["--help"].group = app["--version"].group = options
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    return exit_code_of(partial(_dispatch, arguments))


def _dispatch(arguments: Sequence[str] | None) -> int | None:
    try:
        code: int | None = build_app()(arguments)
    except UnknownCommandError as error:  # whose own text would import every command
        names = ", ".join(name for commands in _COMMANDS.values() for name in commands)
        written = (error.unused_tokens or [""])[0]
        raise InvalidRequest(f'there is no command "{written}" (use {names})') from None
    return code
