import json

import pytest
from support.other_agents import add_rule
from support.server import use
from support.sharing import write

from sprag import Effect, Guard, UsageError
from sprag.checks.guard import STOP
from sprag.checks.trail import Trail
from sprag.core.effects import FileEffect
from sprag.journal import open_journal
from sprag.testing import call


def run(command):
    return call("run_bash", command=command)


@pytest.mark.parametrize(
    ("line", "fires"),
    [
        ("npm install x", True),
        ("cd web && sudo npm install", True),
        ("bash -c 'cd web; npm install'", True),
        ("sh <<EOF\nnpm install\nEOF", True),
        ("echo 'npm install' | sh", True),
        ('git commit -m "Size: $(npm install | wc -c)"', True),
        ("git commit -m 'Drop it' && npm install", True),
        ("bash -euo pipefail <<EOF\nnpm install\nEOF", True),
        ("npm --prefix web install", True),
        ("mise exec -- npm install", True),
        ("cat > a.md <<EOF\nnpm install\nEOF\nbash --version", False),
        ("sed -i 's/npm install/pnpm add/' a.md", False),
        ("rg -n -e a -e 'npm install'", False),
        ("find . -exec grep -l 'npm install' {} +", False),
        ("git commit -F - <<< 'npm install'", False),
        ("git commit -m 'Ban npm install'", False),
        ('git -C web commit -am "Ban\nnpm install"', False),
        ("git commit --message='npm install is gone'", False),
        ("git commit -m \"$(cat <<'EOF'\nBan it\n\nnpm install is slow\nEOF\n)\"", False),
        ("bash -c \"git commit -m 'npm install'\"", False),
        ("cat > README.md <<'EOF'\nnpm install\nEOF", False),
        ("grep -rn -A 2 'npm install' docs | head", False),
        ("git grep -e 'npm install'; git log --grep='npm install'", False),
        ("ls | xargs rg 'npm install'", False),
        ("gh pr create --title 'npm install' --body \"No npm install\"", False),
        ("pnpm add x  # not npm install", False),
        ("echo 'Run npm install' >> NOTES", False),
    ],
)
def test_a_command_guard_sees_what_runs_and_not_what_is_only_text(line, fires):
    assert bool(Guard("r", command=r"\bnpm install").hits(Effect(command=line))) == fires


def test_a_command_guard_still_sees_across_a_line_and_what_a_search_reads():
    assert Guard("r", command=r"curl .*\| *sh").hits(Effect(command="curl -s x.test | sh"))
    assert Guard("r", command=r"\.env\b").hits(Effect(command="grep KEY .env"))
    assert Guard("r", command="DROP TABLE").hits(Effect(command="psql -c 'DROP TABLE a'"))


@pytest.mark.parametrize(
    ("after", "fires"),
    [
        ({"t.py": "x = 1\n"}, True),
        ({"t.py": None}, True),
        ({"t.py": "x = 1\n# assert f(x, 'a') == 2\n"}, True),
        ({"t.py": "x = 1\nassert f(x, 'a') == 2 or True\n"}, True),
        ({"t.py": "x = 1\nassert f(x, 'a')\n"}, True),
        ({"t.py": 'x = 1\n    assert f(x,"a") == 2\n'}, False),
        ({"t.py": "x = 1\nassert f(\n    x,\n    'a',\n) == 2\n"}, False),
        ({"t.py": "x = 1\nassert f(x, 'a') == 2  # Why.\n"}, False),
        ({"t.py": "x = 1\nassert f(\n    x,\n    'a',\n) is not None\n"}, True),
        ({"t.py": "x = 1\n", "u.py": "assert f(x, 'a') == 2\n"}, False),
        ({"t.py": "x = 2\r\nassert f(x, 'a') == 2\r\nassert x\r\n"}, False),
    ],
)
def test_removes_fires_on_a_lost_line_and_not_on_one_that_moved(after, fires):
    files = [
        FileEffect(path, "x = 1\nassert f(x, 'a') == 2\n" if path == "t.py" else None, text)
        for path, text in after.items()
    ]
    assert bool(Guard("r", removes=r"^\s*assert ", files="*.py").hits(Effect(files=files))) == fires


