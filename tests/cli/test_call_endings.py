"""How a transcript labels the end of each tool call."""

import pytest
import trio

from subagents import ToolError
from tests.support.desk import open_desk, until

# Commands find a state directory by its file.
pytestmark = [pytest.mark.slow, pytest.mark.sqlite]


def test_a_tools_own_words_do_not_decide_how_its_call_is_labelled(shell, tmp_path):
    began = []

    async def refuse(why: str):
        raise ToolError(why)

    async def hang():
        began.append(True)
        await trio.sleep_forever()

    async def host():
        async with open_desk(tools=[refuse, hang], state_dir=tmp_path / "state") as desk:
            errors = ["The match's outcome is unknown.", "It was over, so it was not run."]
            run = await desk.start_turns(
                [[("refuse", {"why": why}) for why in errors], [("hang", {})]]
            )
            await until(lambda: began)
            await run.steer("Stop that.", interrupt=True)
            await run.wait()
            return run.run_id

    log = shell.call("log", trio.run(host), "--state-dir", tmp_path / "state").out
    assert log.count("[error of refuse]") == 2
    assert "[unknown outcome of hang]" in log
