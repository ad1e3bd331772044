"""Which agent a server or a worker runs: the project's, or one from the user's own module."""

import importlib
import sys
from dataclasses import dataclass, field
from pathlib import Path

from sprag.agent import Agent
from sprag.core.events import RunStarted
from sprag.core.history import Summary
from sprag.journal import SqlJournal
from sprag.project import Options, Project, RunSettings
from sprag.util.errors import UsageError


def import_agent(name: str) -> Agent:
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise UsageError(f"--agent takes MODULE:NAME, as in app:agent, not {name!r}.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"Can't load {name}: {error}") from None
    if not isinstance(found, Agent):
        raise UsageError(f"{name} is a {type(found).__name__}, not an Agent or a workflow.")
    return found


@dataclass(frozen=True)
class AgentSource:
    """The project's agent is loaded afresh for each run, so that a new rule applies at once."""

    journal: SqlJournal
    given: Agent | None = None
    options: Options = field(default_factory=Options)

    def __call__(self) -> Agent:
        return self.given or RunSettings(Project.find(), self.options).agent(journal=self.journal)

    def for_run(self, run: Summary) -> Agent:
        return RunSettings.of(self.journal, run).agent(journal=self.journal) if self._from_the_terminal(run) else self()

    def _from_the_terminal(self, run: Summary) -> bool:
        return any(event.settings for event in self.journal.read(run.id, only=[RunStarted]))

    def obstacle(self, run: Summary) -> str | None:
        """Why a run that this server didn't start can't be continued by it."""
        if not self._from_the_terminal(run):
            return f"Another program started the run {run.id}. Continue it from there."
        options = RunSettings.of(self.journal, run).options
        if options.without or options.branch:
            return f"The run {run.id} was started with --without or --branch. Continue it with `sprag resume`."
        return None
