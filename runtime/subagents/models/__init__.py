"""What you need to write a `Model`, or to read a transcript.

A `Message` is a `UserTurn`, an `AssistantTurn` or a `ToolResult`.
"""

from subagents.domain.failures import Failure
from subagents.domain.schemas import ToolSchema
from subagents.domain.transcript import (
    AssistantTurn,
    Image,
    Message,
    ToolCall,
    ToolResult,
    Usage,
    UserTurn,
)
from subagents.models.protocol import Model, ModelError, ModelRequest

__all__ = [
    "AssistantTurn",
    "Failure",
    "Image",
    "Message",
    "Model",
    "ModelError",
    "ModelRequest",
    "ToolCall",
    "ToolResult",
    "ToolSchema",
    "Usage",
    "UserTurn",
]
