import json
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from support import KEY, ROOT, stored_bytes
from support.routing import BAD, GOOD, RULE

from sprag.journal import SqliteJournal
from sprag.ratchet.importer import import_transcript

TRANSCRIPTS = Path(os.environ.get("TRANSCRIPTS", ROOT.parent / "shared" / "transcripts"))


def line(kind, uuid, content, cwd="/elsewhere", id=None, **more):
    message = {
        "content": content,
        "id": id,
        "model": "claude-sonnet-5-6",
        "usage": {"input_tokens": 9, "output_tokens": len(uuid)},
    }
    return json.dumps(
        {
            "type": kind,
            "uuid": uuid,
            "sessionId": "s1",
            "cwd": cwd,
            "timestamp": "2026-12-01T10:00:00Z",
            "message": message,
            **more,
        }
    )


def calling(uuid, message, id, name, **input):
    return line("assistant", uuid, [{"type": "tool_use", "id": id, "name": name, "input": input}], id=message)


def result(id, text, **more):
    return line("user", f"r-{id}", [{"type": "tool_result", "tool_use_id": id, "content": text}], **more)


SESSION = [
    '{"type": "progress", "data": {}}',
    line("user", "0", "<command-name>/clear</command-name>"),
    line("user", "1", "Write the optimizer."),
    calling("2", "m1", "t1", "Write", file_path="/elsewhere/old.py", content=BAD + "x = 1\n"),
    '{"type": "assistant", "uuid": "torn", "mess',
    calling("333", "m1", "t2", "Bash", command="env"),
    result("t2", [{"type": "text", "text": f"KEY={KEY} \ud800"}]),
    result("t1", "Updated.", toolUseResult={"originalFile": BAD}),
    calling("333", "m1", "t2", "Bash", command="env"),
    line("assistant", "odd", 5),
    calling("4", "m2", "t3", "Bash", command=f"cat > /elsewhere/opt.py <<EOF\n{BAD}EOF"),
    line("assistant", "5", [{"type": "text", "text": "Done."}], id="m3"),
]


@pytest.mark.skipif(
    not TRANSCRIPTS.is_dir(), reason="the transcripts are other people's data; set TRANSCRIPTS to their folder"
)
def test_real_transcripts_import_with_the_right_call_counts(sprag):
    found = json.loads(sprag("import", TRANSCRIPTS, "--json").stdout)["transcripts"]
    assert [(each["calls"], each["skipped"]) for each in found] == [(13, 0), (2, 0), (39, 0), (4, 0)]
    assert [sprag("show", each["run"]).stdout.count("\n● run_bash ") for each in found] == [5, 1, 16, 2]


def test_an_import_loses_only_bad_lines_happens_once_and_can_be_learned_from(sprag, repository, tmp_path):
    path = tmp_path / "nobody-home/.claude/projects" / re.sub(r"\W|_", "-", str(repository)) / "s1.jsonl"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(SESSION[:9]).encode())
    statuses = [json.loads(sprag("import", "--json").stdout)["transcripts"][0]["status"] for _ in range(2)]
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(SESSION).encode())
    [grown] = json.loads(sprag("import", "--json").stdout)["transcripts"]
    assert (statuses, grown["status"], grown["calls"], grown["skipped"]) == (["imported", "unchanged"], "updated", 3, 2)
    [run] = json.loads(sprag("runs", "--json").stdout)
    assert (run["task"], run["steps"], run["usage"]["output_tokens"]) == ("Write the optimizer.", 3, 5)
    assert KEY.encode() not in stored_bytes(tmp_path)

    said = sprag("learn", "last", *RULE, "--yes").stdout
    assert ("mistake is at step 2" in said, "1 hit in 3 calls" in said, "has no checkpoints" in said) == (
        True,
        True,
        True,
    )
    assert "lacks" in (repository / ".sprag/cases/no-legacy/case.toml").read_text()
    assert sprag("check").returncode == 0


def test_memory_does_not_grow_with_the_transcript(tmp_path, workspace):
    def peak(rounds):
        path = tmp_path / f"{rounds}.jsonl"
        with path.open("w") as file:
            for n in range(rounds):
                print(calling(f"{rounds}-{n}", f"m{n}", f"t{n}", "Bash", command="ls"), file=file)
                print(result(f"t{n}", "x " * 25_000), file=file)
        tracemalloc.start()
        assert import_transcript(SqliteJournal(), workspace, path).calls == rounds
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(1)
    assert peak(400) < 2 * peak(20)


@pytest.mark.parametrize(
    ("tool", "input", "code"),
    [
        ("Write", {"file_path": "{root}/a.py", "content": BAD}, 2),
        ("Write", {"file_path": "{root}/old.py", "content": BAD + GOOD}, 0),
        ("Write", {"file_path": "{root}/a.md", "content": BAD}, 0),
        (
            "Edit",
            {"file_path": "{root}/old.py", "old_string": "math\n", "new_string": "math\nlegacy_route_math.go()"},
            2,
        ),
        ("MultiEdit", {"file_path": "{root}/old.py", "edits": [{"old_string": "a", "new_string": BAD}]}, 2),
        ("Bash", {"command": f"cat <<'EOF' | tee a.py\n{BAD}EOF"}, 2),
        ("Bash", {"command": "cd sub && sed -i -e s/a/b/ -e 's|x|legacy_route_math|' a.py"}, 2),
        ("Bash", {"command": "sed -i 's/routes_v2/legacy_route_math/' a.py"}, 2),
        ("Bash", {"command": "sed -i 's/legacy_route_math/routes_v2/' a.py; grep -r legacy_route_math > b.py"}, 0),
    ],
)
def test_the_hook_applies_the_guards(sprag, workspace, tool, input, code):
    (workspace / ".sprag/rules").mkdir(parents=True)
    (workspace / ".sprag/rules/r.toml").write_text(
        '[guard]\nmessage = "Use v2."\nfiles = "*.py"\nadds = "legacy_route_math"'
    )
    (workspace / "old.py").write_text(BAD)
    event = {"hook_event_name": "PreToolUse", "cwd": str(workspace), "tool_name": tool, "tool_input": input}
    done = sprag("hook", stdin=json.dumps(event).replace("{root}", str(workspace)))
    assert (done.returncode, "Use v2." in done.stderr) == (code, code == 2)
    said = [json.loads(line) for line in done.stdout.splitlines()]
    assert said == ([{"decision": "block", "reason": done.stderr.strip()}] if code else [])


def test_the_hook_blocks_when_it_breaks_and_imports_nothing_heavy(workspace):
    command = [sys.executable, "-X", "importtime", "-m", "sprag", "hook"]
    done = subprocess.run(command, input="not json", capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, imported & {"pydantic", "asyncio", "rich"}) == (2, set())


def test_init_registers_the_hook_once_and_disturbs_nothing(sprag, workspace):
    theirs = {
        "model": "é",
        "hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [{"type": "command", "command": "true"}]}]},
    }
    path = workspace / ".claude/settings.json"
    path.parent.mkdir()
    path.write_text(json.dumps(theirs, indent=4, ensure_ascii=False))
    for _ in range(2):
        sprag("init", "--claude-code")
    ours = json.loads(path.read_text())
    assert [group["hooks"][0]["command"].rpartition("; ")[2] for group in ours["hooks"]["PreToolUse"]] == [
        "true",
        "sprag hook",
    ]
    assert path.read_text().startswith('{\n    "model": "é"')
