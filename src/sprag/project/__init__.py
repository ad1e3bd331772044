"""A project's files, turned into an `Agent`."""

from sprag.project.files import Project
from sprag.project.loading import Options, Stored, load_agent

__all__ = ["Options", "Project", "Stored", "load_agent"]
