"""In place of an ACP agent's process. It plays a task's script, over the protocol's own lines.

Each of its model calls costs a dollar. It keeps its sessions on its own disk, which outlasts the
host, and it makes again any call that it didn't finish.
"""

import json
import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import attrs
import trio

from benchmarks.simulation.children import Children, final_reply, moves_of, split_move
from benchmarks.simulation.fakes import STARTED_RUN
from benchmarks.simulation.oracles import acp
from benchmarks.simulation.stored import Run
from subagents.runloop import open_plain_nursery

_HELLO = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}
_OPTIONS = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
_ENDED = {"stopReason": "end_turn", "usage": {"inputTokens": 1, "outputTokens": 1}}


@attrs.define
class _Session:
    id: str
    usd: int = 0
    prompts: list[str] = attrs.Factory(list)
    # How many moves it has finished for each run.
    done: Counter[str] = attrs.Factory(Counter)


@attrs.frozen
class Agents:
    _children: Children
    _sessions: dict[str, _Session] = attrs.Factory(dict)

    @asynccontextmanager
    async def open_process(self, command: object) -> AsyncIterator["_Process"]:
        await trio.lowlevel.checkpoint_if_cancelled()
        world = self._children.world
        run, life = world.record.stored.runs.get(STARTED_RUN.get()), world.life
        if life.is_dead or not (self._children.calls.may_act(run) and run):
            await trio.sleep_forever()
        notes = world.record.notes[run.id]
        notes.processes.append(life.number)
        try:
            async with open_plain_nursery() as nursery:
                yield _Process(self._children, self._sessions, run, nursery)
                nursery.cancel_scope.cancel()
        finally:
            notes.processes.remove(life.number)


class _Process:
    """It is also its own `stdin`."""

    def __init__(
        self, children: Children, sessions: dict[str, _Session], run: Run, nursery: trio.Nursery
    ) -> None:
        self._children, self._sessions, self._run, self._nursery = children, sessions, run, nursery
        self._world, self._life = children.world, children.world.life
        self._record, self._notes = children.world.record, children.world.record.notes[run.id]
        self._output, self.stdout = trio.open_memory_channel[bytes](math.inf)
        errors, self.stderr = trio.open_memory_channel[bytes](0)
        errors.close()
        self.stdin, self._has_exited = self, False
        self._session, self._turn = _Session(""), trio.CancelScope()
        # The call that it last asked about, and the option that was then chosen.
        self._asked, self._answered, self._option = ("", ""), trio.Event(), None

    async def send_all(self, line: bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._has_exited or self._life.is_dead:
            raise trio.BrokenResourceError
        message = json.loads(line)
        method, params = message.get("method"), message.get("params")
        self._record.trace("agent", self._run.name, method or message["result"])
        if method is None:
            self._take_answer(message["result"]["outcome"].get("optionId"))
        elif method == "session/cancel":
            self._turn.cancel()
        elif method == "session/prompt":
            self._take_prompt(message["id"], params["prompt"][0]["text"])
        else:
            self._nursery.start_soon(self._get_ready, message["id"], method, params)

    def close(self) -> None:
        self._has_exited = True
        self._output.close()

    async def wait(self) -> int:
        return 1

    def _send(self, **message: Any) -> None:
        if not self._has_exited:
            self._output.send_nowait(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def _report(self, kind: str, /, **fields: Any) -> None:
        update = {"sessionUpdate": kind, **fields}
        self._send(
            method="session/update", params={"sessionId": self._session.id, "update": update}
        )

    async def _get_ready(self, request: int, method: str, params: dict[str, Any]) -> None:
        if method == "initialize":
            await trio.sleep(self._world.random.choice((0, 0.25, 2)))
            self._send(id=request, result=_HELLO)
        elif method == "session/new":
            acp.session_made(self._record, self._run)
            self._session = _Session(f"session-{next(self._children.serial)}.")
            self._sessions[self._session.id] = self._session
            self._send(id=request, result={"sessionId": self._session.id})
        elif session := self._sessions.get(params["sessionId"]):
            self._record.faults["agent's session loaded"] += 1
            self._session = session
            self._send(id=request, result={})
        else:
            self._record.faults["agent's session lost"] += 1
            self._notes.lost_session = True
            self._send(id=request, error={"code": -32002, "message": "Resource not found"})

    def _take_prompt(self, request: int, text: str) -> None:
        session, self._turn = self._session, trio.CancelScope()
        session.prompts.append(text)
        self._children.calls.agent_prompted(self._run, session.id, session.prompts)
        self._nursery.start_soon(self._answer_prompt, request, self._turn)

    def _take_answer(self, option: Any) -> None:
        if option == "allow_once":
            self._children.calls.agent_allowed(self._run, *self._asked)
        self._option = option
        self._answered.set()

    async def _answer_prompt(self, request: int, turn: trio.CancelScope) -> None:
        run, session, moves = self._run, self._session, moves_of(self._run)
        with turn:
            for index, move in list(enumerate(moves))[session.done[run.id] :]:
                await self._call_model(9 if move == "think9" else 1)
                await self._play(*split_move(move), f"{session.id}{run.name}.{index}")
                session.done[run.id] += 1
            await self._call_model(1)
            text = final_reply(self._world, run, next(self._children.serial))
            self._report("agent_message_chunk", content={"text": text})
        self._send(
            id=request, result={"stopReason": "cancelled"} if turn.cancelled_caught else _ENDED
        )

    async def _call_model(self, seconds: float) -> None:
        await trio.sleep(seconds)
        self._session.usd += 1
        self._record.agents_usd[self._run.session, self._session.id] = self._session.usd
        self._report("usage_update", cost={"amount": self._session.usd, "currency": "USD"})

    async def _play(self, name: str, seconds: int, mark: str) -> None:
        if name == "forget":
            self._sessions.pop(self._session.id, None)
        elif name in ("exit", "hang"):
            self._record.faults[f"agent {name}s"] += 1
            self._notes.misbehaved = True
            if name == "exit":
                self.close()
            await trio.sleep_forever()
        elif name != "think":
            await self._call_tool("read" if name == "look" else "execute", seconds, mark, name)

    async def _call_tool(self, kind: str, seconds: int, mark: str, manner: str) -> None:
        call_id = f"call{next(self._children.serial)}"
        call = {"toolCallId": call_id, "kind": kind, "rawInput": {"mark": mark}}
        self._asked, self._answered = (kind, mark), trio.Event()
        self._report("tool_call", **call)
        params = {"sessionId": self._session.id, "toolCall": call, "options": _OPTIONS}
        self._send(id=call_id, method="session/request_permission", params=params)
        await self._answered.wait()
        if self._option is None:  # the turn is cancelled
            await trio.sleep_forever()
        if self._option == "allow_once":
            self._report("tool_call_update", toolCallId=call_id, status="in_progress")
            turn = self._turn
            if manner == "stubborn":  # a cancel now goes unheard
                self._turn = trio.CancelScope()
            await trio.sleep(seconds)
            self._turn = turn
            self._report("tool_call_update", toolCallId=call_id, status="completed")
