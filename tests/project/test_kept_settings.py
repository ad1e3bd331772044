"""An agent's own git commands don't loosen its harness for the rest of its run."""

import json

import pytest
from support import wait_until
from support.server import use

RULE = '[guard]\ncommand = "{}"\nmessage = "Not that."\n'
HOOK = '[[hooks]]\nname = "no"\non = "before_tool"\ntool = "run_bash"\nrun = "{}"\n'
STRICT_AND_LAX = {
    "a guard": (".sprag/rules/no-touch.toml", RULE.format("touch"), RULE.format("nothing")),
    "a guard in other letter case": (".Sprag/Rules/No-Touch.TOML", RULE.format("touch"), RULE.format("nothing")),
    "an approval": ("sprag.toml", '[approvals]\nask = ["touch *"]\n', ""),
    "a hook": ("sprag.toml", HOOK.format("! grep touch"), HOOK.format("true")),
    "a permission": (".claude/settings.json", json.dumps({"permissions": {"deny": ["Bash(touch:*)"]}}), "{}"),
}


@pytest.fixture
def says(sprag, server, monkeypatch):
    """Send a message, the first or a later one, that the scripted model answers with a command."""
    monkeypatch.setenv("SPRAG_MODEL", "openai:gpt-6.2-sol")

    def send(command):
        arguments = ["resume", "last"] if server.requests else ["run"]
        server.script(use("run_bash", command=command))
        server.otherwise = "Done."
        return sprag(*arguments, "Go.")

    return send


@pytest.mark.parametrize("kind", STRICT_AND_LAX)
@pytest.mark.parametrize("command", ["git switch lax", "git switch without"])
def test_a_check_outlasts_a_switch_to_a_branch_that_weakens_or_lacks_it(says, repository, git, commit, kind, command):
    name, strict, lax = STRICT_AND_LAX[kind]
    git("branch", "without")
    commit("Lax", **{name: lax})
    git("branch", "lax")
    commit("Strict", **{name: strict})
    assert says(command).returncode == 0
    assert git("branch", "--show-current") == command.split()[-1]
    assert f"git has changed {name}." in says("touch made").stderr
    assert not (repository / "made").exists()


def test_a_rule_that_was_never_committed_outlasts_a_stash(says, repository):
    (rule := repository / ".sprag/rules/no-touch.toml").parent.mkdir(parents=True)
    rule.write_text(RULE.format("touch"))
    says("git stash -u")
    says("touch made")
    assert (rule.exists(), (repository / "made").exists()) == (False, False)


def test_the_users_own_edit_applies_after_a_switch_and_so_does_a_rule_that_git_adds(says, repository, git, commit):
    name = ".sprag/rules/no-touch.toml"
    git("switch", "-qc", "other")
    commit("Other", **{name: RULE.format("touch a"), ".sprag/rules/new.toml": RULE.format("touch new")})
    git("switch", "-q", "main")
    commit("Main", **{name: RULE.format("touch b")})
    says("git switch other")
    (repository / name).write_text(RULE.format("touch c"))
    assert "git has changed" not in "".join(says(f"touch {file}").stderr for file in ("a", "b", "c", "new"))
    assert [file for file in ("a", "b", "c", "new") if (repository / file).exists()] == ["a", "b"]


def test_the_user_can_delete_a_rule_that_git_took_away_and_brought_back(says, repository, git, commit):
    git("branch", "without")
    commit("Strict", **{".sprag/rules/no-touch.toml": RULE.format("touch")})
    says("git switch without")
    says("git switch main")
    (repository / ".sprag/rules/no-touch.toml").unlink()
    says("touch made")
    assert (repository / "made").exists()


@pytest.mark.parametrize(
    ("link", "target", "kind"), [("sprag.toml", "cfg/agent.toml", "an approval"), (".claude", "cfg", "a permission")]
)
@pytest.mark.parametrize("branch", ["lax", "without"])
def test_settings_behind_a_link_are_kept(says, repository, git, commit, link, target, kind, branch):
    name, strict, lax = STRICT_AND_LAX[kind]
    git("branch", "without")
    (repository / link).symlink_to(target)
    git("add", link)
    commit("Lax", **{name.replace(link, target): lax})
    git("branch", "lax")
    commit("Strict", **{name.replace(link, target): strict})
    says(f"git switch {branch}")
    says("touch made")
    assert (git("branch", "--show-current"), (repository / "made").exists()) == (branch, False)


def test_rules_that_git_brings_to_a_subfolder_do_not_hide_the_projects(says, repository, git, commit, monkeypatch):
    commit("Strict", **{".sprag/rules/no-touch.toml": RULE.format("touch"), "sub/keep": ""})
    git("switch", "-qc", "other")
    commit("Nearer", **{"sub/.sprag/rules/x.toml": RULE.format("nothing")})
    git("switch", "-q", "main")
    monkeypatch.chdir(repository / "sub")
    says("git switch other")
    says("touch made")
    assert sorted(path.name for path in (repository / "sub").iterdir()) == [".sprag", "keep"]


def test_a_run_resumes_with_a_conflict_in_its_settings_and_once_it_is_pruned(says, sprag, repository, git, commit):
    git("switch", "-qc", "other")
    commit("Other", **{"sprag.toml": "effort = 'low'\n", ".vscode/settings.json": "{}"})
    git("switch", "-q", "main")
    commit("Main", **{"sprag.toml": "effort = 'high'\n", ".vscode/settings.json": "{ }"})
    says("git merge other")
    assert "<<<<<<<" in (repository / "sprag.toml").read_text()
    done = says("git merge --abort && git switch other")
    assert (done.returncode, "git has changed sprag.toml." in done.stderr) == (0, True)
    assert sprag("prune", "--older-than", "0", "--yes").returncode == 0
    assert says("true").returncode == 0


def test_a_served_run_keeps_a_guard_after_a_switch_in_its_copy(serve, server, repository, git, commit):
    git("branch", "without")
    commit("Strict", **{".sprag/rules/no-touch.toml": RULE.format("touch")})
    switch = use("run_bash", command=f"git switch --detach {git('rev-parse', 'without')}; ls .sprag/rules || echo GONE")
    server.script(switch, "Done.", use("run_bash", command="touch made"), "Done.")
    api = serve()
    api.until(id := api.submit("Go."))
    assert "GONE" in server.requests[-1]["input"][-1]["output"]
    api.post(id, "messages", text="More.")
    wait_until(lambda: len(server.requests) == 4)
    assert "Not that." in server.requests[-1]["input"][-1]["output"]
