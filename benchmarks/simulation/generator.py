"""From a seed to a history. Each seed leaves out some kinds of step, so that others meet often."""

from collections.abc import Callable
from random import Random
from typing import Any, TypeVar, get_args

from msgspec.structs import replace

from benchmarks.simulation import history as h

T = TypeVar("T")

_STEPS = 70
_MCP_CLIENTS = [index for index, who in enumerate(h.REQUESTERS) if not who.has_sink]
_WAITS = (0, 0, 0, 0, 0.01, 0.25, 0.5, 1, 1, 1, 2, 3, 8, 30, 200)
_MOVES = (
    *("effect1", "effect3", "effect40", "look1", "look3", "effect1+look3", "queue1+queue2"),
    *("guarded1", "guarded1+effect3", "guarded2+ask", "ask", "ask", "stubborn8", "broken"),
    *("long+long+long,long+long+long", "huge", "think9", "poison", "silent"),
)
_SLOW_SCRIPTS = ("effect40", "think9,look3", "stubborn8,effect3")
_FUNCTION_MOVES = ("sleep1", "sleep3", "sleep40", "save", "save", "spend", "ask", "hear5", "raise")
_ACP_MOVES = (
    *("effect1", "effect1", "effect3", "effect40", "look1", "look1", "look3", "think9"),
    *("stubborn8", "forget", "exit", "hang"),
)
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "slots": (1, 2, 2, 3, 6),
    "max_children": (3, 6, 50, 50, 50),
    "max_pending_steers": (1, 2, 100),
    "max_wait_minutes": (0, 1, 1, 10, 10),
    "ask_timeout_hours": (0.005, 0.05, 1),
    "retain_days": (0.001, 0.01, 30, 30),
    "archive_minutes": (0, 1, 60),
    "usd_per_day": (None, None, None, None, 6, 15),
    "max_timeout": (None, None, None, None, 20),
    "allowed_models": (*[h.MODELS] * 4, h.MODELS[1:], h.MODELS[:2]),
    "denies_effects": (*[False] * 7, True),
    "tenant_slots": (None, None, 1, 2),
    "tenant_usd_per_day": (None, None, None, 8),
    "provider_slots": (None, None, None, 1, 2),
    "requests_per_minute": (None, None, None, 6, 60),
    "max_turns": (100, 100, 100, 100, 2, 4),
    "max_absence_hours": (None, None, 0.1),
    "permission_mode": (*("approve-reads", "approve-all") * 3, "deny-all"),
    "asks_before_exec": (False, True),
}


def history_of(seed: int) -> h.History:
    return _Generator(seed).history()


