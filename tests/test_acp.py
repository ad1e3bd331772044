"""`sprag acp` in a process of its own, driven by the protocol's official client."""

import asyncio
import base64
import io
import os
import sys
from contextlib import asynccontextmanager

import acp
import pytest
from acp import schema
from PIL import Image
from support import ROOT, processes_with, unique_seconds
from support.server import Raw, Turn, use


class Editor:
    def __init__(self, choices):
        self.choices, self.updates, self.asked = list(choices), [], []

    async def session_update(self, update, **_):
        self.updates.append(update)

    async def request_permission(self, tool_call, options, **_):
        self.asked.append(tool_call)
        kind = self.choices.pop(0)
        if kind is None:
            await asyncio.Event().wait()
        [choice] = [option.option_id for option in options if option.kind == kind]
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id=choice))

    async def start(self, **options):
        self.id = (await self.agent.new_session(cwd=os.getcwd(), **{"mcp_servers": [], **options})).session_id

    async def say(self, *blocks):
        blocks = [schema.TextContentBlock(text=it) if isinstance(it, str) else it for it in blocks]
        return (await self.agent.prompt(session_id=self.id, prompt=blocks)).stop_reason

    def of(self, kind):
        return [update for update in self.updates if update.session_update == kind]

    @property
    def text(self):
        return "".join(update.content.text for update in self.of("agent_message_chunk"))

    @property
    def diffs(self):
        parts = [part for update in self.of("tool_call_update") for part in update.content or ()]
        return [(os.path.relpath(it.path), it.old_text, it.new_text) for it in parts if it.type == "diff"]

    @property
    def statuses(self):
        calls = [it for it in self.updates if getattr(it, "status", None)]
        return list({update.tool_call_id: update.status for update in calls}.values())


@asynccontextmanager
async def editor(*choices, options=()):
    client, command = Editor(choices), [sys.executable, "-m", "sprag", "acp", *options]
    async with acp.spawn_agent_process(client, *command, env=dict(os.environ), cwd="/") as (client.agent, _):
        assert (await client.agent.initialize(protocol_version=1)).agent_capabilities.load_session
        yield client


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def test_edits_approvals_and_undo_are_shown_and_a_new_process_loads_them(server, repository):
    (repository / "sprag.toml").write_text('[approvals]\nask = ["touch *"]\n')
    edit = use("edit_file", path="README.md", old="A", new="The")
    shell = use("run_bash", command="touch new; echo KEY=1 > .env.local; echo '```'")
    todo = use("todo", items=["[x] Edit", "[>] Check"])
    server.script(Turn("Editing.", [edit, todo]), shell, use("run_bash", command="touch no"), "All done.", "Again.")

    async def work():
        async with editor("allow_once", "reject_once") as first:
            await first.start()
            assert await first.say("Edit it.") == "end_turn"
        assert first.diffs == [("README.md", "A project.\n", "The project.\n"), ("new", None, "")]
        assert (first.text, len(first.of("agent_message_chunk"))) == ("Editing.All done.", 4)
        assert first.statuses == ["completed", "completed", "completed", "failed"]
        assert [it.kind for it in first.of("tool_call")] == ["edit", "other", "execute", "execute"]
        assert [it.tool_call_id for it in first.asked] == [it.tool_call_id for it in first.of("tool_call")[2:]]
        assert [entry.status for entry in first.of("plan")[0].entries] == ["completed", "in_progress"]
        assert first.of("usage_update")[0].cost.amount > 0
        assert "````\\n```" in str(first.updates)
        async with editor() as second:
            [listed] = (await second.agent.list_sessions(cwd=str(repository))).sessions
            second.id = listed.session_id
            await second.agent.load_session(cwd=str(repository), session_id=second.id, mcp_servers=[])
            await until(lambda: second.of("available_commands_update"))
            assert (second.text, second.diffs, second.statuses) == (first.text, first.diffs, first.statuses)
            assert second.updates[0].content.text == listed.title == "Edit it."
            await second.say("/undo")
            await second.say("More.")

    asyncio.run(work())
    assert ((repository / "README.md").read_text(), (repository / "no").exists()) == ("A project.\n", False)
    assert "All done." in server.last


