"""Shrunk histories of faults that hide where features meet."""

import pytest

from benchmarks.simulation.history import (
    Crash,
    Erase,
    Fork,
    History,
    JumpClock,
    Kill,
    Look,
    LoseWorker,
    Outage,
    Pause,
    PauseAll,
    RefuseRecord,
    Reload,
    Retry,
    Settings,
    Settle,
    Spawn,
    SpawnGroup,
    SpawnTask,
    StartLead,
    Steer,
    Stop,
    Trouble,
    Update,
    UseTask,
    WaitTask,
)
from benchmarks.simulation.runner import simulate

HISTORIES = {
    "a lead is admitted after a restart as it was at first": History(
        settings=Settings(allowed_models=("p/large", "p/small")),
        steps=(StartLead(name="t1", model="q/spare"), Stop(wait=1)),
    ),
    "a group that spends its cap before a stop still ends": History(
        steps=(
            SpawnGroup(name="t1", scripts=("look1,look1", "effect40"), total_usd=2, worktree=True),
            Stop(wait=5),
        ),
    ),
    "runs that a crash made suspects keep to their group's limit": History(
        settings=Settings(slots=6),
        steps=(
            SpawnGroup(
                name="t1",
                scripts=("ask,effect40", "effect40", "look1,look3,look3"),
                max_concurrent=1,
            ),
            Crash(wait=0.5, commits=1, then=(1, 2, 6)),
            Spawn(wait=1, name="t2", script="look1,look1,look1"),
        ),
    ),
    "a request that always fails at a paced provider is given up": History(
        settings=Settings(requests_per_minute=6),
        steps=(
            Spawn(name="t1", model="p/small", script="poison"),
            Outage(wait=1, model="p/small", kind="rate limit", seconds=5),
        ),
    ),
    "an update that empties a lane leaves nothing of the lane's outage": History(
        seed=10120,
        settings=Settings(requests_per_minute=6),
        steps=(
            SpawnGroup(name="t1", model="p/small"),
            Spawn(wait=30, name="t2", model="p/small", script="poison"),
            Spawn(wait=30, name="t3"),
            Spawn(name="t4", model="p/small", priority=1),
            Update(wait=1, target="t4"),
        ),
    ),
    "a timeout that is lowered doesn't shorten the time that a run has taken": History(
        steps=(
            Spawn(name="t1", worktree=True, script="think9,think9,look1"),
            Update(wait=12, target="t1", timeout=2.5),
        ),
    ),
    "a request that fails after the clock was set back still backs off": History(
        steps=(
            Spawn(name="t1", script="stubborn8,effect3"),
            Outage(wait=1.5, model="q/spare"),
            JumpClock(seconds=-600),
        ),
    ),
    "no step is stored after one that was refused": History(
        seed=1,
        is_watched=True,
        steps=(
            Spawn(name="t1", script="look1,look1"),
            RefuseRecord(wait=1.2, target="t1"),
            Trouble(kind="slow commits"),
        ),
    ),
    "an ACP agent's call that needs no approval is stored before it runs": History(
        settings=Settings(permission_mode="approve-all"),
        steps=(
            Spawn(name="t1", model="acp", script="effect1"),
            Trouble(wait=0.5, kind="slow commits"),
        ),
    ),
    "an ACP agent that is paused as it starts gets no prompt": History(
        steps=(Spawn(name="t1", model="acp"), Pause(wait=0.1, target="t1")),
    ),
    "a group's retry has only what is left of its cap": History(
        steps=(
            SpawnGroup(name="t1", scripts=("look1,look1,look1",) * 2, total_usd=6),
            Kill(wait=2, target="t1"),
            Retry(wait=1, target="t1"),
        ),
    ),
    "a reload during a pause binds an ACP agent's approved call": History(
        steps=(
            Spawn(name="t1", model="acp", script="effect1"),
            Pause(wait=5, target="t1", seconds=10),
            Settle(wait=1, name="t2"),
            Reload(wait=1, settings=Settings(permission_mode="deny-all")),
            Look(wait=20, who=0, target="t1"),
        ),
    ),
    "a pull leaves out an announce that a task is collecting": History(
        seed=2001369,
        settings=Settings(tenant_slots=1),
        latency=0.01,
        has_hook=True,
        steps=(
            Spawn(wait=3, name="t1", who=3, worktree=True, waits=True, script="effect40"),
            Crash(
                wait=0.01,
                commands=(Pause(target="live7", as_tenant=True), Pause(target="t2", seconds=0.5)),
                commits=2,
                when="with an answer lost",
            ),
            PauseAll(wait=3),
            Stop(),
            WaitTask(wait=3, who=3),
            Pause(target="live9", on=False),
            SpawnGroup(name="t29", who=4, scripts=("effect1+look3,effect1+look3", "", "", "")),
            UseTask(wait=3),
        ),
    ),
    "a priority holds when two models' lines open at once": History(
        seed=2002236,
        settings=Settings(slots=3, requests_per_minute=60),
        has_hook=True,
        steps=(
            Spawn(name="t1", model="p/large", worktree=True, script="poison,huge"),
            Spawn(
                name="t2",
                model="p/large",
                worktree=True,
                start_in=2,
                script="guarded2+ask,queue1+queue2,effect1+look3",
            ),
            Spawn(wait=2, name="t3"),
            RefuseRecord(wait=0.5, target="t3"),
            Retry(wait=0.5, target="t3"),
            Update(wait=0.5, target="live4"),
            Spawn(wait=1, name="t5", model="function", announce="errors"),
            Fork(wait=0.5, name="t6", target="t5"),
            UseTask(wait=0.5),
            Settle(wait=1, name="t8", agrees=False),
            Spawn(wait=1, name="t9", script="look1,look1"),
            Outage(wait=1.5, model="p/small"),
            Pause(wait=2, target="live8", seconds=0.5),
            Spawn(
                wait=1,
                name="t10",
                model="p/large",
                worktree=True,
                announce="never",
                attempts=3,
                has_schema=True,
                script="queue1+queue2",
            ),
            Spawn(name="t11", who=1, model="acp", attempts=3, script="effect1"),
            Spawn(name="t13", loses_reply=True),
            Spawn(
                wait=0.25, name="t15", who=2, model="function", attempts=1, retries=1, thread=True
            ),
            Spawn(name="t18", who=2, model="p/large", priority=2),
            Spawn(
                name="t19",
                who=2,
                worktree=True,
                loses_reply=True,
                priority=1,
                script="guarded2+ask",
                thread=True,
            ),
            Spawn(name="t21", who=2, model="p/large", waits=True, priority=1),
            Spawn(wait=2, name="t22", who=4, model="p/small"),
            Outage(wait=1.5, model="p/small"),
        ),
    ),
    "leaving doesn't wait for an answer to a stopped group's member": History(
        seed=108,
        settings=Settings(),
        steps=(
            SpawnGroup(
                name="t3",
                model="acp",
                worktree=True,
                scripts=("think9,effect40,look1", "effect1,look1,effect1", "look3", "effect3"),
                total_usd=1.5,
            ),
            Spawn(name="t4", script="effect40,effect40,look1"),
            Stop(wait=30, how="leave"),
        ),
    ),
    "a group whose retry has been forgotten says so": History(
        seed=3000167,
        settings=Settings(retain_days=0.001),
        latency=0.3,
        wraps_calls=True,
        hook_meddles=True,
        is_remote=True,
        steps=(
            SpawnGroup(
                name="t6", who=1, scripts=("look1,look1,look1", "look1,look1,look1"), total_usd=6
            ),
            Kill(wait=4, target="t6"),
            Retry(wait=1, target="t6"),
            WaitTask(wait=3),
            UseTask(wait=5),
            Fork(wait=200, name="t14", target="live6"),
            Retry(target="t6"),
        ),
    ),
    "an interrupt lets only a verifier's command ask again": History(
        seed=4000371,
        settings=Settings(requests_per_minute=60),
        latency=0.01,
        wraps_calls=True,
        hook_meddles=True,
        is_remote=True,
        steps=(
            Spawn(name="t1", who=1, model="p/small", has_schema=True, waits=True),
            Retry(wait=3, target="t3"),
            StartLead(name="t7", scripts=("huge,effect1+look3,look1",), model="p/large"),
            Kill(target="live8"),
            Spawn(wait=200, name="t9", who=1, model="acp", has_schema=True, script="effect1"),
            Spawn(
                name="t10",
                model="p/small",
                loses_reply=True,
                waits=True,
                start_in=2,
                script="ask,look1",
            ),
            Trouble(kind="sink raises"),
            Settle(wait=200, name="t12", back=1),
            Spawn(
                wait=0.5,
                name="t13",
                usd=1,
                waits=True,
                script="look1,long+long+long,long+long+long,long+long+long,long+long+long",
            ),
            StartLead(
                wait=200, name="t15", scripts=("effect40", "look1,poison,effect1"), model="p/large"
            ),
            Retry(wait=2, target="t9"),
            WaitTask(wait=0.5),
            Kill(target="t15"),
            Update(target="live7"),
            LoseWorker(),
            SpawnTask(wait=2, name="t20", script="stubborn8", model="acp", attempts=1),
            Steer(wait=1.5, name="t21", target="t20", interrupt=True),
            LoseWorker(),
        ),
    ),
    "an agent that lost its session isn't started again in a suspension": History(
        seed=4001578,
        settings=Settings(),
        has_hook=True,
        steps=(
            Look(who=2, target="live0"),
            Crash(when="before a commit"),
            Spawn(name="t7"),
            StartLead(name="t10", model="q/spare"),
            Spawn(name="t13"),
            Stop(has_guest=True),
            Pause(wait=1, target="t24"),
            Spawn(name="t33", model="acp", script="forget,think9"),
            Spawn(name="t35", model="acp", has_schema=True, script="look1"),
            Stop(wait=0.25, has_guest=True),
            Stop(wait=0.5, grace=2),
        ),
    ),
    "a priority holds while a claim may take a suspect": History(
        seed=4002062,
        settings=Settings(),
        latency=0.3,
        has_hook=True,
        steps=(
            SpawnGroup(name="t7", model="function", scripts=("hear5", "sleep40")),
            Spawn(name="t8", worktree=True, script="poison"),
            Crash(wait=1, commits=1, when="before a commit"),
            Look(wait=0.25, who=4, target="t10.2"),
            SpawnGroup(wait=1, name="t11"),
            Crash(wait=2, commits=6, when="after a commit", then=(8, 11, 1, 4, 10, 9, 3)),
            Stop(wait=1, has_guest=True),
            Spawn(wait=1, name="t13", script="look1"),
            Spawn(name="t14", who=4, script="huge"),
            Spawn(name="t15", who=4, model="acp"),
            Spawn(name="t16", who=4, model="function", priority=-1),
            Stop(wait=2, how="cancel"),
        ),
    ),
    "an outage that began just before a crash doesn't put off a timeout": History(
        seed=4002452,
        settings=Settings(slots=6, ask_timeout_hours=0.05),
        wraps_calls=True,
        hook_meddles=True,
        steps=(
            SpawnTask(name="t10"),
            SpawnGroup(name="t28", scripts=("", "ask", "guarded1,guarded2+ask")),
            Spawn(wait=200, name="t36", who=2, model="p/small", script="look1,look1"),
            Outage(model="p/small"),
            UseTask(wait=2),
            Spawn(name="t38", model="p/small"),
            Outage(wait=1.5, model="p/small"),
            Steer(wait=1.5, name="t40", target="t39"),
            Update(target="live11", timeout=2.5),
            Crash(wait=0.01, when="before a commit"),
            UseTask(),
            Steer(wait=1, name="t46", target="t43"),
        ),
    ),
    "a cancelled wait stays so once its run is erased": History(
        steps=(
            Spawn(name="t1", who=1, script="look3", cleanup="delete"),
            WaitTask(wait=1),
            UseTask(wait=1, action="cancel"),
        ),
    ),
    **{
        f"an interrupt withdraws the approval of a command that checks {model}": History(
            settings=Settings(asks_before_exec=True),
            steps=(
                SpawnTask(name="t1", model=model, attempts=1),
                Steer(wait=8, name="t2", target="t1", interrupt=True),
                Look(wait=5, who=1, target="t1"),
            ),
        )
        for model in ("q/spare", "function", "acp")
    },
    "leaving waits for a child that has yet to hear its answer": History(
        seed=53,
        has_disk=False,
        steps=(
            Spawn(name="t35", model="acp", script="stubborn8,effect1,effect40"),
            SpawnGroup(wait=0.5, name="t36"),
        ),
    ),
    "a key is free once its group is erased, in the middle of a repeat too": History(
        seed=1,
        latency=0.3,
        steps=(SpawnGroup(name="t1", who=4, loses_reply=True), Erase(wait=1.9, tenant="beta")),
    ),
    "a pause takes no run's time past its timeout": History(
        seed=5200068,
        settings=Settings(max_timeout=20, permission_mode="approve-reads"),
        latency=0.01,
        is_watched=True,
        steps=(
            Stop(how="leave"),
            SpawnGroup(
                name="t33",
                who=4,
                worktree=True,
                on_limit="pause",
                scripts=(
                    *("poison,guarded1", "ask", "poison,effect40,stubborn8", "guarded1+effect3"),
                    *("effect40", "broken,ask,look3", "ask,effect1+look3,guarded1"),
                    *("broken,stubborn8,effect40", "guarded1+effect3"),
                ),
                total_usd=1.5,
                fail_fast=True,
            ),
            Pause(wait=3, target="live11"),
            Spawn(name="t35", who=4, script="stubborn8,effect3"),
            Spawn(name="t36", who=4),
        ),
    ),
    "a retried agent that was steered knows its task after a crash": History(
        seed=5301150,
        settings=Settings(requests_per_minute=60, permission_mode="approve-reads"),
        steps=(
            Spawn(name="t5", model="p/large", worktree=True, waits=True),
            Update(target="t8"),
            Settle(wait=200, name="t15"),
            Spawn(wait=1, name="t17", model="acp", retries=2, priority=2, script="hang"),
            Spawn(name="t18", model="acp", retries=2, script="think9,hang,forget"),
            Steer(wait=0.01, name="t21", target="t18"),
            Spawn(wait=1, name="t23", who=2),
            PauseAll(tenant="acme"),
            Crash(when="after a commit", then=(3, 6, 11, 2, 8, 5, 2)),
            Kill(wait=30, target="t28"),
        ),
    ),
    "a model that a reload took away gets no call on a permit that was sent ahead": History(
        steps=(
            Spawn(name="t1", model="p/large", script="look3,look3"),
            Reload(wait=0.5, settings=Settings(allowed_models=("p/small", "q/spare"))),
        ),
    ),
    "leaving doesn't spin on a question that the store won't deny": History(
        has_disk=False,
        steps=(Spawn(name="t1", script="ask"), Trouble(wait=5, kind="failing commits", seconds=9)),
    ),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_history(name):
    assert simulate(HISTORIES[name]).violation is None
