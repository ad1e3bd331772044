import os
import random
import shutil
import subprocess

import pytest
from support import events_of, tree
from support.sharing import notices, shell, take_back, write

from sprag import Agent, RunBusy, RunFailed, SpragError
from sprag.core.effects import merged
from sprag.journal import SqliteJournal
from sprag.testing import ScriptedModel, call
from sprag.workspace import undo
from sprag.workspace.checkpoints import objects_of
from sprag.workspace.diffs import diffs

NAMES = ["a", "b", "c d", "é.txt", 'q"\\\n', "-x", os.fsdecode(b"\xff"), ".gitattributes", ".gitignore", "A"]
CONTENTS = [b"", b"a\r\nb\r\n", b"* text eol=lf ident\n", b"*\n", b"$Id$\n", b"\0\1\2", b"\xef\xbb\xbfx"]


def mutate(rng, root):
    """One random change of any kind, which may turn a file into a folder or a link and back."""
    path = root.joinpath(*rng.choices(NAMES, k=rng.randint(1, 3)))
    for parent in reversed(path.relative_to(root).parents[:-1]):
        if (root / parent).is_symlink() or (root / parent).is_file():
            (root / parent).unlink()
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = rng.choice(["write", "write", "write", "chmod", "delete", "link", "folder"])
    if kind == "chmod" and path.exists() and not path.is_symlink():
        return path.chmod(rng.choice([0o700, 0o750, 0o755] if path.is_dir() else [0o600, 0o444, 0o664, 0o755]))
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
    if kind == "link":
        return path.symlink_to(rng.choice(["nowhere", ".", "../a"]))
    if kind == "folder":
        return path.mkdir()
    if kind != "delete":
        path.write_bytes(rng.choice(CONTENTS) + rng.randbytes(rng.choice([0, 0, 3000])))
        path.chmod(rng.choice([0o600, 0o640, 0o644, 0o755]))
    return None


def with_folders(root):
    folders = {
        str(path.relative_to(root)): path.stat().st_mode
        for path in root.rglob("*")
        if path.is_dir() and not path.is_symlink()
    }
    return tree(root) | folders


@pytest.mark.parametrize("seed", range(25))
def test_undo_restores_bytes_and_modes_and_loses_nothing_of_the_users(play, workspace, seed):
    rng = random.Random(seed)
    for _ in range(30):
        mutate(rng, workspace)
    states, mine = [with_folders(workspace)], {}

    def churn():
        """Change things."""
        for _ in range(rng.randint(1, 12)):
            mutate(rng, workspace)
        states.append({name: value for name, value in with_folders(workspace).items() if name not in mine})
        return len(states)

    def user_saves(request=None):
        (workspace / (name := f"mine-{rng.randint(1, 3)}")).write_bytes(rng.randbytes(8))
        mine[name] = tree(workspace)[name]
        return call("churn")

    model = play(*[user_saves] * 4, tools=[churn])
    user_saves()
    step = rng.randint(1, 3)
    take_back(model, to_step=step)
    assert with_folders(workspace) == states[step] | mine
    take_back(model)
    assert with_folders(workspace) == states[0] | mine
    for _ in range(sum(event.type == "undone" for event in SqliteJournal().read(model.result.id))):
        take_back(model, undo.redo)
    assert with_folders(workspace) == states[-1] | mine


