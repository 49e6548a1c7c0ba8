"""A durable runtime for LLM sub-agents. Start with `open_supervisor`."""

import importlib
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subagents.channels.protocol import Channel
    from subagents.child.hooks import ApprovalRequest
    from subagents.child.job import Job
    from subagents.client.handles.group import Group
    from subagents.client.handles.requester import Requester
    from subagents.client.handles.run import Run
    from subagents.client.handles.supervisor import Supervisor
    from subagents.client.lifespan import open_supervisor
    from subagents.client.queries import Load
    from subagents.client.remote_supervisor import connect
    from subagents.domain.announce import Announce
    from subagents.domain.groups import GroupInfo
    from subagents.domain.handoff import Handoff
    from subagents.domain.lifecycle import Reason, Status
    from subagents.domain.options import Attachment, Budget
    from subagents.domain.questions import Question
    from subagents.domain.runs import Outcome, RunInfo
    from subagents.domain.transcript import Usage
    from subagents.domain.views import DailyUsage
    from subagents.errors import (
        ConfigError,
        Forbidden,
        InvalidRequest,
        NotFound,
        Refused,
        StateDirInUse,
        StoreError,
        SubagentsError,
        SupervisorClosed,
        ToolError,
    )
    from subagents.models.protocol import Model
    from subagents.supervisor.broadcast import EventStream
    from subagents.tools.decorator import tool
    from subagents.tools.tool import Tool, ToolContext, ToolOutput

__all__ = [
    "Announce",
    "ApprovalRequest",
    "Attachment",
    "Budget",
    "Channel",
    "ConfigError",
    "DailyUsage",
    "EventStream",
    "Forbidden",
    "Group",
    "GroupInfo",
    "Handoff",
    "InvalidRequest",
    "Job",
    "Load",
    "Model",
    "NotFound",
    "Outcome",
    "Question",
    "Reason",
    "Refused",
    "Requester",
    "Run",
    "RunInfo",
    "StateDirInUse",
    "Status",
    "StoreError",
    "SubagentsError",
    "Supervisor",
    "SupervisorClosed",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolOutput",
    "Usage",
    "connect",
    "open_supervisor",
    "tool",
]

# Each name is imported at its first use, so that a command loads only what it needs.
_MODULE_OF = {
    "Announce": "domain.announce",
    "ApprovalRequest": "child.hooks",
    "Attachment": "domain.options",
    "Budget": "domain.options",
    "Channel": "channels.protocol",
    "ConfigError": "errors",
    "DailyUsage": "domain.views",
    "EventStream": "supervisor.broadcast",
    "Forbidden": "errors",
    "Group": "client.handles.group",
    "GroupInfo": "domain.groups",
    "Handoff": "domain.handoff",
    "InvalidRequest": "errors",
    "NotFound": "errors",
    "Job": "child.job",
    "Load": "client.queries",
    "Model": "models.protocol",
    "Outcome": "domain.runs",
    "Question": "domain.questions",
    "Reason": "domain.lifecycle",
    "Refused": "errors",
    "Requester": "client.handles.requester",
    "Run": "client.handles.run",
    "RunInfo": "domain.runs",
    "StateDirInUse": "errors",
    "Status": "domain.lifecycle",
    "StoreError": "errors",
    "SubagentsError": "errors",
    "Supervisor": "client.handles.supervisor",
    "SupervisorClosed": "errors",
    "Tool": "tools.tool",
    "ToolContext": "tools.tool",
    "ToolError": "errors",
    "ToolOutput": "tools.tool",
    "Usage": "domain.transcript",
    "connect": "client.remote_supervisor",
    "open_supervisor": "client.lifespan",
    "tool": "tools.decorator",
}

if not TYPE_CHECKING:  # or a checker would take any name for an attribute

    def __getattr__(name):
        if name in ("events", "models"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *__all__})


logging.getLogger(__name__).addHandler(logging.NullHandler())
