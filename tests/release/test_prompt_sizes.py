"""With the default config, what a model is sent on every call stays near its size in 0.2.0.

The figures are characters, from running these same measures on that release.
"""

import json
from pathlib import Path

from subagents import open_supervisor
from subagents.testing import ScriptedModel

MOST_GROWTH = 1.1


async def test_a_parents_schemas(autojump_clock):
    async with open_supervisor() as supervisor:
        size = len(json.dumps(supervisor.requester().tool_schemas()))
    assert size <= MOST_GROWTH * 6718


async def test_a_childs_first_request(autojump_clock):
    model = ScriptedModel()
    async with open_supervisor(models={"test/model": model}) as supervisor:
        await supervisor.requester().spawn("Say hello")
    [request] = model.requests
    system = request.system.replace(str(Path.cwd()), "")
    tools = json.dumps([tool.styled("openai") for tool in request.tools])
    size = len(system) + len(tools) + sum(len(message.text) for message in request.messages)
    assert size <= MOST_GROWTH * 3060
