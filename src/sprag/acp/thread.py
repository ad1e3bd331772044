"""One of an editor's sessions: a chat whose events go to the editor, and whose questions the editor answers."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from acp import Client, schema

from sprag.acp.prompts import as_message
from sprag.acp.updates import Update, Updates, remark
from sprag.agent import Agent
from sprag.chat import Chat
from sprag.checks.permits import lasting, named_by
from sprag.core.events import Answered, Asked, Replied
from sprag.core.messages import ModelError
from sprag.core.run import Answer
from sprag.errors import BudgetSpent, Conflict, DoesNotFit, GaveUp, RunCancelled, RunWaiting
from sprag.journal import SqlJournal
from sprag.layers.mcp import McpServer
from sprag.project import RunSettings
from sprag.util.text import some

COMMANDS = {
    "undo": "Take back the changes made for your last message that led to any",
    "redo": "Take back the last undo",
    "compact": "Replace the earlier steps with a summary now",
}


class Thread:
    def __init__(self, editor: Client, journal: SqlJournal, id: str, stored: RunSettings, mcp: list[McpServer]) -> None:
        self._editor, self._stored, self._mcp = editor, stored, mcp
        self._warnings = list(stored.project.warnings)
        self._turn: asyncio.Task[Any] | None = None
        self._outbox: asyncio.Queue[Update] = asyncio.Queue()
        self.chat: Chat = Chat(journal, id, self._load_agent)
        self.updates = Updates(journal, stored.project.workspace)
        self.planning = bool((earlier := journal.summary(id)) and earlier.planning)
        self._agent = self._load_agent()
        self._sender = asyncio.create_task(self._send_updates())

    def show(self, updates: Iterable[Update]) -> None:
        for update in updates:
            self._outbox.put_nowait(update)

    async def flush(self) -> None:
        await self._outbox.join()

    async def prompt(self, blocks: Sequence[Any]) -> Any:
        """Take a turn, and return why it stopped. All its updates have been sent by then."""
        if self._turn and not self._turn.done():
            raise Conflict("The agent is still at work on your last message.")
        self._turn = turn = asyncio.create_task(self._take_turn(blocks))
        try:
            await asyncio.wait([turn])
        finally:
            self.cancel()
        await self.flush()
        return "cancelled" if turn.cancelled() or turn.cancelling() else turn.result()

    def cancel(self) -> None:
        if self._turn and not self._turn.cancelling():
            self._turn.cancel()

    async def close(self) -> None:
        self.cancel()
        await asyncio.gather(*filter(None, [self._turn]), return_exceptions=True)
        await self.chat.close()
        self._sender.cancel()

    def _load_agent(self) -> Agent:
        """Read the settings afresh, so that what the user has just edited or learned applies at once."""
        stored = self._stored.afresh(self.chat.journal, self.chat.id)
        self._agent = stored.agent(journal=self.chat.journal, person=self._ask, mcp=self._mcp)
        return self._agent

    async def _take_turn(self, blocks: Sequence[Any]) -> str:
        text, attached = await asyncio.to_thread(as_message, self.chat.journal, blocks)
        self.show(map(remark, self._warnings))
        self._warnings.clear()
        if text.startswith("/") and text[1:] in COMMANDS:
            self.show([remark(await self._command(text[1:]))])
            return "end_turn"
        try:
            await self.chat.ask(
                [text, *attached], plan=self.planning, on_event=lambda it: self.show(self.updates.of(it))
            )
        except RunCancelled:
            return "cancelled"
        except RunWaiting:
            return "end_turn"
        except (BudgetSpent, DoesNotFit, GaveUp) as error:
            self.show([remark("The task is not done." if isinstance(error, GaveUp) else str(error))])
            return {BudgetSpent: "max_turn_requests", DoesNotFit: "max_tokens"}.get(type(error), "end_turn")
        except ModelError as error:
            if error.kind != "refusal":
                raise
            self.show([remark(str(error))])
            return "refusal"
        await self._show_usage()
        return "end_turn"

    async def _command(self, name: str) -> str:
        if name == "compact":
            return "The conversation was compacted." if await self.chat.compact() else "Nothing was compacted."
        if name == "redo":
            return "\n".join((await self.chat.redo()).lines("redid"))
        return "\n".join((await self.chat.undo(to_step=self.chat.last_changing_turn(), review=_refuse)).lines("undid"))

    async def _show_usage(self) -> None:
        run = self.chat.summary
        *_, last = self.chat.journal.read(run.id, only=[Replied])
        if window := await self._agent.setup.model.window():
            cost = None if run.cost is None else schema.Cost(amount=run.cost, currency="USD")
            self.show([schema.UsageUpdate(used=last.reply.usage.total_tokens, size=window, cost=cost)])

    async def _ask(self, asked: Asked) -> Answer:
        """Ask for an approval. A question ends the turn instead, and the next message answers it."""
        if asked.kind == "question":
            return None
        options = [schema.PermissionOption(option_id="once", name="Allow once", kind="allow_once")]
        if lasting(asked.permits):
            options.append(schema.PermissionOption(option_id="run", name="Allow in this thread", kind="allow_always"))
        if named := named_by(asked.permits):
            always = f"Always allow {named} in this project"
            options.append(schema.PermissionOption(option_id="always", name=always, kind="allow_always"))
        options.append(schema.PermissionOption(option_id="deny", name="Deny", kind="reject_once"))
        await self.flush()
        call = self.updates.for_approval(asked)
        answer = await self._editor.request_permission(session_id=self.chat.id, tool_call=call, options=options)
        choice: Any = getattr(answer.outcome, "option_id", None)
        if choice not in [option.option_id for option in options]:
            self.cancel()
            await asyncio.Event().wait()
        return False if choice == "deny" else Answered(approved=True, scope=choice)

    async def _send_updates(self) -> None:
        while True:
            update = await self._outbox.get()
            with suppress(ConnectionError):
                await self._editor.session_update(session_id=self.chat.id, update=update)
            self._outbox.task_done()


def _refuse(paths: Sequence[str]) -> None:
    raise Conflict(f"It isn't known who changed {some(paths)}. Use `sprag undo` in a terminal, which asks first.")
