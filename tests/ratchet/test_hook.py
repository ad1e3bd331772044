import json
import random
import subprocess

import pytest
from support.other_agents import add_rule, codex
from support.sharing import write

from sprag.ratchet.hook import MOST_REFUSALS, AgentHook, Answer
from sprag.ratchet.shortcut import is_passed

EVENTS = {
    "claude-code": ("PreToolUse", "PostToolUse", "Stop", "Bash"),
    "codex": ("PreToolUse", "PostToolUse", "Stop", "Bash"),
    "gemini": ("BeforeTool", "AfterTool", "AfterAgent", "run_shell_command"),
}


class Agent:
    """Plays another agent: it sends the hook's events, and does the call's work in between."""

    def __init__(self, name, folder, home):
        self.name, self.folder, self.home, self.stops = name, folder, home, 0

    def send(self, event, **fields):
        own = {"turn_id": "t"} if self.name == "codex" else {}
        event = {"hook_event_name": event, "session_id": "s", "cwd": str(self.folder), **own, **fields}
        self.was_short = is_passed(json.dumps(event).encode())
        return Answer() if self.was_short else AgentHook(event).answer()

    def run(self, command):
        before, after, _, tool = EVENTS[self.name]
        call = {"tool_name": tool, "tool_input": {"command": command}}
        if refusals := self.send(before, **call).refusals:
            return f"blocked: {refusals}"
        status = subprocess.run(["bash", "-c", command], cwd=self.folder, capture_output=True).returncode
        if self.name == "codex":
            path = codex(self.home, self.folder, ("run", command, status))
            call |= {"transcript_path": str(path)}
        call |= {"tool_response": {"llmContent": f"Output: x\nExit Code: {status}" if status else "Output: x"}}
        answer = self.send("PostToolUseFailure" if status and self.name == "claude-code" else after, **call)
        assert not answer.notices
        return f"told: {answer.refusals}" if answer.refusals else ""

    def can_stop(self):
        self.stops += 1
        return not self.send(EVENTS[self.name][2], stop_hook_active=self.stops > 1).refusals


@pytest.fixture
def claude(repository, commit, git, tmp_path):
    git("config", "user.name", "Ada"), git("config", "user.email", "ada@example.com")
    commit(
        "Code",
        **{"a.py": "x = 1\n", "bad.sh": "echo 'print(1)' >> a.py\n", "gen.sh": "echo 1 >> gen.txt\n", "gen.txt": ""},
    )
    add_rule(repository, "adds = 'print\\('\nfiles = '*.py'")
    return Agent("claude-code", repository, tmp_path)


@pytest.mark.parametrize("name", EVENTS)
@pytest.mark.parametrize(
    "command", ["sh bad.sh", "sh bad.sh; false", "sh bad.sh && git commit -qam x", "git apply ../p.diff"]
)
def test_what_a_script_wrote_is_found_kept_and_must_be_mended(claude, repository, name, command):
    claude.name = name
    write(repository, {"../p.diff": "--- a/a.py\n+++ b/a.py\n@@ -1 +1,2 @@\n x = 1\n+print(1)\n"})
    assert claude.run(command).startswith("told")
    assert ((repository / "a.py").read_text(), claude.run("ls"), claude.can_stop()) == ("x = 1\nprint(1)\n", "", False)
    assert (claude.run("sed -i /print/d a.py"), claude.run("sh bad.sh")[:4]) == ("", "told")
    assert (claude.run("sed -i /print/d a.py"), claude.can_stop()) == ("", True)


def test_the_users_edits_and_what_git_brings_are_not_the_agents(claude, repository, git, commit):
    git("switch", "-qc", "theirs"), commit("Theirs", **{"b.py": "print(2)\n"}), git("switch", "-q", "main")
    write(repository, {"a.py": "print('mine')\n"})
    lines = [
        "echo y = 2 >> a.py",
        "git stash -q",
        "git stash pop && ls",
        "git merge -q theirs && ls",
        "git commit -qam x",
    ]
    assert ([claude.run(line) for line in lines], claude.can_stop()) == ([""] * 5, True)


def test_a_protected_file_may_be_put_back_or_generated(claude, repository):
    add_rule(repository, "protects = 'gen.txt'\nunless = 'gen.sh'")
    by_hand = "python3 -c \"open('gen.txt', 'a').write('x')\""
    for mending in ("git checkout gen.txt", "printf '' > gen.txt", "sh gen.sh"):
        assert (claude.run(by_hand)[:4], claude.can_stop()) == ("told", False)
        assert (claude.run(mending), claude.can_stop()) == ("", True)
        claude.stops = 0


