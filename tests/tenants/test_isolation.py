"""Over random histories, nothing that one tenant is shown holds another's text or ids."""

import random
from collections import defaultdict
from contextlib import AsyncExitStack

import msgspec
import pytest
import trio

from subagents.server.routes.api import Api
from tests.server.site import open_site

NAMES = ("acme", "bolt", None)
TENANTS = NAMES[:2]
TOOLS = {"sessions": {"visibility": "all"}, "subagents": {"tools": {"ask": ["look"]}}}
STREAMS = {"/events": "StateChanged", "/runs?follow=true": "runs"}


def tool_calls(own, target):
    return [
        ("sessions_spawn", {"task": f"say {own}", "label": "same"}),
        ("sessions_spawn", {"task": f"look say {own}"}),
        ("sessions_spawn", {"task": f"say {own}", "idempotencyKey": "one"}),
        ("sessions_spawn", {"task": "next", "after": [target]}),
        ("sessions_list", {"messageLimit": 3}),
        ("sessions_history", {"sessionKey": target}),
        ("sessions_send", {"sessionKey": target, "message": own, "timeoutSeconds": 0}),
        ("sessions_send", {"sessionKey": "main", "message": own, "timeoutSeconds": 0}),
        ("subagents", {"action": "list"}),
        ("subagents", {"action": "kill", "target": target}),
        ("subagents", {"action": "result", "target": target}),
    ]


class History:
    """What is each one's own, and what each has been shown."""

    def __init__(self, site, rng):
        self.site, self.rng = site, rng
        self.marks = {name: defaultdict(list, text=[f"secret-of-{name}"]) for name in NAMES}
        self.shown = {name: [] for name in NAMES}

    def of(self, name):
        return [mark for marks in self.marks[name].values() for mark in marks]

    def text_shown_to(self, name):
        return msgspec.json.encode(self.shown[name]).decode()

    async def use_a_tool(self, name):
        own = self.marks[name]["text"][0]
        me = self.site.supervisor.requester(self.rng.choice(["main", f"chat-{own}"]), tenant=name)
        target = self.rng.choice([mark for each in NAMES for mark in self.of(each)] + ["same"])
        reply = await me.call_tool(*self.rng.choice(tool_calls(own, target)))
        if "error" in reply:  # it quotes what was asked for
            reply["error"] = reply["error"].replace(target[:80], "")
        self.shown[name] += [reply, await me.announcements()]
        if name:
            self.shown[name].append(await self.site.supervisor.runs(tenant=name))

    async def start_one_of_each(self, name):
        own, me = self.marks[name]["text"][0], self.site.supervisor.requester(tenant=name)
        await me.spawn_many([f"say {own}", "fail"], label=own)
        await me.spawn(f"look say {own}")
        while not await me.questions():
            await trio.sleep(0.005)

    async def learn_ids(self):
        """As the operator, who sees everyone's."""
        for kind, path, keys in (
            ("runs", "/search", ("run_id", "session_key")),
            ("groups", "/groups", ("group_id",)),
            ("questions", "/questions", ("id",)),
        ):
            for row in (await self.site.http.get(f"{path}?limit=1000")).json()[kind]:
                known = self.marks[row["tenant"]]
                for where, key in zip((kind, "sessions"), keys, strict=False):
                    known[where] += {row[key]}.difference(known[where])

    async def use_a_route(self, name, route, whose):
        """With an id of `whose`, which only that one may find."""
        own, kind = self.marks[name]["text"][0], route.path.removeprefix("/dashboard").split("/")[1]
        target = self.rng.choice(self.marks[whose][kind] or self.of(whose))
        tool, arguments = self.rng.choice(tool_calls(own, target))
        needed = {"message": own, "text": own, "ids": [target], "tasks": [own], "tool": tool}
        needed |= {"turn": 0, "priority": 1}
        fields = route.takes.__struct_encode_fields__ if route.takes else ()
        given = {key: value for key, value in needed.items() if key in fields}
        if route.method == "GET":
            filters = {"text": target, "id": target, "childSessionKey": target, "tenant": whose}
            chosen = [key for key in filters if key in fields and self.rng.random() < 0.3]
            sent = {"params": {key: filters[key] for key in chosen}}
        else:
            sent = {"json": given | ({"args": arguments} if "args" in fields else {})}
        path = route.path.replace("{id}", target)
        response = await self.site.http.request(route.method, path, headers=headers(name), **sent)
        if "/request" in route.path:  # for the operator alone, whoever's run it is
            assert response.status_code == 403
        elif path != route.path:
            assert (response.status_code == 404) == (whose != name), (path, response.text)
        is_quoting = response.is_error or (
            route.path == "/tools/invoke" and '"error"' in response.text
        )
        self.shown[name].append(response.text.replace(target, "") if is_quoting else response.text)


def headers(name):
    return {"authorization": f"Bearer token-of-{name}"}


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
async def test_nothing_that_a_tenant_is_shown_is_anothers(seed):
    rng, tokens = random.Random(seed), [{"token": f"token-of-{t}", "tenant": t} for t in TENANTS]
    async with (
        open_site(server={"tokens": tokens}, tools=TOOLS, maxChildrenPerAgent=200) as site,
        AsyncExitStack() as stack,
    ):
        history, http = History(site, rng), site.http
        streams = {
            (name, path): await stack.enter_async_context(site.stream(path, headers(name)))
            for name in TENANTS
            for path in STREAMS
        }
        for name in NAMES:
            await history.start_one_of_each(name)
        # Every route that the server has, so that a new one is covered from the start.
        api = Api(site.supervisor._backend, await stack.enter_async_context(trio.open_nursery()))
        routes = [r for r in api.routes() if r.path not in STREAMS]
        visits = [(route, is_own) for route in routes for is_own in (True, False)]
        for route, is_own in rng.sample(visits, len(visits)):
            for _ in range(2):
                await history.use_a_tool(rng.choice(NAMES))
            await history.learn_ids()
            name = rng.choice(TENANTS)
            whose = name if is_own else rng.choice([each for each in NAMES if each != name])
            await history.use_a_route(name, route, whose)
        await history.learn_ids()
        for (name, path), stream in streams.items():
            last = await site.supervisor.requester("last", tenant=name).spawn("say the end")
            await stream.until(STREAMS[path], lambda data, last=last: last.run_id in str(data))
            history.shown[name].append(stream.seen)
            assert (await http.get("/metrics", headers=headers(name))).status_code == 403
        metrics = (await http.get("/metrics")).text
    assert 'model="lab/puppet"' in metrics
    assert not [mark for name in NAMES for mark in history.of(name) if mark in metrics]
    for name in NAMES:
        text, others = history.text_shown_to(name), [each for each in NAMES if each != name]
        assert any(run_id in text for run_id in history.marks[name]["runs"])
        assert "\\u001f" not in text
        assert not [mark for other in others for mark in history.of(other) if mark in text]