def test_nested_repositories_are_captured_and_no_git_directory_is_written(play, repository, git, tmp_path):
    git("clone", "-q", str(repository), str(tmp_path / "origin"))
    git("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(tmp_path / "origin"), "module")
    git("init", "-q", "empty")
    write(repository, {"empty/a": "old"})

    def git_files():
        return {path: path.read_bytes() for path in repository.rglob("*") if ".git" in path.parts and path.is_file()}

    before, files = git_files(), tree(repository)
    take_back(play(shell("echo new > empty/a; rm module/README.md; echo x > module/b")))
    assert (git_files(), tree(repository)) == (before, files)


def test_ignored_files_come_back_and_undo_deletes_nothing_that_it_has_no_copy_of(play, repository, git):
    write(
        repository,
        {".gitignore": "local.db\nbuild/\ndist/\n", "local.db": "data", "build/out": "built", "dist/kept": "tracked"},
    )
    git("add", "-f", ".gitignore", "dist/kept")
    before = tree(repository)
    model = play(shell(": > .gitignore; rm local.db dist/kept"), shell("mkdir node_modules; echo x > node_modules/x"))
    assert take_back(model).left == ["node_modules"]
    assert {name: value for name, value in tree(repository).items() if name != "node_modules/x"} == before
    assert (repository / "node_modules/x").exists()


def test_git_clean_asks_first_and_what_it_took_for_good_is_reported_at_once(tier, play, repository):
    write(repository, {".gitignore": "*.db\nbuild/\n", "local.db": "data", "build/out": "built"})
    asked = []
    model = play(
        shell("git clean -fdx"), shell("rm -rf .git"), person=lambda question: asked.append(question.text) or True
    )
    assert asked == ["`git clean -fdx` can't be undone", "checkpoints hold no copy of .git"]
    assert ("No copy exists of build" in model.results[0].text, "No copy exists of .git" in model.results[1].text) == (
        True,
        True,
    )
    assert "Step 2 changed or deleted .git" in notices(model)
    take_back(model)
    assert (repository / "local.db").read_text() == "data"


def test_a_file_that_both_changed_stops_the_undo_until_it_is_kept(play, repository, git):
    model = play(shell("echo agent >> README.md; echo new > new.txt"))
    write(repository, {"README.md": "the user's", "staged.txt": "staged"})
    git("add", "staged.txt")
    before = tree(repository)
    with pytest.raises(SpragError, match=r"also changed outside the run: README\.md"):
        take_back(model)
    assert tree(repository) == before
    assert take_back(model, keep=["README.md"]).restored == ["new.txt"]
    assert git("status", "--porcelain").splitlines() == ["M README.md", "A  staged.txt"]


def test_a_users_edit_between_two_of_the_runs_is_never_undone(play, workspace):
    def user_saves(request):
        write(workspace, {"a": "agent\nuser\n"})
        return shell("echo agent >> a")

    with pytest.raises(SpragError, match="also changed"):
        take_back(play(shell("echo agent > a"), user_saves))
    assert (workspace / "a").read_text() == "agent\nuser\nagent\n"


def test_a_huge_file_is_named_and_never_read_or_deleted(play, workspace):
    with (workspace / "huge.bin").open("wb") as file:
        file.truncate(10**10)
    model = play(shell("truncate -s 1G made.bin; echo x > small"))
    assert "huge.bin" in notices(model)
    assert take_back(model) == undo.Outcome(["small"], ["made.bin"])
    assert sorted(path.name for path in workspace.iterdir()) == ["huge.bin", "made.bin"]


def test_limits_are_checked_first_and_the_folder_left_out_is_named(play, workspace, monkeypatch):
    monkeypatch.setattr("sprag.workspace.tree.MOST_FILES", 20)
    write(workspace, {f"data/{n}": "x" for n in range(30)} | {"src/a": "old"})
    model = play(shell("echo new > src/a; echo y > data/new"))
    assert "undo can't bring them back: data" in notices(model)
    take_back(model)
    assert ((workspace / "src/a").read_text(), (workspace / "data/new").exists()) == ("old", False)


def test_with_a_snapshot_missing_undo_refuses(play, workspace):
    write(workspace, {"a": "old"})
    model = play(shell("echo new > a; echo new > b"))
    shutil.rmtree(objects_of(workspace).folder)
    with pytest.raises(RunFailed, match="checkpoint is missing"):
        take_back(model)
    assert [(workspace / name).read_text() for name in "ab"] == ["new\n", "new\n"]


def test_a_resumed_run_is_told_what_was_undone(play, workspace):
    first = play(call("write_file", path="a.txt", content="x"))
    take_back(first)
    model = ScriptedModel("Understood.")
    Agent(model, workspace=workspace).resume_sync(first.result.id)
    assert "undid your changes" in model.notes[-1] and "a.txt" in model.notes[-1]


def test_the_diff_is_a_patch_that_git_can_apply(play, repository, git):
    write(repository, {"gone": "x\n", "crlf": "a\r\nb\r\n"})
    model = play(shell("printf 'no newline' > new; rm gone; sed -i s/b/c/ crlf; echo more >> README.md"))
    changes = merged(undo.RunChanges.read(SqliteJournal(), model.result.id).since(0))
    patch, after = "".join(file.diff for file in diffs(objects_of(repository), changes)), tree(repository)
    take_back(model)
    subprocess.run(["git", "apply"], input=patch.encode(), check=True)
    assert tree(repository) == after


@pytest.mark.parametrize("where", [".", "sub"])
def test_two_runs_cannot_write_to_one_workspace_at_once(play, workspace, where):
    (workspace / "sub").mkdir()
    second = Agent(ScriptedModel(call("write_file", path="b", content=""), "Done."), workspace=workspace / where)

    def meanwhile():
        """Start another run."""
        with pytest.raises(RunBusy, match="another run is writing"):
            second.run_sync("Go.", id="second")
        return "Refused."

    assert play(call("meanwhile"), tools=[meanwhile]).results[0].text == "Refused."
    assert events_of(second, "second", "call_started") == []
    assert second.resume_sync("second").output == "Done."


def test_a_file_moved_out_of_a_skipped_folder_is_never_deleted_and_an_unpacked_one_is(play, repository):
    write(repository, {".gitignore": "dist/\n", "dist/report": "only copy", "dist/conf": "old", "packed": "x"})
    subprocess.run("touch -d 2020-01-01 packed; tar cf a.tar packed; rm packed; sleep 0.05", shell=True, check=True)
    model = play(shell("mv dist/report .; tar xf a.tar"), call("write_file", path="dist/conf", content="new"))
    assert take_back(model) == undo.Outcome(["dist/conf", "packed"], ["report"])
    assert [(repository / name).read_text() for name in ("report", "dist/conf")] == ["only copy", "old"]
