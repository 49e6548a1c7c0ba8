"""Torments an owner and two standbys with real faults. Exits with 1 if a guarantee was broken."""

import argparse
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import msgspec
import trio

from benchmarks.crash import records
from benchmarks.crash.audit import Audit
from benchmarks.crash.host import Life
from benchmarks.crash.ledger import Ledger
from benchmarks.postgres import host, servers
from benchmarks.postgres.link import Link

FAULTS = (
    "SIGKILL",
    "SIGSTOP",
    "SIGSTOP in a transaction",
    "cut link",
    "brief cut",
    "lost reply to COMMIT",
    "late COMMIT",
    "database restart",
    "lease ended early",
    "clean stop",
)
_STARTS = (records.Saw, records.SawSummary, records.MemberAsked, records.Called)
_CALLERS = 12
_HOSTS = 3
_MOST_RECORDS = 600
_MOST_LOG_BYTES = 20_000
_PATIENCE_SECONDS = 120
_SCHEMA = "subagents_main"
# The database itself notes who commits under each epoch. Two names in one mean a stale write.
_WITNESS = f"""
    CREATE TABLE public.writers (epoch bigint, name text, PRIMARY KEY (epoch, name));
    CREATE FUNCTION public.witness() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.writers SELECT epoch, current_setting('application_name')
            FROM {_SCHEMA}.lease ON CONFLICT DO NOTHING;
        RETURN NULL;
    END $$;
""" + "".join(
    f"CREATE CONSTRAINT TRIGGER witness AFTER INSERT OR UPDATE OR DELETE ON {_SCHEMA}.{table} "
    "INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.witness();"
    for table in ("runs", "steps", "steers", "questions", "outbox")
)

_decode = msgspec.json.Decoder(records.Record).decode


@dataclass(eq=False)
class Host:
    process: trio.Process
    link: Link
    is_pooled: bool
    openings: int = 0
    records: int = 0
    opened_at: float = 0


