"""Everything that can be written, by subject. `moves.py` is the only writer of a run's phase."""

from subagents.store.operations.attachments import Part, ReadPart
from subagents.store.operations.attempts import (
    Append,
    Claim,
    ClaimLead,
    Finish,
    Leave,
    NewSteps,
    Started,
)
from subagents.store.operations.deadlines import ModelHold, PassDeadlines
from subagents.store.operations.endings import EndRow, RowEnd, StopGroup, StoreClosing
from subagents.store.operations.new_runs import Accept, AcceptGroup
from subagents.store.operations.outages import SaveOutages
from subagents.store.operations.outbox import Acknowledge, Post
from subagents.store.operations.pauses import Pause, PauseAtLimit, PauseScope, Resume
from subagents.store.operations.questions import (
    AddQuestion,
    DenyQuestions,
    SettleQuestion,
    WithdrawQuestion,
)
from subagents.store.operations.retention import Sweep
from subagents.store.operations.startup import (
    ExcuseAbsence,
    MarkSeen,
    Opened,
    Recover,
    RequeueForCode,
    SkipAbsence,
)
from subagents.store.operations.steers import AddSteer
from subagents.store.operations.tenants import EraseTenant, KeepTenantFolders, Scrub
from subagents.store.operations.updates import UpdateGroup, UpdateRun

__all__ = [
    "Accept",
    "AcceptGroup",
    "Acknowledge",
    "AddQuestion",
    "AddSteer",
    "Append",
    "Claim",
    "ClaimLead",
    "DenyQuestions",
    "EndRow",
    "EraseTenant",
    "ExcuseAbsence",
    "Finish",
    "KeepTenantFolders",
    "Leave",
    "MarkSeen",
    "ModelHold",
    "NewSteps",
    "Opened",
    "Part",
    "PassDeadlines",
    "Pause",
    "PauseAtLimit",
    "PauseScope",
    "Post",
    "ReadPart",
    "Recover",
    "RequeueForCode",
    "Resume",
    "RowEnd",
    "SaveOutages",
    "Scrub",
    "SettleQuestion",
    "SkipAbsence",
    "Started",
    "StopGroup",
    "StoreClosing",
    "Sweep",
    "UpdateGroup",
    "UpdateRun",
    "WithdrawQuestion",
]