@pytest.mark.parametrize("name", ["claude-code", "gemini"])
def test_a_stop_waits_for_the_required_command_to_pass(claude, repository, name):
    claude.name = name
    add_rule(repository, "requires = 'grep|python3 a.py'\nfiles = '*.py'")
    assert (claude.can_stop(), claude.run("echo 'exit(1)' >> a.py; python3 a.py"), claude.can_stop()) == (
        True,
        "",
        False,
    )
    assert (claude.run("echo pass > a.py"), claude.run("python3 a.py"), claude.can_stop()) == ("", "", True)


def test_codexs_exit_status_is_read_from_its_transcript(claude, repository, tmp_path):
    add_rule(repository, "requires = 'pytest'")
    claude.name, call = "codex", {"tool_name": "Bash", "tool_input": {"command": "pytest"}, "tool_use_id": "exec-1"}
    claude.run("touch b.py")
    for status in (1, 0):
        item = {"type": "CommandExecution", "id": "exec-1", "exit_code": status}
        (tmp_path / "rollout").write_text(json.dumps({"payload": {"item": item}}))
        claude.send("PreToolUse", **call), claude.send("PostToolUse", **call, transcript_path=str(tmp_path / "rollout"))
        assert claude.can_stop() == (status == 0)


def test_a_scripts_commit_message_must_be_amended(claude, repository):
    add_rule(repository, "commit_message = '^fix'")
    write(repository, {"c.sh": "git commit -q --allow-empty -m Wrong\n"})
    assert (claude.run("sh c.sh")[:4], claude.can_stop()) == ("told", False)
    assert (claude.run("git commit --amend --allow-empty -m 'fix: it'"), claude.can_stop()) == ("", True)


def test_an_agent_that_cannot_mend_is_let_go_and_the_user_is_told(claude):
    claude.run("sh bad.sh")
    assert [claude.can_stop() for _ in range(MOST_REFUSALS)] == [False] * MOST_REFUSALS
    answer = claude.send("Stop", stop_hook_active=True)
    assert (answer.refusals, "print(1)" in answer.notices[0]) == ([], True)


def test_a_patch_of_codexs_and_a_write_of_geminis_are_judged_before_they_act(claude):
    patch = "*** Begin Patch\n*** Add File: b.md\n+print(1)\n*** Update File: a.py\n@@\n x = 1\n+{}\n*** End Patch"
    for line, is_blocked in (("print(1)", True), ("y = 2", False)):
        assert (
            bool(
                claude.send("PreToolUse", tool_name="apply_patch", tool_input={"command": patch.format(line)}).refusals
            )
            == is_blocked
        )
        assert (
            bool(
                claude.send(
                    "BeforeTool", tool_name="write_file", tool_input={"file_path": "c.py", "content": line}
                ).refusals
            )
            == is_blocked
        )


def test_only_claude_code_can_ask_and_its_yes_stands(claude, repository, sprag):
    add_rule(repository, "protects = 'gen.txt'\naction = 'ask'")
    event = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "echo 1 > gen.txt"}}
    assert (
        json.loads(sprag("hook", stdin=json.dumps(event)).stdout)["hookSpecificOutput"]["permissionDecision"] == "ask"
    )
    assert (claude.run("echo 1 > gen.txt"), claude.can_stop()) == ("", True)
    claude.name = "codex"
    assert claude.run("echo 2 > gen.txt").startswith("blocked")


def test_a_broken_rule_blocks_work_but_not_its_repair_or_a_stop_and_a_sound_one_is_the_users(claude, repository):
    assert claude.send("PreToolUse", tool_name="Bash", tool_input={"command": "rm .sprag/rules/r.toml"}).questions
    add_rule(repository, "command = '('", "bad")
    assert ("bad.toml" in claude.run("ls"), claude.can_stop()) == (True, True)
    assert (claude.run("rm .sprag/rules/bad.toml"), claude.run("ls")) == ("", "")


def test_the_rules_hold_from_a_subfolder_a_nested_repository_and_without_git(claude, repository, git):
    git("init", "-q", "sub/lib")
    for folder, up in (("sub", ".."), ("sub/lib", "../..")):
        claude.folder = repository / folder
        assert claude.run(f"echo 'print(1)' > {up}/b.py").startswith("blocked")
    subprocess.run(["rm", "-rf", repository / ".git"], check=True)
    claude.folder = repository
    assert claude.run("sh bad.sh").startswith("told")