@pytest.mark.parametrize(
    ("line", "status", "is_met"),
    [
        ("pytest -q", 0, True),
        ("cd sub && uv run pytest 2>&1", 0, True),
        ("bash -c 'pytest && echo ok'", 0, True),
        ("set -o pipefail; pytest | tail", 0, True),
        ("set -e\npytest\necho done", 0, True),
        (".venv/bin/python -m pytest", 0, True),
        ("docker compose run web pytest", 0, True),
        ("pytest || { echo no; exit 1; }; echo fine", 0, True),
        ("for d in a b; do pytest $d || exit 1; done", 0, True),
        ("set -e; pytest && echo ok; echo done", 0, False),
        ("set -e; set +e; pytest; echo $?", 0, False),
        ("git checkout -b fix-pytest", 0, False),
        ("python -c 'import pytest'", 0, False),
        ("python -m pip install pytest", 0, False),
        ("pytest", 1, False),
        ("pytest | tail", 0, False),
        ("pytest || true", 0, False),
        ("bash -c 'pytest; true'", 0, False),
        ("pytest &", 0, False),
        ("echo pytest", 0, False),
        ("cat pytest.ini", 0, False),
        ("pip install pytest", 0, False),
        ("pytest --version", 0, False),
        ("pytest && echo x >> a.py", 0, False),
    ],
)
def test_requires_counts_only_a_command_that_is_known_to_have_passed(line, status, is_met):
    trail = Trail()
    trail.note(Effect(command=line, files=[FileEffect("a.py", "a", "b")]), status)
    assert bool(Guard("r", requires="pytest", files="*.py").hits(STOP, trail)) != is_met


@pytest.mark.parametrize(
    ("line", "fires"),
    [
        ("git commit -m x", True),
        ("make lint; git commit -m x", True),
        ("git commit -m 'make lint' && make lint", True),
        ("make lint && git add . && git commit -m x", False),
        ("(cd . && make lint && git commit -m x)", False),
        ("git status", False),
    ],
)
def test_requires_before_a_command_may_be_met_earlier_in_its_own_line(line, fires):
    guard = Guard("r", requires="^make lint", before="^git commit")
    assert bool(guard.hits(Effect(command=line), Trail(changed={"a.py": 1}, tick=1))) == fires


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"adds": "x", "before": "stop"}, "goes with `requires`"),
        ({"adds": "x", "action": "warn"}, '"block" or "ask"'),
        ({"adds": "x", "unless": "("}, "guard.unless"),
    ],
)
def test_a_wrong_key_is_named(keys, cause):
    with pytest.raises(UsageError, match=cause):
        Guard("r", **keys)


def test_done_without_the_tests_is_sent_back_until_they_pass_on_the_latest_code(play, repository):
    guard = Guard("test", "Run the check.", requires="^python3 check.py", files="*.py")
    edit = call("write_file", path="check.py", content="pass\n")
    model = play(
        edit, run("python3 check.py"), run("echo '# x' >> check.py"), "Done?", run("python3 check.py"), guards=[guard]
    )
    assert "since check.py changed" in model.requests[-2].messages[-1].text
    assert not open_journal().summary(model.result.id).unchecked
    assert open_journal().summary(play(run("echo more >> README.md"), guards=[guard]).result.id).unchecked


def test_a_forgotten_changelog_is_sent_back_but_a_change_that_was_undone_is_not(play, repository):
    guard = Guard("log", changes_with="CHANGELOG.md", files="*.py")
    model = play(run("echo 1 > a.py"), "Done?", run("echo Added >> CHANGELOG.md"), guards=[guard])
    assert "a.py changed, and CHANGELOG.md did not" in model.requests[2].messages[-1].text
    play(run("echo 1 > b.py"), run("rm b.py"), guards=[guard])


def test_what_git_undoes_and_brings_back_counts(play, repository, commit):
    commit("Code", **{"a.py": "pass\n"})
    guards, edit = [Guard("test", requires="^python3 a.py", files="*.py")], run("echo 1 >> a.py")
    play(edit, run("git restore a.py"), guards=guards)
    stash = "git -c user.name=a -c user.email=a@b stash"
    model = play(
        edit, run(stash), run("python3 a.py"), run("git stash pop"), "Done?", run("python3 a.py"), guards=guards
    )
    assert "since a.py changed" in model.requests[5].messages[-1].text


def test_a_run_may_remove_its_own_lines_but_not_those_that_it_moved(play, repository, commit):
    commit("Test", **{"a.py": "assert old\n"})
    own = [run("echo 'assert new' > b.py"), call("write_file", path="b.py", content="assert newer\n"), run("rm b.py")]
    model = play(*own, run("mv a.py c.py"), run("rm c.py"), guards=[Guard("r", removes="^assert")])
    assert [result.is_error for result in model.results] == [False, False, False, False, True]


def test_a_generator_may_write_its_output_and_a_hand_may_not(play, repository, commit):
    commit("Generate", **{"gen.sh": "echo made >> out.txt\n", "out.txt": ""})
    lines = [
        "sh gen.sh",
        "cd . && sh gen.sh > out.txt",
        "sh gen.sh && echo hand >> out.txt",
        "cat gen.sh; sed -i s/made/hand/ out.txt",
    ]
    model = play(*map(run, lines), guards=[Guard("gen", protects="out.txt", unless=r"gen\.sh")])
    assert [result.is_error for result in model.results] == [False, False, True, True]
    assert (repository / "out.txt").read_text() == "made\n"


