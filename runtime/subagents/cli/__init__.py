"""The `subagents` command. Each subcommand is a plain function, imported only when it is run."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from cyclopts import App, Group, Parameter

from subagents.cli.exits import exit_code_of

_COMMANDS = {
    "Run sub-agents": {
        "run": ("running:run", "Run each task in a sub-agent of its own, in parallel."),
        "delegate": ("running:delegate", "Have a lead agent split a goal and merge the results."),
        "resume": ("running:resume", "Finish what interrupted commands left."),
    },
    "Inspect": {
        "check": ("check:check", "Validate a config, a handoff or a task file."),
        "models": ("models:models", "Show aliases, routes, chains, prices and providers."),
        "bench": ("bench:bench", "Measure the runtime on this machine."),
    },
    "Serve": {
        "serve": ("serving:serve", "Run a supervisor with an HTTP API and a dashboard."),
        "mcp": ("serving:mcp", "Offer the session tools to an MCP client."),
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
    return exit_code_of(lambda: build_app()(arguments))
