"""The agent's files and shell, behind one boundary."""

from sprag.workspace.boundary import Sandbox
from sprag.workspace.local import LocalWorkspace, open_workspace

__all__ = ["LocalWorkspace", "Sandbox", "open_workspace"]
