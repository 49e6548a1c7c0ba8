"""Short ways to call a model from a test: as a whole run, or as a single attempt."""

from subagents import open_supervisor, tool
from subagents.config.loading import load_config
from subagents.domain.transcript import UserTurn
from subagents.models.backends import open_backends
from subagents.models.protocol import ModelError, ModelRequest


@tool
async def lookup(order: int) -> str:
    """Fetch one order."""
    return f"order {order} shipped"


async def run_task(config, task="Check the orders", *, tools=(lookup,), **options):
    """The outcome of one run."""
    async with open_supervisor(config, tools=tools) as supervisor:
        run = await supervisor.requester().spawn(task, **options)
        return await run.wait()


async def attempt(config, *messages, model="lab/big", on_text=lambda text: None, **fields):
    """The turn or the `ModelError` of one request, free of the waits that follow a failure."""
    request = ModelRequest(model, "Be brief.", messages or (UserTurn("Hello"),), **fields)
    async with open_backends(load_config(config), {}) as backends:
        try:
            return await backends.complete(request, on_text)
        except ModelError as error:
            return error