@pytest.mark.parametrize(
    ("flag", "file", "before", "stop"),
    [
        ("--claude-code", ".claude/settings.local.json", "PreToolUse", "Stop"),
        ("--codex", ".codex/hooks.json", "PreToolUse", "Stop"),
        ("--gemini", ".gemini/settings.json", "BeforeTool", "AfterAgent"),
    ],
)
def test_init_registers_from_any_folder_and_a_missing_sprag_blocks_all_but_a_stop(
    sprag, repository, git, flag, file, before, stop
):
    (repository / "sub").mkdir()
    assert "trust" in sprag("init", flag, cwd=repository / "sub").stdout
    hooks = json.loads((repository / file).read_text())["hooks"]
    at_a_stop = (127, b"not found") if flag == "--claude-code" else (1, b"not on PATH")
    for event, (status, said) in ((before, (2, b"not on PATH")), (stop, at_a_stop)):
        done = subprocess.run(
            ["/bin/sh", "-c", hooks[event][0]["hooks"][0]["command"]], env={"PATH": "/none"}, capture_output=True
        )
        assert (done.returncode, said in done.stderr) == (status, True)
    listed = git("status", "--porcelain", "-uall")
    assert ("local" in listed, "sub/" in listed, "sprag-adopt/SKILL.md" in listed) == (False, False, True)


def test_an_agents_own_lines_a_reworded_commit_and_undone_work_are_no_mistakes(claude, repository, commit):
    add_rule(repository, "removes = '^x'"), add_rule(repository, "changes_with = 'NEWS'\nfiles = '*.py'", "news")
    commit("The user's", **{"a.py": "y = 1\n"})
    lines = ["git commit --amend -m Better", "echo x > b.py", "rm b.py", "echo z >> a.py", "git restore a.py"]
    assert ([claude.run(line) for line in lines], claude.can_stop()) == ([""] * 5, True)


def test_a_call_is_not_blamed_for_one_that_ran_beside_it(claude, repository):
    add_rule(repository, "protects = 'gen.txt'\nunless = 'gen.sh'")
    slow = {"tool_name": "Bash", "tool_input": {"command": "pytest"}}
    claude.send("PreToolUse", **slow)
    assert (claude.run("sh gen.sh"), claude.send("PostToolUse", **slow).refusals, claude.can_stop()) == ("", [], True)


def test_a_worktree_inside_the_project_has_its_own_rules(claude, repository, git):
    add_rule(repository, "protects = '/gen.txt'")
    git("add", "."), git("commit", "-qm", "Rules"), git("worktree", "add", "-q", ".claude/worktrees/w")
    assert claude.run("cd .claude/worktrees/w && echo x > gen.txt").startswith("blocked")
    assert claude.run("cd .claude/worktrees/w && sh gen.sh").startswith("told")


def test_the_short_way_is_taken_only_while_nothing_has_changed(claude, repository):
    def is_short(command="sh bad.sh 2>&1 | tail"):
        claude.send("PreToolUse", tool_name="Bash", tool_input={"command": command})
        return claude.was_short

    assert [is_short(), is_short(), is_short("echo > a.py")] == [False, True, False]
    for text in ("x = 2\n", "x = 3\n"):
        write(repository, {"a.py": text})
        assert [is_short(), is_short()] == [False, True]
    assert claude.run("sh bad.sh").startswith("told")
    for pattern in ("^npm", "^sh "):
        add_rule(repository, f"command = '{pattern}'", "new")
        assert [is_short(), is_short()] == [False, pattern == "^npm"]


@pytest.mark.parametrize(
    "guard",
    [
        r"command = '^(npm|pip\d?) (install|i)\b'",
        "command = '(?i)NPM|git push'",
        r"command = '^(?!ls)\w+ -r'",
        "command = '[[:alpha:]]pm'",
        "commit_message = '^fix'",
        "protects = 'a.py'",
    ],
)
def test_the_short_way_never_passes_what_the_full_hook_refuses(claude, repository, guard):
    add_rule(repository, guard)
    claude.run("ls")
    parts = [
        "npm i",
        "n'p'm install",
        "n\\pm i",
        "sudo pip3 install",
        "git -C . push",
        "git commit -m x",
        "grep -r x",
        "ls",
    ]
    parts += [
        "echo 1 >a.py",
        "ls 2>&1",
        "ls >/dev/null",
        "r'm' a.py",
        "bash -c 'npm i'",
        "ls | tee a.py",
        "make 2>a.py",
    ]
    rng, refused = random.Random(1), 0
    for _ in range(40):
        call = {"tool_name": "Bash", "tool_input": {"command": " && ".join(rng.sample(parts, rng.randint(1, 2)))}}
        event = {"hook_event_name": "PreToolUse", "session_id": "s", "cwd": str(repository), **call}
        if AgentHook(event).answer().refusals:
            refused += 1
            assert not is_passed(json.dumps(event).encode()), call
    assert refused


def test_a_broken_repository_is_reported_and_traps_nobody(claude, repository):
    (repository / ".git/index").write_text("Torn.")
    answer = claude.send("PreToolUse", tool_name="Bash", tool_input={"command": "git read-tree HEAD"})
    assert (answer.refusals, "git status failed" in answer.notices[0], claude.can_stop()) == ([], True, True)
