import pytest
from support.routing import BAD, RULE
from support.server import use


@pytest.fixture
def mistake(sprag, server, repository, git, monkeypatch):
    """A project whose last run read a file and then imported the deprecated library."""
    monkeypatch.setenv("SPRAG_MODEL", "openai:gpt-6.2-sol")
    (repository / "old.py").write_text(BAD)
    (repository / "AGENTS.md").write_text("# Notes\n")
    git("add", ".")
    git("commit", "-qm", "Old code")
    server.script(
        use("run_bash", command="cat README.md; echo started > log.txt"),
        use("write_file", path="opt.py", content=BAD),
        "Done.",
    )
    assert sprag("run", "Write the optimizer.").returncode == 0
    (repository / "opt.py").unlink()
    return repository


@pytest.fixture
def learned(mistake, sprag):
    done = sprag("learn", "last", *RULE, "--allow", "import routes_v2", "--yes")
    assert done.returncode == 0, done.stderr
    return mistake
