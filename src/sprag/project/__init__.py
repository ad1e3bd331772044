"""A project's files, turned into an `Agent`."""

from sprag.project.files import Project
from sprag.project.loading import Options, agent_for_run, load_agent

__all__ = ["Options", "Project", "agent_for_run", "load_agent"]