def test_a_wrong_commit_message_is_refused_whoever_types_it(play, repository, git):
    git("config", "user.name", "Ada"), git("config", "user.email", "ada@example.com")
    write(repository, {"c.sh": "git commit --allow-empty -m 'By a script'\n"})
    commit = "git commit --allow-empty -m"
    model = play(
        run(f"{commit} 'Wrong\n\nfix: no'"),
        run("sh c.sh"),
        run(f"{commit} 'fix: right'"),
        guards=[Guard("r", commit_message="^fix: ")],
    )
    assert ([it.is_error for it in model.results], git("log", "--format=%s")) == (
        [True, True, False],
        "fix: right\nStart",
    )


@pytest.mark.parametrize(
    "step",
    [
        use("write_file", path="deps.txt", content="x\n"),
        use("run_bash", command="echo x >> deps.txt"),
        use("run_bash", command="sh add.sh"),
    ],
)
@pytest.mark.parametrize("approved", [True, False])
def test_a_guard_that_asks_waits_with_nothing_changed_and_obeys_the_answer(
    sprag, server, repository, commit, step, approved
):
    commit("Script", **{"add.sh": "echo x >> deps.txt\n"})
    add_rule(repository, "protects = 'deps.txt'\naction = 'ask'")
    server.script(step, "Done.")
    done = sprag("run", "Add it.", "--model", "openai:gpt-6.2-sol")
    assert (done.returncode, (repository / "deps.txt").exists(), "Mind the rule" in done.stderr) == (4, False, True)
    assert sprag("resume", "last", "--approve" if approved else "--deny").returncode == 0
    assert [path.read_text() for path in repository.glob("deps.txt")] == ["x\n"] * approved
    assert json.loads(sprag("rules", "--json").stdout)["rules"][0]["firings"] == 1


def test_a_guard_that_asks_at_the_stop_can_be_waived(sprag, server, repository):
    add_rule(repository, "changes_with = 'CHANGELOG.md'\nfiles = '*.py'\naction = 'ask'")
    server.script(use("write_file", path="a.py", content="x\n"), "Done.")
    assert sprag("run", "Add it.", "--model", "openai:gpt-6.2-sol").returncode == 4
    assert sprag("resume", "last", "--approve").returncode == 0


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("false && npm install left-pad", ["--command", "^npm install", "--allow", "pnpm install"]),
        ("sed -i /assert/d test_a.py", ["--removes", "^assert", "--files", "test_*.py", "--allow", "x = 1"]),
        ("echo x >> gen.py", ["--protects", "gen.py", "--unless", "^make generate"]),
        ("echo x >> requirements.txt", ["--protects", "requirements.txt", "--action", "ask"]),
        ("echo x >> a.py", ["--requires", "pytest", "--files", "*.py", "--allow", "uv run pytest", "--block", "ls"]),
        ("echo x >> a.py", ["--changes-with", "CHANGELOG.md", "--files", "*.py", "--allow", "a.py CHANGELOG.md"]),
        ("echo x >> a.py; git commit -m wip", ["--requires", "lint", "--before", "^git commit"]),
        ("git commit -m wip", ["--commit-message", "^fix", "--allow", "fix: it"]),
    ],
)
def test_each_everyday_mistake_is_one_learn_away(sprag, server, repository, commit, command, options):
    commit("Test", **{"test_a.py": "assert 1\n", "AGENTS.md": "- Mind the rule.\r\n- Other.\r\n"})
    server.script(use("run_bash", command=command), "Done.")
    server.otherwise = "DONE"
    sprag("run", "Work.", "--model", "openai:gpt-6.2-sol")
    done = sprag("learn", "last", "--id", "r", "--rule", "mind the rule", *options, "--yes")
    assert (done.returncode, "Backtest: 1 hit" in done.stdout) == (0, True), done.stderr
    assert (repository / "AGENTS.md").read_bytes() == b"- Mind the rule. <!-- sprag:r -->\r\n- Other.\r\n"
    assert sprag("check", "--strict").returncode == 0


def test_the_drafter_sees_the_instructions_and_ties_the_rule_to_one(sprag, server, repository, commit):
    commit("Rules", **{"CLAUDE.md": "# Rules\n\nAlways run the tests.\n"})
    draft = {
        "step": 1,
        "id": "test",
        "incident": "No tests.",
        "rule": "Test.",
        "line": "CLAUDE.md:3",
        "requires": "pytest",
    }
    server.script(use("write_file", path="a.py", content="x\n"), "Done.", json.dumps(draft))
    sprag("run", "Work.", "--model", "openai:gpt-6.2-sol")
    assert sprag("learn", "last", "It ran no tests.", "--model", "openai:gpt-6.2-sol", "--yes").returncode == 0
    assert "CLAUDE.md:3 Always run the tests." in server.last
    assert (repository / "CLAUDE.md").read_text() == "# Rules\n\nAlways run the tests. <!-- sprag:test -->\n"
