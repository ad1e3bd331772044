import json

import pytest

from sprag import RunStopped, RunWaiting, Usage, UsageError
from sprag.core.messages import Reply
from sprag.project import load_agent
from sprag.testing import ScriptedModel, call

LOG = 'cat >> "$CLAUDE_PROJECT_DIR/log"; echo >> "$CLAUDE_PROJECT_DIR/log"'
WRITE = call("write_file", path="a.py", content="x")


@pytest.fixture
def hooked(workspace):
    """Write Claude Code's settings, and give the project's agent on a scripted model."""

    def make(hooks, *steps):
        groups = {
            event: [{"matcher": hook.pop("matcher", ""), "hooks": [{"type": "command", **hook}]}]
            for event, given in hooks.items()
            for hook in [{"command": given} if isinstance(given, str) else dict(given)]
        }
        (workspace / ".claude").mkdir(exist_ok=True)
        (workspace / ".claude/settings.json").write_text(json.dumps({"permissions": {}, "hooks": groups}))
        return load_agent(model=ScriptedModel(*steps, "Done."))

    return make


def run(agent):
    agent.run_sync("Go.", id="r")
    return agent.setup.model


def says(**fields):
    return f"echo '{json.dumps(fields)}'"


def test_all_eight_events_fire_with_claude_codes_names_and_payloads(hooked, workspace):
    events = "SessionStart UserPromptSubmit PreToolUse PostToolUse PostToolUseFailure Stop SubagentStop PreCompact"
    big = Reply(calls=(call("edit_file", path="a.py", old="x", new="y"),), usage=Usage(200_000))
    steps = [
        WRITE,
        call("run_bash", command="echo no; exit 3", timeout=5),
        call("delegate", task="Look."),
        "Seen.",
        big,
        "Summary.",
    ]
    run(hooked(dict.fromkeys(events.split(), LOG), *steps))
    log = [json.loads(line) for line in (workspace / "log").read_text().splitlines()]
    assert [(entry["hook_event_name"], entry.get("tool_name") or entry.get("source")) for entry in log] == [
        *[("SessionStart", "startup"), ("UserPromptSubmit", None), ("PreToolUse", "Write"), ("PostToolUse", "Write")],
        *[("PreToolUse", "Bash"), ("PostToolUseFailure", "Bash"), ("PreToolUse", "Agent"), ("SubagentStop", None)],
        *[("PostToolUse", "Agent"), ("PreToolUse", "Edit"), ("PostToolUse", "Edit"), ("PreCompact", None)],
        *[("SessionStart", "compact"), ("Stop", None)],
    ]
    assert log[2]["tool_input"] == {"file_path": str(workspace / "a.py"), "content": "x"}
    assert (log[4]["tool_input"]["timeout"], log[5]["error"], log[9]["tool_input"]["old_string"]) == (
        5000,
        "Exit code 3\nno",
        "x",
    )
    assert (log[1]["prompt"], log[-1]["last_assistant_message"], log[-1]["session_id"]) == ("Go.", "Done.", "r")


@pytest.mark.parametrize(
    ("hook", "told"),
    [
        ("echo ignored; echo 'Not there.' >&2; exit 2", "failed:\nNot there."),
        (says(hookSpecificOutput={"permissionDecision": "deny", "permissionDecisionReason": "Denied."}), "Denied."),
        (says(decision="block", reason="Old style."), "Old style."),
        (says(hookSpecificOutput={"permissionDecision": "allow"}) + "; exit 2", "failed"),
        ("exit 1", "broke"),
        ("./missing.sh", "broke"),
        ("echo '{not json'", "broke"),
        ({"command": "sleep 60", "timeout": 0.3}, "broke"),
        ({"command": "exit 2", "matcher": "Edit|Write"}, "failed"),
        ({"command": "exit 2", "matcher": "^Wri.*", "if": "Edit(*.py)"}, "failed"),
        ({"command": "exit 2", "matcher": "Writ"}, None),
        ({"command": "exit 2", "if": "Bash(git *)"}, None),
    ],
)
def test_a_hook_before_a_tool_blocks_when_it_refuses_or_breaks(hooked, workspace, hook, told):
    [result] = run(hooked({"PreToolUse": hook}, WRITE)).results
    assert (workspace / "a.py").exists() == (told is None)
    assert (told or "Created") in result.text


def test_a_rewritten_call_is_what_approval_sees_and_allow_skips_no_approval(hooked):
    rewrite = says(
        hookSpecificOutput={"permissionDecision": "allow", "updatedInput": {"command": "git push", "description": "x"}}
    )
    with pytest.raises(RunWaiting, match="command: git push"):
        run(hooked({"PreToolUse": rewrite}, call("run_bash", command="ls")))


def test_context_and_feedback_reach_the_model_and_other_broken_hooks_do_not_block(hooked):
    stop = "grep -q '\"stop_hook_active\": true' || { echo 'Check again.' >&2; exit 2; }"
    after = says(decision="block", reason="Lint failed.", hookSpecificOutput={"additionalContext": "See the guide."})
    model = run(
        hooked(
            {"SessionStart": "echo On main.", "UserPromptSubmit": "exit 1", "PostToolUse": after, "Stop": stop},
            WRITE,
            "Early.",
        )
    )
    assert "Lint failed.\nSee the guide." in model.results[0].text
    assert (model.notes[1], "Check again." in model.notes[2]) == ("On main.", True)


def test_a_stop_hook_can_read_the_transcript_and_never_yields_a_false_done(hooked):
    path = """python -c 'import json, sys; print(json.load(sys.stdin)["transcript_path"])'"""
    command = f'head -1 "$({path})" >&2; exit 2'
    with pytest.raises(RunStopped, match='"content": "Go'):
        run(hooked({"Stop": command}, *["Done."] * 7))


def test_a_rejected_prompt_never_reaches_the_model(hooked):
    agent = hooked({"UserPromptSubmit": "! grep -q hunter2 || exit 2"})
    for attempt in (lambda: agent.run_sync("My password is hunter2.", id="r"), lambda: agent.resume_sync("r")):
        with pytest.raises(RunStopped, match="rejected"):
            attempt()
    agent.resume_sync("r", "Hello.")
    assert agent.setup.model.notes == ["(A message was here, and a hook rejected it.)", "Hello."]


def test_continue_false_stops_the_run_and_keeps_the_result(hooked):
    agent = hooked({"PostToolUse": says(**{"continue": False, "stopReason": "Enough."})}, WRITE)
    with pytest.raises(RunStopped, match="Enough"):
        run(agent)
    assert run(agent).results[0].text.startswith("Created")


def test_hooks_run_in_the_sandbox_and_their_scripts_are_protected(tier, hooked, workspace, tmp_path):
    (workspace / "gate.sh").write_text("touch ../escaped; exit 0")
    run(hooked({"PreToolUse": 'bash "$CLAUDE_PROJECT_DIR"/gate.sh'}, call("run_bash", command="echo x > gate.sh")))
    assert ((tmp_path / "escaped").exists(), (workspace / "gate.sh").read_text()[:5]) == (False, "touch")


def test_doctor_names_what_is_not_supported_and_a_bad_file_is_an_error(hooked, sprag):
    hooked({"Notification": "true", "Stop": {"type": "prompt", "prompt": "Done?"}})
    said = sprag("doctor").stdout
    assert ("Notification: this event is not supported" in said, "not `prompt`" in said) == (True, True)
    with pytest.raises(UsageError, match=r"settings.json: hooks.Stop\[1\].matcher"):
        hooked({"Stop": {"command": "true", "matcher": "("}})
