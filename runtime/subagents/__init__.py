"""A durable runtime for LLM sub-agents. Start with `open_supervisor`."""

import logging

from subagents.api.opening import open_supervisor
from subagents.api.requester import Requester
from subagents.api.run import Run
from subagents.api.supervisor import Supervisor
from subagents.channels.protocol import Channel
from subagents.domain.announce import Announce
from subagents.domain.handoff import Handoff
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.options import Attachment, Budget
from subagents.domain.questions import Question
from subagents.domain.runs import Outcome, RunInfo
from subagents.domain.transcript import Usage
from subagents.errors import (
    ConfigError,
    Forbidden,
    InvalidRequest,
    Refused,
    StateDirInUse,
    StoreError,
    SubagentsError,
    SupervisorClosed,
    ToolError,
)
from subagents.models.protocol import Model
from subagents.supervisor.host_calls import ApprovalRequest
from subagents.tools.decorator import tool
from subagents.tools.tool import Tool, ToolContext, ToolOutput

__all__ = [
    "Announce",
    "ApprovalRequest",
    "Attachment",
    "Budget",
    "Channel",
    "ConfigError",
    "Forbidden",
    "Handoff",
    "InvalidRequest",
    "Model",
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
    "open_supervisor",
    "tool",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
