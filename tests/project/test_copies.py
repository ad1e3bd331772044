"""A branch, a trial and a served run each work in a copy, where the project's dependencies must run the copy's code."""

import subprocess
import sys

import pytest
from support import tree
from support.server import use
from support.sharing import write

from sprag.workspace.dependencies import lend_dependencies


@pytest.fixture
def editable(repository, commit):
    """A src layout, installed in its own virtualenv with a script."""
    commit("Code", **{"src/shop.py": "price = 1\n", ".gitignore": ".venv/\nnode_modules/\n"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", repository / ".venv"], check=True)
    [packages] = repository.glob(".venv/lib/*/site-packages")
    write(packages, {"shop.pth": f"{repository}/src\n", "helper/__init__.py": ""})
    write(
        repository,
        {".venv/bin/price": f"#!{repository}/.venv/bin/python\nimport helper, shop; print('Price:', shop.price)"},
    )
    (repository / ".venv/bin/price").chmod(0o755)
    return repository


def test_a_branch_runs_its_own_code_with_the_projects_virtualenv(tier, editable, sprag, server, git):
    write(editable, {"sprag.toml": '[[hooks]]\nname = "t"\non = "before_stop"\nrun = ".venv/bin/price | grep 2"'})
    before = tree(editable)
    adding = (
        "echo 'price = 2' > src/shop.py; cd .venv/lib/*/site-packages; touch new.py; echo broken > helper/__init__.py"
    )
    server.script(use("run_bash", command=adding), "Done.")
    done = sprag("run", "Go.", "--branch", "work")
    assert (done.returncode, "The work is on the branch work.\n" in done.stderr, tree(editable)) == (0, True, before)
    assert git("diff", "--name-only", "main", "work") == "src/shop.py"


def test_a_served_run_does_too(editable, serve, server):
    server.script(
        use("run_bash", command="echo 'price = 3' > src/shop.py; .venv/bin/price"),
        use("run_bash", command="id", outside=True),
        "Done.",
    )
    served = serve()
    served.until(served.submit("Go."), "completed")
    assert ("Price: 3" in server.last, "No command can leave the sandbox" in server.last) == (True, True)


def test_a_package_of_the_same_node_workspace_is_the_copys(editable, tmp_path):
    write(
        editable,
        {"node_modules/left-pad/index.js": "", "web/node_modules/react/index.js": "", "node_modules/.vite/old": ""},
    )
    (editable / "node_modules/@shop").mkdir()
    (editable / "node_modules/@shop/web").symlink_to("../../web")
    (tmp_path / "copy/web").mkdir(parents=True)
    lend_dependencies(editable, copy := tmp_path / "copy")
    found = [
        (copy / name).resolve() for name in ("node_modules/@shop/web", "web/node_modules/react", "node_modules/.vite")
    ]
    assert found == [copy / "web", editable / "web/node_modules/react", copy / "node_modules/.vite"]


@pytest.mark.parametrize(("command", "is_kept"), [("true", False), ("git -C part commit --allow-empty -m More", True)])
def test_a_branch_has_its_submodules_and_loses_no_work_in_them(
    repository, git, sprag, server, tmp_path, command, is_kept
):
    write(tmp_path, {"part/a": "From the part"})
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Part"]):
        git(*step, cwd=tmp_path / "part")
    git("-c", "protocol.file.allow=always", "submodule", "add", "../part", "part")
    git("commit", "-qm", "Add the part")
    (tmp_path / "part").rename(tmp_path / "out-of-reach")
    server.script(use("run_bash", command=f"cat part/a; touch new; {command}"), "Done.")
    done = sprag("run", "Go.", "--branch", "work")
    assert (done.returncode, "From the part" in server.last, "except for part" in done.stderr) == (0, True, is_kept)
    assert (git("status", "--short"), git("-C", "part", "log", "--format=%s")) == ("", "Part")


def test_a_branch_in_a_sparse_checkout_keeps_all_files(repository, commit, git, sprag, server):
    commit("Two folders", **{"web/a": "a", "api/b": "b"})
    git("sparse-checkout", "set", "web")
    server.script(use("write_file", path="guide/new.md", content="x"), "Done.")
    sprag("run", "Go.", "--branch", "work")
    assert git("diff", "--name-status", "main", "work") == "A\tguide/new.md"


def test_an_active_virtualenv_becomes_the_branchs(tier, editable, sprag, server):
    server.script(use("run_bash", command="echo 'price = 4' > src/shop.py; price"), "Done.")
    sprag("run", "Go.", "--branch", "work", env={"VIRTUAL_ENV": str(editable / ".venv")})
    assert "Price: 4" in server.last
