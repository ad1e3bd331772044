"""The names that `from sprag import ...` gives."""

from sprag.agent import Agent, default_layers
from sprag.chat import Chat
from sprag.checks.approval import Approvals
from sprag.checks.guard import Guard
from sprag.checks.hook import Hook, HookEvent
from sprag.core import events
from sprag.core.effects import Effect
from sprag.core.layer import Layer
from sprag.core.messages import Call, ModelError, Note, Reply, Results, ToolResult, Usage
from sprag.core.run import Run, View
from sprag.core.runner import Result
from sprag.core.tool import Tool, tool
from sprag.errors import (
    RunBusy,
    RunCancelled,
    RunError,
    RunFailed,
    RunStopped,
    RunWaiting,
    SpragError,
    ToolError,
    UsageError,
)
from sprag.layers.mcp import McpServer
from sprag.media import file_result
from sprag.workflows import Flow, StepFailed, Workflow, workflow
from sprag.workspace import Sandbox

__all__ = ["Agent", "Effect", "Guard", "Hook", "HookEvent", "Layer", "McpServer", "Sandbox", "default_layers"]
__all__ += ["Call", "Result", "Run", "Tool", "ToolResult", "Usage", "View", "events", "tool"]
__all__ += ["Approvals", "Chat", "Note", "Reply", "Results", "file_result"]
__all__ += ["Flow", "StepFailed", "Workflow", "workflow"]
__all__ += ["ModelError", "RunBusy", "RunCancelled", "RunError", "RunFailed", "RunStopped", "RunWaiting"]
__all__ += ["SpragError", "ToolError", "UsageError"]
