"""A project's files, turned into an `Agent`."""

from sprag.project.files import Project
from sprag.project.loading import Options, RunSettings, load_agent

__all__ = ["Options", "Project", "RunSettings", "load_agent"]
