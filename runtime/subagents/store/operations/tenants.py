"""What is stored by tenant: its folders, and erasing all of it."""

import os

from subagents.config.settings import TenantFolder
from subagents.domain.tenants import scoped_key
from subagents.store import damaged
from subagents.store.changes import SpendErased, Withdrawn
from subagents.store.connection import Connection
from subagents.store.operations import outages, retention
from subagents.store.operations.pauses import PauseScope
from subagents.store.rows import OF_TENANT
from subagents.store.transaction import Operation, Transaction

_CHUNK = 500


class KeepTenantFolders(Operation[tuple[TenantFolder, ...]], frozen=True):
    """Add to the folders that tenants have had, less those of `erased`. Gives them all.

    They are stored so that a folder stays hidden from other tenants once the config has dropped it.
    """

    folders: tuple[TenantFolder, ...]
    erased: str | None = None

    def apply(self, tx: Transaction) -> tuple[TenantFolder, ...]:
        db = tx.db
        if self.erased:
            db.execute("DELETE FROM tenant_folders WHERE tenant = ?", (self.erased,))
        rows = db.execute("SELECT tenant, CAST(path AS BLOB) FROM tenant_folders").fetchall()
        kept = {TenantFolder(tenant, os.fsdecode(path)) for tenant, path in rows}
        new = [(tenant, os.fsencode(path)) for tenant, path in sorted(set(self.folders) - kept)]
        db.executemany("INSERT INTO tenant_folders VALUES (?, ?)", new)
        return tuple(sorted(kept.union(self.folders)))


def recover_folders(
    tx: Transaction, configured: tuple[TenantFolder, ...]
) -> tuple[TenantFolder, ...] | None:
    """All the folders that tenants have had, or None if the store holds nothing of any tenant's.

    In that case the earlier folders are forgotten, as there is nothing in them to hide.
    """
    db = tx.db
    has_tenants = any(
        db.exists(rows)
        for rows in ("usage WHERE tenant > ''", "runs INDEXED BY runs_by_tenant WHERE tenant != ''")
    )
    if not has_tenants:
        db.execute("DELETE FROM tenant_folders")
    folders = KeepTenantFolders(configured).apply(tx)
    return folders if has_tenants else None


class EraseTenant(Operation[bool], frozen=True):
    """Remove some of a tenant's rows, unless it has an unfinished run. Gives whether all went."""

    tenant: str

    def apply(self, tx: Transaction) -> bool:
        db, whose = tx.db, {"tenant": self.tenant}
        if db.exists(f"runs WHERE {OF_TENANT} AND shelved = FALSE AND ended_at IS NULL", whose):
            return False
        announces = db.execute(f"SELECT id FROM outbox WHERE {OF_TENANT}", whose).fetchall()
        db.execute(f"DELETE FROM outbox WHERE {OF_TENANT}", whose)
        query = f"SELECT DISTINCT session FROM runs WHERE {OF_TENANT} LIMIT {_CHUNK}"
        sessions = db.execute(query, whose).fetchall()
        retention.forget(db, sessions)
        damaged.erase_orphans(db)
        if is_done := len(sessions) < _CHUNK:
            _erase_mentions(db, self.tenant)
            PauseScope(self.tenant, on=False).apply(tx)
            db.execute("DELETE FROM usage WHERE tenant = :tenant", whose)
            db.execute(
                "DELETE FROM spend WHERE instr(requester, ?) = 1", (scoped_key(self.tenant, ""),)
            )
            tx.report(SpendErased(self.tenant))
        tx.report(Withdrawn(tuple(row[0] for row in announces)))
        return is_done


class Scrub(Operation[None], frozen=True):
    """Clear the copies of deleted rows out of the database's files, if those are ours to clear."""

    def apply(self, tx: Transaction) -> None:
        """That can't be done inside a transaction, so the database does it after the commit."""


def _erase_mentions(db: Connection, tenant: str) -> None:
    """Remove from the host's own lists the tenant's outages, and the models that only it used."""
    others = [outage for outage in outages.load(db) if outage.credential != tenant]
    outages.save(db, others)
    db.execute(
        "DELETE FROM models_that_answered WHERE name IN "
        "(SELECT model FROM usage WHERE tenant = :tenant "
        "EXCEPT SELECT model FROM usage WHERE tenant != :tenant)",
        {"tenant": tenant},
    )
