import pytest
from support import events_of, tree
from support.crashing import Crash, crashes

from sprag import Agent, Guard, UsageError
from sprag.checks.foresight import foreseen, reader
from sprag.core.effects import Effect, FileEffect
from sprag.journal import SqliteJournal
from sprag.testing import ScriptedModel, call
from sprag.tools.effects import effect_of

LEGACY = Guard("no-legacy", "Use routes_v2.", files="*.py", adds=r"\blegacy\b")
OLD = "import legacy, os\n\n\ndef f():\n    return legacy.route('a', 'b')\n"


def shell(command):
    return call("run_bash", command=command)


def firings(model):
    return [
        (event.rule, event.action) for event in SqliteJournal().read(model.result.id) if event.type == "guard_fired"
    ]


@pytest.fixture
def project(repository, git):
    (repository / "old.py").write_text(OLD)
    (repository / "disabled.py").write_text("# import legacy\n")
    (repository / "draft.txt").write_text("import legacy\n")
    git("add", ".")
    git("commit", "-qm", "Old code")
    return repository


@pytest.mark.parametrize(
    "command",
    [
        "echo 'x = 1' >> old.py",
        "git mv old.py new.py",
        "mkdir pkg; tail -2 old.py > pkg/f.py; head -1 old.py > o; mv o old.py",
        "sed -i 's/$/\\r/; s/^    /\\t/' old.py",
        """printf 'import legacy\\nimport os\\ndef f():\\n  return legacy.route(\\n"a",\\n"b",\\n)\\n' > old.py""",
        "echo 'import legacy' > notes.txt",
        "sed -i 's/import legacy, os/import os\\nimport legacy/' old.py",
    ],
)
def test_old_code_that_stays_moves_or_is_reformatted_never_trips_it(play, project, command):
    model = play(shell(command), guards=[LEGACY])
    assert (firings(model), model.results[0].is_error) == ([], False)


@pytest.mark.parametrize(
    "command",
    [
        "cp old.py copy.py",
        "echo 'import legacy' >> old.py; echo git commit -qam Hidden | sh",
        "echo 'import legacy' > new.py; git add -A",
        "sed -i 's/^# //' disabled.py",
        "mv draft.txt disabled.py",
        "echo 'import legacy, os' >> old.py",
        "sed -i \"s/legacy.route('a', 'b')/legacy.other()/\" old.py",
        "echo 'import legacy' > new.py; git add new.py; git commit -qm New; git checkout -q .",
        "python -c \"open('new.py', 'w').write('import ' + 'leg' + 'acy')\"",
    ],
)
def test_a_new_use_is_put_back_whatever_made_it(play, project, git, command):
    before = tree(project)
    model = play(shell(command), guards=[LEGACY])
    assert (firings(model), tree(project), git("log", "-1", "--format=%s")) == (
        [("no-legacy", "put back")],
        before,
        "Old code",
    )
    assert git("status", "--porcelain") == ""


def test_an_interrupted_call_is_judged_too(tmp_path, workspace):
    def attempt(crashing, reopened):
        def agent(journal, *steps):
            return Agent(ScriptedModel(*steps, "Done."), workspace=workspace, guards=[LEGACY], journal=journal)

        try:
            agent(crashing, shell("echo 'import legacy' > a.py")).run_sync("Go.", id=crashing.path.stem)
        except Crash:
            agent(reopened).run_sync("Go.", id=crashing.path.stem)
            assert list(workspace.iterdir()) == []
            return True
        return False

    assert crashes(tmp_path, attempt) > 8


def test_what_git_restores_is_not_new(play, project):
    (project / "old.py").write_text(OLD + "legacy.uncommitted()\n")
    steps = [
        "git stash -q",
        "git stash pop -q",
        "git switch -q --discard-changes --detach HEAD~1",
        "git switch -q main",
    ]
    assert firings(play(*map(shell, steps), guards=[LEGACY])) == []
    assert (project / "old.py").read_text() == OLD


def test_only_offending_files_go_back_and_a_moved_file_is_not_lost(play, workspace):
    (workspace / "notes.txt").write_text("import legacy\n")

    def user_saves(request):
        (workspace / "mine.py").write_text("import legacy\n")
        return shell("mkdir pkg; mv notes.txt pkg/a.py; echo fine > b.py")

    play(shell("true"), user_saves, guards=[LEGACY])
    assert sorted(path.name for path in workspace.iterdir()) == ["b.py", "mine.py", "notes.txt"]