def test_a_cancel_ends_a_command_or_an_open_approval_and_the_session_goes_on(server, workspace):
    seconds = unique_seconds()
    server.script(use("run_bash", command=f"sleep {seconds}"), use("write_file", path="AGENTS.md", content="Hi"), "Ok.")

    async def work():
        async with editor(None) as it:
            await it.start()
            for has_begun in (lambda: processes_with(seconds), lambda: it.asked):
                turn = asyncio.create_task(it.say("Go."))
                await until(has_begun)
                await it.agent.cancel(session_id=it.id)
                assert await turn == "cancelled"
            assert (processes_with(seconds), it.statuses) == ([], ["failed", "failed"])
            assert it.asked[0].content[-1].new_text == "Hi"
            assert await it.say("Leave it.") == "end_turn"

    asyncio.run(work())
    assert ((workspace / "AGENTS.md").exists(), "did not allow" in server.last) == (False, False)


def test_images_links_unsaved_text_and_the_editors_mcp_servers_reach_the_model(server, workspace):
    Image.new("RGB", (9, 9)).save(png := io.BytesIO(), "PNG")
    (workspace / "a b.txt").write_text("On disk.")
    server.script(use("mcp__t__add", a=20, b=22), "Seen.")

    def embedded(name):
        resource = schema.TextResourceContents(uri=f"{(workspace / name).as_uri()}#L1:2", text="Unsaved.")
        return schema.EmbeddedResourceContentBlock(resource=resource)

    async def work():
        async with editor() as it:
            script = str(ROOT / "tests/support/mcp_server.py")
            await it.start(mcp_servers=[schema.McpServerStdio(name="t", command=sys.executable, args=[script], env=[])])
            with pytest.raises(acp.RequestError, match="holds secrets"):
                await it.say(embedded(".env"))
            image = schema.ImageContentBlock(data=base64.b64encode(png.getvalue()).decode(), mime_type="image/png")
            links = [
                schema.ResourceContentBlock(name="a", uri=path.as_uri()) for path in (workspace / "a b.txt", workspace)
            ]
            await it.say("Look at", *links, embedded("c.py"), image)

    asyncio.run(work())
    assert [part in server.last for part in ("On disk.", "Unsaved.", '"type":"image"', '"42"')] == [True] * 4


def test_no_ending_but_an_answer_or_a_question_looks_like_one(server, workspace):
    server.script(use("ask_user", question="Which?"), use("write_file", path="a", content=""), use("todo", items=[]))
    server.script(Turn(stop="refusal"), Raw(402, {"error": {"message": "No credit."}}))

    note = schema.EmbeddedResourceContentBlock(resource=schema.TextResourceContents(uri="zed:///n", text="A note."))

    async def work():
        async with editor(options=["--max-steps", "3"]) as it:
            with pytest.raises(acp.RequestError, match="not a folder"):
                await it.agent.new_session(cwd=str(workspace / "gone"), mcp_servers=[])
            await it.start()
            await it.agent.set_session_mode(session_id=it.id, mode_id="plan")
            assert (await it.say("Go."), it.text.strip()) == ("end_turn", "Which?")
            assert [await it.say("That.", note), await it.say("On.")] == ["max_turn_requests", "refusal"]
            with pytest.raises(acp.RequestError, match="No credit"):
                await it.say("On.")

    asyncio.run(work())
    assert ("The user says: That." in server.last and "A note." in server.last, (workspace / "a").exists()) == (
        True,
        False,
    )


def test_a_guard_outlasts_a_switch_to_a_branch_that_lacks_it(server, repository, git, commit):
    git("branch", "without")
    commit("Strict", **{".sprag/rules/no-touch.toml": '[guard]\ncommand = "touch"\n'})
    server.script(
        use("run_bash", command="git switch without"), "Done.", use("run_bash", command="touch made"), "Done."
    )

    async def work():
        async with editor() as it:
            await it.start()
            await it.say("Switch.")
            await it.say("Touch.")
        return it.statuses

    assert (asyncio.run(work()), git("branch", "--show-current")) == (["completed", "failed"], "without")
    assert not (repository / "made").exists()