class _Generator:
    def __init__(self, seed: int) -> None:
        self._seed, self._random = seed, Random(seed)
        self._pick = self._random.choice
        self._names: list[str] = []
        self._groups: list[str] = []
        self._owners: dict[str, int] = {}
        self._serial = 0
        self._settings = h.Settings(**{key: self._pick(of) for key, of in _SETTINGS.items()})
        self._requesters = self._some(range(len(h.REQUESTERS)))
        self._models = self._some((*h.MODELS, *h.MODELS, *h.RUNTIMES))
        self._moves, self._waits = self._some(_MOVES), self._some(_WAITS)
        self._worktrees = self._pick((0, 0.2, 0.8))
        self._rates: dict[object, float] = {}
        self._crashes_in_a_row = self._pick(((0, 0, 1, 2), (0, 0, 1, 2, 4, 7), (10, 100, 400, 800)))

    def history(self) -> h.History:
        settings = self._settings
        kinds: dict[Callable[[], h.Step | list[h.Step]], float] = {
            self._burst: 1,
            self._squeeze: 0.5,
            self._flapping: 0.5,
            self._group: 3,
            self._lead: 0.7,
            self._retry: 0.7,
            self._capped_retry: 0.3,
            self._spawn_task: 1,
            self._wait_task: 0.7,
            self._use_task: 1.5,
            self._steer: 4,
            self._send: 3,
            self._kill: 3,
            self._pause: 4,
            self._pause_all: 1,
            self._update: 3,
            self._fork: 1,
            self._settle: 4,
            self._pull: 1.5,
            self._look: 2,
            self._erase: 0.4,
            self._reload: 1,
            self._stop: 1.5,
            self._crash: 7,
            self._trouble: 2,
            self._outage: 1.5,
            lambda: h.RefuseRecord(target=self._target()): 0.5,
            self._refused_spawn: 0.3,
            h.LoseWorker: 0.5,
            lambda: h.JumpClock(seconds=self._pick((-600, -5, 5, 600, 90_000))): 0.1,
        }
        rates = [weight * self._pick((0, 1, 1, 3)) for weight in kinds.values()]
        makers = self._random.choices([self._spawn, *kinds], [10, *rates], k=_STEPS)
        steps = [step for make in [self._spawn, *makers] for step in self._timed(make())]
        history = h.History(
            seed=self._seed,
            settings=settings,
            latency=self._pick((0, 0.01, 0.01, 0.3)),
            has_hook=self._chance(0.3),
            wraps_calls=self._chance(0.3),
            hook_meddles=self._chance(0.5),
            is_remote=self._seed % 4 == 3,
            is_watched=self._chance(0.5),
            seconds_to_midnight=self._pick((10, 40, 150, 600)),
            steps=tuple(each for step in steps for each in (step, *self._rival_of(step))),
            hooks_rewrite=self._chance(0.5),
        )
        return self._without_disk(history) if self._chance(0.06) else history

    def _without_disk(self, history: h.History) -> h.History:
        steps = [step for step in history.steps if not isinstance(step, h.Stop | h.Crash)]
        steps = steps[: self._random.randint(len(steps) // 3, len(steps))]
        return replace(history, has_disk=False, steps=tuple(steps))

    def _timed(self, made: h.Step | list[h.Step]) -> list[h.Step]:
        """Several steps that belong together keep the waits between them."""
        first, *rest = made if isinstance(made, list) else [made]
        return [replace(first, wait=self._pick(self._waits)), *rest]

    def _rival_of(self, step: h.Step) -> list[h.Step]:
        """Now and then, a second request about the same run comes while the first is in flight."""
        target = getattr(step, "target", None)
        if target is None or not self._chance(0.3):
            return []
        steer = h.Steer(name=self._name(), target=target, interrupt=self._chance(0.4))
        pause = h.Pause(target=target, on=self._chance(0.5), as_tenant=self._chance(0.5))
        others = (self._stop(), h.LoseWorker(), replace(self._update(), target=target))
        kill = h.Kill(target=target)
        rival = self._pick((kill, kill, kill, steer, steer, pause, *others))
        return [replace(rival, wait=self._pick((0, 0, 0.01, 1)))]

    def _some(self, among: Any) -> list[Any]:
        return self._random.sample(among, self._random.randint(len(among) // 3 + 1, len(among)))

    def _chance(self, rate: float) -> bool:
        return self._random.random() < rate

    def _seldom(self, *values: T) -> T | None:
        """Each seed makes a few of the options common."""
        rate = self._rates.setdefault(values, self._pick((0.05, 0.15, 0.15, 0.7)))
        return self._pick(values) if self._chance(rate) else None

    def _name(self) -> str:
        self._serial += 1
        return f"t{self._serial}"

    def _target(self) -> str:
        if self._chance(0.5):
            return f"live{self._random.randrange(12)}"
        return self._pick(self._names[-self._pick((1, 3, 8, 50)) :])

    def _script(self, model: str = "") -> str:
        moves = {"function": _FUNCTION_MOVES, "acp": _ACP_MOVES}.get(model, self._moves)
        return ",".join(self._random.choices(moves, k=self._pick((0, 1, 1, 2, 3))))

    def _new_work(self, who: int | None = None) -> dict[str, Any]:
        name, who = self._name(), self._pick(self._requesters) if who is None else who
        own = [each for each in self._names[-12:] if self._owners.get(each) == who]
        after = self._random.sample(own, min(len(own), self._seldom(1, 1, 2) or 0))
        self._owners[name] = who
        self._names.append(name)
        model, runs_command = self._pick(self._models), self._chance(0.5)
        return {
            "name": name,
            "who": who,
            "model": model,
            "timeout": self._seldom(2.5, 6.5, 19) or 0,
            "usd": self._seldom(1, 2.5),
            "turns": None if model == "function" else self._seldom(1, 2, 3),
            "after": tuple(after),
            "allow_failures": self._chance(0.4),
            "worktree": self._chance(self._worktrees),
            "cleanup": self._seldom("delete") or "keep",
            "announce": self._seldom("errors", "never") or "always",
            "attempts": self._seldom(1, 2, 3),
            "runs_command": runs_command,
            # The config lists no verifier that a tenant may name.
            "as_tenant": runs_command and self._chance(0.5),
            "has_schema": model != "function" and bool(self._seldom("a schema")),
            "retries": self._seldom(1, 2),
            "attaches": self._chance(0.05),
            "loses_reply": self._chance(0.2),
            "waits": self._chance(0.5),
            "priority": self._seldom(-1, 1, 2),
            "start_in": self._seldom(-5, 2, 20, 300),
            "on_limit": self._seldom("pause") or "fail",
        }

    def _spawn(self, who: int | None = None) -> h.Spawn:
        work = self._new_work(who)
        mode: Any = self._seldom("session") or "run"
        thread = h.REQUESTERS[work["who"]].has_sink and self._chance(0.1)
        return h.Spawn(**work, script=self._script(work["model"]), mode=mode, thread=thread)

    def _burst(self) -> list[h.Step]:
        """Spawns that meet a limit before any of them is stored."""
        who = self._pick(self._requesters)
        return [self._spawn(who) for _ in range(self._pick((2, 4, 7)))]

    def _squeeze(self) -> list[h.Step]:
        """Limits are lowered below what is running."""
        who, wide = (
            self._pick(self._requesters),
            replace(self._settings, slots=6, tenant_slots=None),
        )
        spawns = [
            h.Spawn(name=self._new_work(who)["name"], who=who, script=self._pick(_SLOW_SCRIPTS))
            for _ in range(7)
        ]
        self._settings = replace(wide, slots=self._pick((1, 6, 6)), tenant_slots=1)
        squeezed = h.Reload(wait=2, settings=self._settings)
        return [h.Reload(settings=wide), *spawns[:4], squeezed, *spawns[4:]]

    def _flapping(self) -> list[h.Step]:
        """A run's only model goes down under it."""
        work, model = self._new_work(), self._pick(("p/small", "q/spare"))
        spawn = h.Spawn(name=work["name"], who=work["who"], model=model, script="look1,look1")
        return [spawn, h.Outage(wait=1.5, model=model, seconds=self._pick((40, 300, 900)))]

    def _refused_spawn(self) -> list[h.Step]:
        spawn = self._spawn()
        return [spawn, h.RefuseRecord(wait=self._pick((0.5, 1.25, 2.5)), target=spawn.name)]

    def _group(self) -> h.Step:
        work = self._new_work()
        scripts = tuple(self._script(work["model"]) for _ in range(self._pick((1, 2, 3, 4, 9))))
        members = [f"{work['name']}.{index}" for index in range(min(len(scripts), 3))]
        self._names += members
        self._owners |= dict.fromkeys(members, work["who"])
        self._groups.append(work["name"])
        return h.SpawnGroup(
            **work,
            scripts=scripts,
            max_concurrent=self._pick((None, None, 1, 2)),
            total_usd=self._pick((None, None, 1.5, 4)),
            fail_fast=self._chance(0.25),
        )

    def _lead(self) -> h.Step:
        self._names.append(name := self._name())
        scripts = tuple(self._script() for _ in range(self._pick((1, 2))))
        model, timeout = self._pick(("p/large", "q/spare")), self._seldom(6.5, 50) or 0
        return h.StartLead(name=name, scripts=scripts, model=model, timeout=timeout)

    def _retry(self) -> h.Step:
        target = self._pick(self._groups or self._names)
        return h.Retry(target=target, total_usd=self._pick((None, None, 3, 9)))

    def _capped_retry(self) -> list[h.Step]:
        """A group is stopped when it has spent some of its cap, or all, and is then retried."""
        work, usd = self._new_work(), self._pick((2, 4, 6))
        self._groups.append(name := work["name"])
        scripts = ("look1,look1,look1",) * 2
        group = h.SpawnGroup(name=name, who=work["who"], scripts=scripts, total_usd=usd)
        return [group, h.Kill(wait=self._pick((2, 4)), target=name), h.Retry(wait=1, target=name)]

    def _spawn_task(self) -> list[h.Step]:
        name = self._new_work(who := self._pick(_MCP_CLIENTS))["name"]
        model, attempts = self._pick(self._models), self._pick((None, 1, 2))
        script = "ask" if model != "acp" and self._chance(0.3) else self._script(model)
        spawn = h.SpawnTask(name=name, who=who, script=script, model=model, attempts=attempts)
        steer = h.Steer(
            wait=self._pick((1.5, 3, 8)), name=self._name(), target=name, interrupt=True
        )
        return [spawn, *[steer] * self._chance(0.3), self._use_task(back=0)]

    def _wait_task(self) -> list[h.Step]:
        wait = h.WaitTask(who=self._pick(_MCP_CLIENTS), timeout=self._pick((None, None, 2, 40)))
        return [wait, self._use_task(back=0)]

    def _use_task(self, back: int | None = None) -> h.Step:
        action: Any = self._pick(("poll", "poll", "poll", "cancel", "answer", "answer", "pry"))
        return h.UseTask(
            wait=self._pick((0.5, 2, 5)),
            name=self._name(),
            back=self._pick((0, 0, 1, 3)) if back is None else back,
            action=action,
            hears_reply=self._chance(0.7),
        )

    def _steer(self) -> h.Steer:
        return h.Steer(name=self._name(), target=self._target(), interrupt=self._chance(0.4))

    def _send(self) -> h.Step:
        step = h.Send(name=self._name(), target=self._target(), script=self._script())
        self._names.append(step.name)
        return step

    def _kill(self) -> h.Kill:
        return h.Kill(target=self._target())

    def _pause(self) -> h.Pause:
        seconds = self._pick((None, 0, 0.5, 3, 40))
        on, as_tenant = self._chance(0.8), self._chance(0.3)
        return h.Pause(target=self._target(), on=on, seconds=seconds, as_tenant=as_tenant)

    def _pause_all(self) -> h.Step:
        tenant, seconds = self._pick((None, "acme")), self._pick((None, 0, 0.5, 3, 3, 40, 700))
        return h.PauseAll(tenant=tenant, on=self._chance(0.8), seconds=seconds)

    def _update(self) -> h.Update:
        return h.Update(
            target=self._target(),
            priority=self._pick((0, 0, -1, 1, 3)),
            model=self._seldom(*h.MODELS),
            thinking=self._seldom("low"),
            usd=self._seldom(1, 3, 9),
            turns=self._seldom(1, 3, 9),
            timeout=self._seldom(2.5, 19),
            max_concurrent=self._seldom(1, 3),
        )

    def _fork(self) -> h.Step:
        turn, model = self._pick((0, 1, 1, 2)), self._pick((None, None, *h.MODELS))
        step = h.Fork(
            name=self._name(), target=self._target(), turn=turn, script=self._script(), model=model
        )
        self._names.append(step.name)
        return step

    def _settle(self) -> h.Settle:
        back, agrees, stranger = self._pick((0, 0, 1, 2)), self._chance(0.7), self._chance(0.1)
        return h.Settle(name=self._name(), back=back, agrees=agrees, as_stranger=stranger)

    def _pull(self) -> h.Step:
        return h.Pull(who=self._pick(self._requesters), timeout=self._pick((0, 0, 40)))

    def _look(self) -> h.Step:
        return h.Look(who=self._pick(self._requesters), target=self._target())

    def _erase(self) -> h.Step:
        return h.Erase(tenant=self._pick(("acme", "beta")))

    def _reload(self) -> h.Step:
        keys = self._random.sample(list(_SETTINGS), 3)
        self._settings = replace(self._settings, **{k: self._pick(_SETTINGS[k]) for k in keys})
        return h.Reload(settings=self._settings)

    def _restart(self) -> dict[str, Any]:
        makers = self._random.choices(
            (self._steer, self._kill, self._settle, self._pause), k=self._seldom(2) or 0
        )
        away = self._pick((1, 1, 1, 1, 1, 1, 30, 30, 600, 100_000))
        return {"away": away, "commands": tuple(make() for make in makers)}

    def _stop(self) -> h.Step:
        how: Any = self._pick(("suspend", "suspend", "cancel", "leave"))
        return h.Stop(
            how=how,
            grace=self._pick((None, None, 0, 2, 25)),
            has_guest=self._pick((False, True)),
            **self._restart(),
        )

    def _crash(self) -> h.Step:
        when: Any = self._pick(("before a commit", "after a commit", "with an answer lost"))
        count = self._pick(self._crashes_in_a_row)
        then = tuple(self._random.choices(range(12 if count < 100 else 4), k=count))
        return h.Crash(
            commits=self._pick((0, 0, 1, 2, 3, 6)), when=when, then=then, **self._restart()
        )

    def _trouble(self) -> h.Step:
        return h.Trouble(
            kind=self._pick(get_args(h.TroubleKind)), seconds=self._pick((1, 4, 15, 70))
        )

    def _outage(self) -> h.Step:
        kind: Any = self._pick((*("outage", "rate limit", "busy") * 2, "bad key", "stall"))
        seconds, says_when = self._pick((2, 12, 40, 300)), self._chance(0.5)
        seconds = 300 if kind == "busy" else seconds  # it shows only when two calls overlap
        return h.Outage(model=self._pick(h.MODELS), kind=kind, seconds=seconds, says_when=says_when)
