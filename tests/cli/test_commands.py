"""The command, as a process, against a scripted model on loopback."""

import json
import re
import subprocess
import sys

import pytest
from support.server import Raw, Turn, use


@pytest.fixture(autouse=True)
def a_model(monkeypatch):
    monkeypatch.setenv("SPRAG_MODEL", "openai:gpt-6.2-sol")


def test_the_answer_goes_to_stdout_and_progress_to_stderr(sprag, server, workspace):
    (workspace / "sprag.toml").write_text(
        '[[hooks]]\nname = "ok"\non = "after_edit"\nrun = "true"\n[tools.run_bash]\ndescription = "Sharper."'
    )
    server.script(
        Turn("Writing.", [use("write_file", path="a.py", content="print(6 * 7)")]),
        use("run_bash", command="python a.py"),
        "It prints 42.",
    )
    done = sprag("run", "Write a.py.")
    assert (done.returncode, done.stdout) == (0, "It prints 42.\n")
    assert [part for part in ("Writing.", "● write_file a.py", "✓ hook ok", "    42") if part not in done.stderr] == []
    assert re.fullmatch(
        r"completed · unchecked · 3 steps · [\d,]+ tokens \(30 out\) · \$0\.00\d+ · run \w+",
        done.stderr.splitlines()[-1],
    )
    assert '"Sharper."' in server.last

    [listed] = json.loads(sprag("runs", "--json").stdout)
    assert listed["id"] in sprag("runs").stdout
    assert "print(6 * 7)" in sprag("show", listed["id"][:4]).stdout
    events = json.loads(sprag("show", "last", "--json").stdout)["events"]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert all(event["time"].startswith("20") for event in events)


def test_json_gives_one_event_a_line_and_an_unknown_price_stays_unknown(sprag, server):
    server.script("Hi.")
    done = sprag("run", "-", "--json", "--model", "openai:unheard-of", stdin="Speak.")
    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert (events[0]["task"], events[-1]["output"]) == ("Speak.", "Hi.")
    assert "cost unknown" in done.stderr


def test_each_ending_has_its_exit_code_and_can_be_resumed(sprag, server):
    server.script(use("run_bash", command="true"), Raw(400, {"error": {"message": "No."}}), "Done.")
    stopped = sprag("run", "Go.", "--max-steps", "1", "--model", "openai-chat:stored")
    assert (stopped.returncode, stopped.stdout, "limit of 1 steps" in stopped.stderr) == (3, "", True)
    assert sprag("resume", "last", "--max-steps", "5").returncode == 1
    assert sprag("resume", "last").stdout == "Done.\n"
    assert server.requests[-1]["model"] == "stored"


def test_a_mended_hook_takes_effect_on_resume_and_a_deleted_one_still_holds(sprag, server, workspace):
    hook = '[[hooks]]\nname = "t"\non = "before_stop"\nrun = "{}"'
    (workspace / "sprag.toml").write_text(hook.format("no-such-program"))
    server.otherwise = "Done."
    assert sprag("run", "Go.").returncode == 3
    (workspace / "sprag.toml").unlink()
    assert sprag("resume", "last").returncode == 3
    (workspace / "sprag.toml").write_text(hook.format("true"))
    assert sprag("resume", "last").returncode == 0


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["run", " "], "empty"),
        (["run", "Go.", "--without", "nothing"], "nothing has that name"),
        (["run", "Go.", "--workspace", "missing"], "not a folder"),
        (["run", "Go.", "--model", "gpt"], "doesn't name a model"),
        (["show", "last"], "no runs yet"),
        (["resume", "abc"], "No run is named"),
    ],
)
def test_wrong_usage_exits_2_and_names_the_cause(sprag, server, args, cause):
    done = sprag(*args)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_text_from_the_model_cannot_drive_the_terminal(sprag, server):
    server.script(use("run_bash", command="printf '\\033]0;title\\007 [red]'"), "Done \x1b[2J\x9b.")
    shown = "".join(
        done.stdout + done.stderr for done in (sprag("run", "Go \x1b[H"), sprag("show", "last"), sprag("runs"))
    )
    assert (re.findall("[\x1b\x07\x9b]", shown), "[red]" in shown) == ([], True)


def test_a_wider_sandbox_waits_for_trust_and_again_when_it_changes(sprag, server, workspace, tmp_path):
    (tmp_path / "out").mkdir()
    (workspace / "sprag.toml").write_text('[sandbox]\nwrite = ["../out"]')

    def writes(name):
        server.script(use("run_bash", command=f"touch ../out/{name}"), "Done.")
        return "sprag trust" not in sprag("run", "Go.").stderr, (tmp_path / "out" / name).exists()

    assert writes("a") == (False, False)
    assert sprag("trust").returncode == 2
    assert "../out" in sprag("trust", "--yes").stdout
    assert writes("b") == (True, True)
    (workspace / "sprag.toml").write_text('[sandbox]\nwrite = ["../out"]\nnetwork = true')
    assert writes("c") == (False, False)


@pytest.mark.parametrize("passing", [True, False])
def test_init_adds_only_checks_that_pass_and_overwrites_nothing(sprag, server, workspace, passing):
    (workspace / "test_a.py").write_text(f"def test_a():\n    assert {passing}\n")
    (workspace / "AGENTS.md").write_text("Mine.")
    sprag("init")
    written = (workspace / "sprag.toml").read_text()
    assert ("after_edit" in written, "pytest" in written) == (True, passing)
    sprag("init")
    assert ((workspace / "sprag.toml").read_text(), (workspace / "AGENTS.md").read_text()) == (written, "Mine.")
    assert sorted(path.name for path in workspace.iterdir()) == ["AGENTS.md", "sprag.toml", "test_a.py"]

    server.script(use("write_file", path="b.py", content="def ("), "Done.")
    assert "SyntaxError" in sprag("run", "Go.").stderr


def test_doctor_gives_a_remedy_for_each_problem(sprag, server, workspace):
    server.script("OK", Raw(401, {"error": {"message": "Bad key"}}))
    assert sprag("doctor").returncode == 0
    (workspace / "sprag.toml").write_text('[[hooks]]\nname = "t"\non = "before_stop"\nrun = "no-such-program"')
    done = sprag("doctor", "--json", env={"SPRAG_SANDBOX": "landlock"})
    troubled = {
        found["subject"]: found["remedy"] for found in json.loads(done.stdout)["findings"] if found["status"] != "ok"
    }
    assert (done.returncode, list(troubled), all(troubled.values())) == (1, ["model", "sandbox", "hook t"], True)


def test_the_demo_says_that_it_is_scripted_and_a_real_hook_catches_the_bug(tier, sprag, tmp_path):
    done = sprag("demo", env={"TMPDIR": str(tmp_path / "project")})
    assert (done.returncode, "scripted" in done.stderr.splitlines()[0]) == (0, True)
    assert (
        done.stderr.index("✗ hook tests")
        < done.stderr.index("✓ hook tests")
        < done.stderr.index("14 FizzBuzz\n    [exit")
    )


def test_help_imports_no_model_sdk():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "sprag", "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("click" in imported, imported & {"anthropic", "openai", "ollama", "pydantic"}) == (True, set())
