"""A seeded mix of the agent's commands, the user's saves and commits, reverts, kills and undo."""

import random
import re

import pytest
from support import tree
from support.server import use
from support.sharing import BIG, PAUSE, during_the_pause, write

COMMANDS = [
    "echo {n} >> a.py",
    "echo 'import legacy' >> b.py",
    "echo 'import legacy' > c{n}.py; git add -A; git commit -qm Legacy",
    "echo {n} > tests/t.py",
    "touch broken; git add -A; git commit -qm Broken",
    "rm -f broken; echo {n} > d{n}.py; git add -A; git commit -qm Fine",
    "git mv a.py a{n}.py",
    "mv tests tests{n}",
    "rm -f b.py",
    "git switch -qc work{n}",
    "git switch -q other",
    "git switch -q main",
    "git merge -q --no-edit other",
    "git stash -qu; git stash pop -q",
    "git stash -q",
    "mv big.csv big{n}.csv",
    "gzip -1 big.csv",
    "cp README.md big.csv",
]
SETTINGS = {
    "sprag.toml": "[[hooks]]\nname = 'h'\non = 'before_commit'\nrun = 'test ! -e broken'\n",
    ".sprag/rules/legacy.toml": "[guard]\nadds = 'import legacy'\nfiles = '*.py'\n",
    ".sprag/rules/tests.toml": "[guard]\nprotects = 'tests/'\n",
    ".gitignore": "big*\n.mypy_cache\n",
}


@pytest.mark.parametrize("seed", range(4))
def test_every_byte_and_commit_of_the_users_survives(sprag, server, repository, git, commit, tier, seed):
    rng = random.Random(f"{tier}{seed}")
    commit("Set up", **SETTINGS, **{"a.py": "a\n", "b.py": "b\n", "tests/t.py": "t\n"})
    git("switch", "-qc", "other")
    commits = [commit("Other", **{"tests/other.py": "import legacy\n"})]
    git("switch", "-q", "main")
    (repository / "big.csv").write_bytes(BIG)
    saved = []

    def act_as_the_user():
        name = rng.choice(["notes.md", "tests/mine.py", "AGENTS.md", f"docs/{len(saved)}.md"])
        saved.append(f"the user's line {len(saved)}.")
        text = ((repository / name).read_text() if (repository / name).exists() else "") + f"{saved[-1]}\n"
        if rng.random() < 0.3:
            commits.append(commit("Mine", **{name: text}))
            git("tag", f"v{len(commits)}")
        else:
            write(repository, {name: text})

    lines = [rng.choice(COMMANDS).format(n=n) for n in range(10)]
    server.script(*(use("run_bash", command="; ".join(rng.sample([line, PAUSE], 2))) for line in lines), "Done.")
    process, killed_at = sprag("run", "Go.", "--id", "r", "--model", "openai:m", wait=False), rng.randrange(len(lines))
    for number in range(len(lines)):
        if number == killed_at:
            during_the_pause(repository, lambda: (act_as_the_user(), process.kill(), process.communicate()))  # noqa: B023
            act_as_the_user()
            (repository / ".mypy_cache/go").unlink(missing_ok=True)
            process = sprag("resume", "r", wait=False)
        else:
            during_the_pause(repository, act_as_the_user)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 0, errors

    def check_the_users_work():
        files = [value[0].decode(errors="replace") for name, value in tree(repository).items() if "big" not in name]
        history = git("log", "-p", "-m", "--all", *git("stash", "list", "--format=%H").split())
        assert [line for line in saved if line not in "".join([*files, history])] == [], lines
        assert set(commits) <= set(git("rev-list", "--branches").split()), lines
        assert len(git("tag").split()) == len(commits) - 1, lines

    check_the_users_work()
    keep = []
    while True:
        before = tree(repository), git("for-each-ref")
        if (done := sprag("undo", "r", *(f"--keep={path}" for path in keep))).returncode == 0:
            break
        assert (tree(repository), git("for-each-ref")) == before
        named = re.search(r"outside the run: (.*?)( and \d+ more)?\. Add", done.stderr)
        more = named[1].split(", ") if named else [".git"]
        assert not set(more) <= set(keep), done.stderr
        keep += more
    check_the_users_work()
    assert (repository / "big.csv").read_bytes() == BIG, lines
