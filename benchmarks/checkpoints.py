"""What a checkpoint after a shell command costs, as a ratio to `git status` on the same tree."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from sprag import Sandbox
from sprag.workspace import open_workspace

FILES, IN_A_FOLDER, ROUNDS = 50_000, 25, 15


def seconds(function, *args):
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def main(root):
    def git(*args):
        identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
        subprocess.run(["git", *identity, *args], cwd=root, check=True, capture_output=True)

    for number in range(FILES):
        folder = root / f"package{number // 1000}" / f"module{number // IN_A_FOLDER}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"file{number}.py").write_text(f"value = {number}\n" * 40)
    for command in (["init"], ["add", "-A"], ["commit", "-m", "Start"], ["status"]):
        git(*command)

    status, checkpoint = [], []
    with open_workspace(root, root, Sandbox(), "benchmark") as workspace:
        store = workspace.checkpoints
        first = seconds(store.begin, "first")
        store.end("first")
        for round in range(ROUNDS):
            store.begin(str(round))
            store.authorship.lose_track()
            subprocess.run(f"echo {round} >> package0/module0/file0.py", shell=True, cwd=root, check=True)
            checkpoint.append(seconds(store.end, str(round)))
            assert len(store.end(str(round))[0]) == 1
            status.append(seconds(git, "status"))

    ours, theirs = statistics.median(checkpoint), statistics.median(status)
    print(f"{FILES:,} files, median of {ROUNDS}; the first checkpoint took {first:.1f} s")
    print(f"checkpoint {ours * 1000:.0f} ms, git status {theirs * 1000:.0f} ms, ratio {ours / theirs:.2f} (target: 3)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["SPRAG_HOME"] = f"{temporary}/state"
        main(Path(temporary).resolve() / "tree")
