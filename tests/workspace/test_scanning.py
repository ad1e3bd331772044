"""A checkpoint looks only where the kernel has reported a change, and must find what a whole scan would."""

import os
import random
import shutil
import sys
from contextlib import closing, suppress

import pytest

from sprag.workspace.tree import Inotify, Scanner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux is watched.")
NAMES = ["a", "b", "c", "node_modules", "pyvenv.cfg", ".git", "HEAD", "__pycache__"]


def left_out(name, only_if_ignored):
    return True


def catch_up(scanner, known, suspects=()):
    for name, stamp in scanner.changes(known, suspects).items():
        if stamp:
            known[name] = stamp
        else:
            known.pop(name, None)


def do_something(rng, root, outside):
    """It gives the path that a link was made from, if one was. Only the tracker hears of that."""

    def place():
        return root.joinpath(*rng.choices(NAMES, [8, 8, 4, 1, 1, 1, 1, 1], k=rng.randint(1, 3)))

    path, other = place(), place()
    actions = [
        lambda: path.mkdir(parents=True),
        lambda: (path.parent.mkdir(parents=True, exist_ok=True), path.write_text("x" * rng.randrange(99))),
        lambda: path.rename(other),
        lambda: path.rename(outside / rng.choice("abc")),
        lambda: (outside / rng.choice("abc")).rename(path),
        lambda: shutil.rmtree(path),
        lambda: path.unlink(),
        lambda: path.chmod(rng.choice([0o700, 0o755])),
        lambda: path.symlink_to(other),
        lambda: os.link(other, path, follow_symlinks=False),
    ]
    with suppress(OSError):
        (action := rng.choices(actions, [4, 8, 4, 1, 1, 1, 2, 1, 1, 1])[0])()
        return [os.path.relpath(other.parent.resolve() / other.name, root)] if action is actions[-1] else []
    return []


@pytest.mark.parametrize("seed", range(30))
def test_what_is_heard_adds_up_to_a_whole_scan(workspace, tmp_path, seed):
    rng, known = random.Random(seed), {}
    (outside := tmp_path / "outside").mkdir()
    with closing(Inotify()) as inotify:
        watching = Scanner(workspace, left_out, inotify)
        for _ in range(60):
            linked = [name for _ in range(rng.randint(1, 6)) for name in do_something(rng, workspace, outside)]
            catch_up(watching, known, linked)
            whole = Scanner(workspace, left_out)
            assert (known, watching.skipped) == (whole.scan({}), whole.skipped)


def test_only_the_folders_that_changed_are_listed_again(workspace, monkeypatch):
    for name in "abc":
        (workspace / name).mkdir()
    known, listed, listdir = {}, [], os.listdir
    with closing(Inotify()) as inotify:
        catch_up(scanner := Scanner(workspace, left_out, inotify), known)
        monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
        (workspace / "b/new").mkdir()
        catch_up(scanner, known)
    assert (sorted(known), len(listed)) == (["a", "b", "b/new", "c"], 1)


def test_more_changes_than_the_kernel_queues_are_all_found(workspace):
    known = {}
    with closing(Inotify()) as inotify, open("/proc/sys/fs/inotify/max_queued_events") as limit:
        catch_up(scanner := Scanner(workspace, left_out, inotify), known)
        (workspace / "a").touch()
        (workspace / "b").touch()
        for number in range(min(int(limit.read()), 100_000) + 10):
            os.utime(workspace / "ab"[number % 2])
        (workspace / "last").touch()
        catch_up(scanner, known)
    assert sorted(known) == ["a", "b", "last"]


def test_a_refused_watch_gives_way_to_whole_scans(workspace):
    known = {}
    with closing(Inotify()) as inotify:
        catch_up(scanner := Scanner(workspace, left_out, inotify), known)
        inotify.watch(workspace / "absent", "absent/", 1)
        (workspace / "a").touch()
        catch_up(scanner, known)
    assert list(known) == ["a"]
