"""The config that a history's settings stand for."""

from functools import lru_cache
from typing import Any

from benchmarks.simulation.history import FALLBACKS, Settings
from benchmarks.simulation.record import INSTRUCTIONS
from subagents.config.loading import load_config
from subagents.config.settings import Config

_COMMAND_SECONDS = 45
# Only output is priced, and each reply has one token of it.
_A_DOLLAR_A_CALL = {"input": 0, "output": 1_000_000}


@lru_cache(maxsize=8)
def config_of(settings: Settings, root: str) -> Config:
    return load_config(_document(settings, root))


def _document(settings: Settings, root: str) -> dict[str, Any]:
    subagents = {
        "maxConcurrent": settings.slots,
        "maxChildrenPerAgent": settings.max_children,
        "maxPendingSteers": settings.max_pending_steers,
        "maxWaitMinutes": settings.max_wait_minutes,
        "askTimeoutHours": settings.ask_timeout_hours,
        "retainDays": settings.retain_days,
        "archiveAfterMinutes": settings.archive_minutes,
        "maxRunTimeoutSeconds": settings.max_timeout,
        "allowModels": list(settings.allowed_models),
        "budget": {"usdPerDay": settings.usd_per_day, "turns": settings.max_turns},
        "maxAbsenceHours": settings.max_absence_hours,
        "allowRuntimes": ["function"],
        "stallSeconds": 15,
        "approvalTimeoutSeconds": 10,
        "hookTimeoutSeconds": 10,
    }
    models: dict[str, dict[str, Any]] = {
        "p/large": {"fallbacks": list(FALLBACKS["p/large"])},
        "p/small": {"contextWindow": 3600},
        "q/spare": {},
    }
    paces = {
        "maxConcurrent": settings.provider_slots,
        "requestsPerMinute": settings.requests_per_minute,
    }
    limits = {"maxConcurrent": settings.tenant_slots, "usdPerDay": settings.tenant_usd_per_day}
    tools = ["look", "queue", "guarded", "ask_parent", "read", "write", "edit", "exec"]
    tools += ["effect"] * (not settings.denies_effects)
    return {
        "agents": {
            "defaults": {
                "model": "q/spare",
                "workspace": f"{root}/work",
                "instructions": INSTRUCTIONS,
                "subagents": subagents,
                "sandbox": {"mode": "off"},  # or a tenant's command would need a real one
                "models": {name: {"cost": _A_DOLLAR_A_CALL, **own} for name, own in models.items()},
            }
        },
        "models": {"providers": {"p": paces}},
        "tenants": {"defaults": limits, "entries": {"beta": {"sharedKeys": True}}},
        "tools": {
            "subagents": {"tools": {"allow": tools, "ask": ["exec"] * settings.asks_before_exec}},
            "exec": {"timeoutSec": _COMMAND_SECONDS},
        },
        "acp": {
            "enabled": True,
            "defaultAgent": "coder",
            "agents": {"coder": {"command": "coder"}},
            "permissionMode": settings.permission_mode,
        },
    }
