"""The protocol's methods. Nothing but its messages may reach stdout."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import acp
from acp import RequestError, schema

from sprag.acp.thread import COMMANDS, Thread
from sprag.core.runner import checked_id
from sprag.errors import SpragError, UsageError
from sprag.journal import SqlJournal
from sprag.layers.mcp import McpServer
from sprag.project import Options, Project, RunSettings
from sprag.workspace.boundary import check_workspace

# A session is in the journal only from its first message. By this prefix, one without any can still be loaded.
_PREFIX = "editor-"
_MODES = [
    schema.SessionMode(id="work", name="Work", description="Edits files and runs commands in the sandbox"),
    schema.SessionMode(id="plan", name="Plan", description="Reads and runs commands, but can write nothing"),
]
_LARGEST_MESSAGE = 200_000_000


class EditorAgent:
    editor: acp.Client

    def __init__(self, journal: SqlJournal, options: Options) -> None:
        self.journal = journal
        self.options = options
        self.threads: dict[str, Thread] = {}

    def on_connect(self, conn: acp.Client) -> None:
        self.editor = conn

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        capabilities = schema.AgentCapabilities(
            load_session=True,
            prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
            mcp_capabilities=schema.McpCapabilities(http=True),
            session_capabilities=schema.SessionCapabilities.model_validate({"list": {}, "close": {}}),
        )
        sprag = schema.Implementation(name="sprag", title="Sprag", version=version("sprag-harness"))
        return schema.InitializeResponse(protocol_version=1, agent_capabilities=capabilities, agent_info=sprag)

    async def new_session(self, cwd: str, mcp_servers: Any = None, **_: Any) -> schema.NewSessionResponse:
        thread = await self._open(_PREFIX + checked_id(None), cwd, mcp_servers or ())
        # The editor takes updates only for a session that it has been told of.
        asyncio.get_running_loop().call_later(0.05, thread.show, [_commands()])
        return schema.NewSessionResponse(session_id=thread.chat.id, modes=_modes(thread))

    async def load_session(self, cwd: str, session_id: str, mcp_servers: Any = None, **_: Any) -> Any:
        if not (session_id.startswith(_PREFIX) or self.journal.summary(session_id)):
            raise RequestError.session_not_found(session_id)
        thread = await self._open(session_id, cwd, mcp_servers or ())
        thread.show([*thread.updates.replay(session_id), _commands()])
        await thread.flush()
        return schema.LoadSessionResponse(modes=_modes(thread))

    async def list_sessions(self, cwd: str | None = None, **_: Any) -> schema.ListSessionsResponse:
        runs = self.journal.runs(prefix=_PREFIX, limit=1000)
        sessions = [
            schema.SessionInfo(session_id=run.id, cwd=run.workspace, title=" ".join(run.task.split())[:100])
            for run in runs
            if run.workspace and (cwd is None or Path(cwd).resolve() == Path(run.workspace))
        ]
        return schema.ListSessionsResponse(sessions=sessions)

    async def prompt(self, session_id: str, prompt: Sequence[Any], **_: Any) -> schema.PromptResponse:
        with _in_words():
            return schema.PromptResponse(stop_reason=await self._thread(session_id).prompt(prompt))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if thread := self.threads.get(session_id):
            thread.cancel()

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> schema.SetSessionModeResponse:
        if mode_id not in [mode.id for mode in _MODES]:
            raise RequestError(-32602, f"There is no mode {mode_id!r}. There are work and plan.")
        self._thread(session_id).planning = mode_id == "plan"
        return schema.SetSessionModeResponse()

    async def close_session(self, session_id: str, **_: Any) -> schema.CloseSessionResponse:
        if thread := self.threads.pop(session_id, None):
            await thread.close()
        return schema.CloseSessionResponse()

    def _thread(self, session_id: str) -> Thread:
        if session_id not in self.threads:
            raise RequestError.session_not_found(session_id)
        return self.threads[session_id]

    async def _open(self, id: str, cwd: str, servers: Sequence[Any]) -> Thread:
        with _in_words():
            project, found = Project.find(cwd), self.journal.summary(checked_id(id))
            check_workspace(project.workspace)
            stored = RunSettings.of(self.journal, found, self.options) if found else RunSettings(project, self.options)
            if stored.options.branch or stored.project.workspace != project.workspace:
                raise UsageError(f"The run {id} works in {found and found.workspace}, and not in {cwd}.")
            mcp = [
                _server(it, project) for it in servers if isinstance(it, schema.McpServerStdio | schema.HttpMcpServer)
            ]
            await self.close_session(id)
            self.threads[id] = Thread(self.editor, self.journal, id, stored, mcp)
        return self.threads[id]


async def serve(journal: SqlJournal, options: Options) -> None:
    """Answer on stdin and stdout until the editor leaves, and then end whatever is still at work."""
    agent = EditorAgent(journal, options)
    try:
        await acp.run_agent(cast(acp.Agent, agent), stdio_buffer_limit_bytes=_LARGEST_MESSAGE)
    finally:
        await asyncio.gather(*(thread.close() for thread in agent.threads.values()))


@contextmanager
def _in_words() -> Iterator[None]:
    """Editors show an error's message, which for any other exception would be only "Internal error"."""
    try:
        yield
    except SpragError as error:
        raise RequestError(-32602 if isinstance(error, UsageError) else -32603, str(error)) from None


def _server(given: schema.McpServerStdio | schema.HttpMcpServer, project: Project) -> McpServer:
    if isinstance(given, schema.HttpMcpServer):
        return McpServer(given.name, url=given.url, headers={it.name: it.value for it in given.headers})
    env = {it.name: it.value for it in given.env}
    return McpServer(given.name, given.command, given.args, env, folder=project.workspace)


def _modes(thread: Thread) -> schema.SessionModeState:
    return schema.SessionModeState(current_mode_id="plan" if thread.planning else "work", available_modes=_MODES)


def _commands() -> schema.AvailableCommandsUpdate:
    commands = [schema.AvailableCommand(name=name, description=what) for name, what in COMMANDS.items()]
    return schema.AvailableCommandsUpdate(available_commands=commands)