def test_command_protects_run_and_function_guards(play, workspace):
    def no_empty_files(effect):
        """Files have content."""
        return all(file.after != "" for file in effect.files)

    (workspace / "uv.lock").write_text("pinned")
    guards = [
        Guard("no-pip", "Use uv.", command=r"^pip install\b"),
        Guard("lock", protects="*.lock"),
        Guard("compiles", "It must parse.", files="*.py", run='python -m ast "$@"', on="after_edit"),
        no_empty_files,
    ]
    steps = [
        shell("cd . && env A=1 pip install x"),
        shell("echo pip install"),
        shell("rm uv.lock"),
        shell("echo 'def (' > a.py"),
    ]
    model = play(*steps, call("edit_file", path="uv.lock", old="pinned", new="x"), shell("touch empty"), guards=guards)
    assert firings(model) == [
        *[("no-pip", "blocked"), ("lock", "put back"), ("compiles", "put back"), ("lock", "blocked")],
        ("no_empty_files", "put back"),
    ]
    assert ("It must parse." in model.results[3].text, "Files have content." in model.results[5].text) == (True, True)
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"uv.lock": "pinned"}


@pytest.mark.parametrize("guard", [Guard("slow", adds=r"^(a|aa)+(?<!x)\1$"), Guard("slow", check=lambda effect: 1 / 0)])
def test_a_catastrophic_pattern_or_a_broken_function_blocks_and_cannot_hang_the_run(workspace, guard):
    model = ScriptedModel(call("write_file", path="a", content="a" * 200 + "!"), "Done.")
    agent = Agent(model, workspace=workspace, guards=[guard])
    assert len(events_of(agent, agent.run_sync("Go.").id, "guard_fired")) == 1
    assert ("The guard broke" in model.results[0].text, list(workspace.iterdir())) == (True, [])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"adds": "("}, "not a regular expression"),
        ({"adds": ".*"}, "matches everything"),
        ({"adds": "((a{999}){999}){999}"}, "too large"),
        ({"adds": "a", "command": "b"}, "exactly one"),
        ({"run": "true"}, "`on`"),
        ({"adds": "a", "files": "[z-a]"}, "pattern"),
        ({"adds": "(?V0)(?V1)a"}, "not a regular expression"),
        ({"adds": 5}, "must be text"),
    ],
)
def test_a_guard_that_makes_no_sense_is_refused(fields, cause):
    with pytest.raises(UsageError, match=cause):
        Guard("g", **fields)


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("rm a.txt", [("a.txt", None)]),
        ("touch b.txt", [("b.txt", "")]),
        ("mv a.txt b.txt", [("a.txt", None), ("b.txt", "")]),
    ],
)
def test_a_guess_at_a_command_tells_what_goes_from_what_comes(workspace, command, files):
    (workspace / "a.txt").write_text("x")
    effect = foreseen(effect_of("run_bash", {"command": command}), workspace, reader(workspace))
    assert [(file.path, file.after) for file in effect.files] == files


@pytest.mark.parametrize(
    ("after", "fires"),
    [
        ("total = legacy.km(distance) + 1\n", False),
        ("    return round(legacy.km(dist))  # metres\n", False),
        ("total = legacy.km(dist)\nmore = legacy.km(dist2)\n", True),
        ("total = legacy.km(dist) + legacy.km(way)\n", True),
        ("print(legacy.route(start, finish))\n", True),
    ],
)
def test_editing_an_old_line_adds_nothing(after, fires):
    effect = Effect(files=[FileEffect("a.py", "total = legacy.km(dist)\n", after)])
    assert bool(Guard("no-legacy", adds="legacy").hits(effect)) == fires


def test_a_guard_is_not_given_the_bytes_of_a_binary_file(play):
    sizes = []
    play(
        shell("head -c 1000000 /dev/zero > a.png"),
        guards=[lambda it: sizes.extend(len(f.after) for f in it.files if it.result)],
    )
    assert 0 < sum(sizes) < 100
