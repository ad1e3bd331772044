"""Sprag, an agent harness. Read `core/loop.py`, then `default_layers` in `agent.py`, then any one layer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sprag.agent import Agent as Agent
    from sprag.agent import default_layers as default_layers
    from sprag.checks.guard import Guard as Guard
    from sprag.checks.hook import Hook as Hook
    from sprag.checks.hook import HookEvent as HookEvent
    from sprag.core import events as events
    from sprag.core.effects import Effect as Effect
    from sprag.core.errors import ModelError as ModelError
    from sprag.core.errors import RunBusy as RunBusy
    from sprag.core.errors import RunError as RunError
    from sprag.core.errors import RunFailed as RunFailed
    from sprag.core.errors import RunStopped as RunStopped
    from sprag.core.errors import RunWaiting as RunWaiting
    from sprag.core.layer import Layer as Layer
    from sprag.core.messages import Call as Call
    from sprag.core.messages import ToolResult as ToolResult
    from sprag.core.messages import Usage as Usage
    from sprag.core.run import Run as Run
    from sprag.core.run import View as View
    from sprag.core.runner import Result as Result
    from sprag.core.tool import Tool as Tool
    from sprag.core.tool import tool as tool
    from sprag.layers.mcp import McpServer as McpServer
    from sprag.util.errors import SpragError as SpragError
    from sprag.util.errors import ToolError as ToolError
    from sprag.util.errors import UsageError as UsageError
    from sprag.workflows import Flow as Flow
    from sprag.workflows import StepFailed as StepFailed
    from sprag.workflows import Workflow as Workflow
    from sprag.workflows import workflow as workflow
    from sprag.workspace import Sandbox as Sandbox

# Names load on first use, so that the command line starts without importing what it doesn't need.
_EXPORTS = {
    "agent": "Agent default_layers",
    "core.errors": "ModelError RunBusy RunError RunFailed RunStopped RunWaiting",
    "util.errors": "SpragError ToolError UsageError",
    "core.effects": "Effect",
    "checks.guard": "Guard",
    "checks.hook": "Hook HookEvent",
    "core.layer": "Layer",
    "core.messages": "Call ToolResult Usage",
    "core.run": "Run View",
    "core.runner": "Result",
    "core.tool": "Tool tool",
    "layers.mcp": "McpServer",
    "workflows": "Flow StepFailed Workflow workflow",
    "workspace": "Sandbox",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = ["events", *_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name == "events":
        return import_module("sprag.core.events")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'sprag' has no attribute {name!r}")
    return getattr(import_module(f"sprag.{_MODULE_OF[name]}"), name)