class Trial:
    """Keeps three hosts alive, half of them behind PgBouncer, and records all that they say."""

    def __init__(
        self, options: argparse.Namespace, database: servers.Server, pooler: servers.Server
    ) -> None:
        self.ledger = Ledger()
        self.counts: Counter[str] = Counter()
        self.takeovers: dict[str, list[float]] = defaultdict(list)
        self.bad_exits: list[str] = []
        self._options, self._database, self._pooler = options, database, pooler
        self._dice, self._lives = random.Random(options.seed), 0
        self._hosts: list[Host] = []
        self._owner: Host | None = None
        self._is_over = False

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(_HOSTS):
                nursery.start_soon(self._keep_a_host)
            await _until(lambda: self._owner)
            await self._sql(f"BEGIN; SET LOCAL deadlock_timeout = '1min'; {_WITNESS} COMMIT")
            faults: list[str] = []
            for _ in range(self._options.faults):
                faults = faults or self._dice.sample(self._options.only, len(self._options.only))
                await self._inflict(faults.pop(), await self._busy_owner())
            self._is_over = True
            for each in self._hosts:
                each.process.kill()
        await self._live(self.ledger.audit())

    async def _busy_owner(self) -> Host:
        """The owner, once it has done some more work and has a standby."""
        more = self._dice.randint(50, _MOST_RECORDS)
        before = {each: each.records for each in self._hosts}
        await _until(
            lambda: (
                self._owner in self._hosts
                and self._owner.records > before.get(self._owner, 0) + more
                and any(each.openings == 1 for each in self._hosts)
            )
        )
        return self._owner

    async def _inflict(self, fault: str, owner: Host) -> None:
        link, send, began = owner.link, owner.process.send_signal, time.monotonic()
        self.counts[fault] += 1
        self.counts["faults through PgBouncer"] += owner.is_pooled

        async def taken_over() -> None:
            await _until(lambda: self._owner is not owner)
            self.takeovers[fault].append(self._owner.opened_at - began)

        async def sprung() -> None:
            await _until(lambda: link.sprung.is_set() or self._owner is not owner)

        match fault:
            case "SIGKILL" | "clean stop":
                send(signal.SIGKILL if fault == "SIGKILL" else signal.SIGTERM)
                await taken_over()
            case "SIGSTOP" | "SIGSTOP in a transaction":
                if fault == "SIGSTOP":
                    send(signal.SIGSTOP)
                else:
                    link.inside_next_transaction(partial(send, signal.SIGSTOP))
                await taken_over()
                await trio.sleep(self._dice.uniform(0, 0.2))
                send(signal.SIGCONT)
            case "cut link":
                link.cut()
                await taken_over()
                link.mend()
            case "brief cut":
                link.cut()
                await trio.sleep(self._dice.uniform(0.2, 0.9) * self._options.lease)
                link.mend()
            case "lost reply to COMMIT":
                link.lose_next_reply_to_commit()
                await sprung()
            case "late COMMIT":
                link.delay_next_commit(self._dice.uniform(0, 0.3))
                await sprung()
            case "database restart":
                await trio.to_thread.run_sync(self._database.stop)
                await trio.to_thread.run_sync(self._database.start)
            case "lease ended early":  # as when the database's clock jumps: two now think they own
                [(epoch,)] = await self._sql(f"SELECT epoch FROM {_SCHEMA}.lease")
                ending = f"UPDATE {_SCHEMA}.lease SET expires_at = now() WHERE epoch = {epoch}"
                while await self._sql(f"{ending} RETURNING 1"):  # noqa: ASYNC110
                    await trio.sleep(0.05)
                await _until(lambda: self._owner is not owner)

    async def _sql(self, statement: str) -> list[tuple]:
        return await trio.to_thread.run_sync(self._database.sql, statement)

    async def _keep_a_host(self) -> None:
        while not self._is_over:
            await self._live()

    async def _live(self, audit: Audit | None = None) -> None:
        options, number = self._options, self._lives
        self._lives += 1
        is_pooled = number % 2 == 1
        with (
            closing(Link((self._pooler if is_pooled else self._database).port)) as link,
            tempfile.TemporaryDirectory() as workspace,
            tempfile.TemporaryFile() as log,
        ):
            url = f"{link.url}&application_name=host-{number}"
            life = Life(
                number=number,
                seed=options.seed,
                workspace=workspace,
                store={"database": url, "standby": True},
                config={"database": {"leaseSeconds": options.lease}},
                callers=_CALLERS,
                latest_groups=self.ledger.of_groups.latest_serials,
                sabotage=host.NO_FENCE if options.no_fence else None,
                audit=audit,
            )
            start = partial(
                trio.run_process,
                [sys.executable, "-m", host.__name__],
                stdin=msgspec.json.encode(life),
                stdout=subprocess.PIPE,
                stderr=None if options.verbose else log,
                check=False,
                deliver_cancel=_kill,
            )
            async with trio.open_nursery() as nursery:
                own = Host(await nursery.start(start), link, is_pooled)
                self._hosts.append(own)
                if self._is_over and audit is None:
                    own.process.kill()
                await self._listen(own)
            self._hosts.remove(own)
            log.seek(0)
            last_words = log.read()[-_MOST_LOG_BYTES:].decode(errors="replace")
        allowed = (0,) if audit is not None else (0, host.GAVE_UP, -signal.SIGKILL)
        if own.process.returncode not in allowed:
            self.bad_exits.append(f"host {number}, with status {own.process.returncode}")
            print(last_words, file=sys.stderr)

    async def _listen(self, own: Host) -> None:
        unread = b""
        async with own.process.stdout as stream:
            async for data in stream:
                *lines, unread = (unread + data).split(b"\n")
                for record in map(_decode, lines):
                    own.records += 1
                    if isinstance(record, records.Opening):
                        own.openings += 1
                        if own.openings == 2:
                            self._owner, own.opened_at = own, time.monotonic()
                    # What a stale owner starts has no effect, so it isn't the run's last.
                    elif not (isinstance(record, _STARTS) and self._is_stale(own)):
                        self.ledger.add(record)

    def _is_stale(self, own: Host) -> bool:
        return own.openings == 2 and own is not self._owner


async def _kill(process: trio.Process) -> None:
    process.kill()


async def _until(condition: Callable[[], object]) -> None:
    with trio.fail_after(_PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="how many (300)")
    parser.add_argument("--lease", type=float, default=2, help="in seconds (2)")
    parser.add_argument("--seed", type=int, default=0, help="for the faults and the load (0)")
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=FAULTS, metavar="FAULT")
    parser.add_argument(
        "--no-fence", action="store_true", help="let stale owners write, on purpose"
    )
    parser.add_argument("--verbose", action="store_true", help="show the hosts' logs")
    options, began = parser.parse_args(), time.monotonic()
    with servers.postgres() as database, servers.pgbouncer(database) as pooler:
        trio.run((trial := Trial(options, database, pooler)).run)
        writers = database.sql("SELECT epoch, array_agg(name) FROM writers GROUP BY epoch")
    faults = trial.ledger.faults() | {
        "epochs with a stale owner's write": [str(row) for row in writers if len(row[1]) > 1],
        "hosts that ended with a bug": trial.bad_exits,
    }
    activity = {"seconds": round(time.monotonic() - began), "epochs with writes": len(writers)}
    report = {
        "activity": activity | trial.counts | trial.ledger.activity(),
        "seconds to take over": {
            fault: {"median": round(statistics.median(times), 2), "most": round(max(times), 2)}
            for fault, times in trial.takeovers.items()
        },
        "faults": faults,
    }
    print(json.dumps(report, indent=2))
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
