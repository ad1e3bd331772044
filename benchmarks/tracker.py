"""What the tracker adds to a call: the same commands with writes tracked and not, in a repository of 3,000 files."""

import os
import statistics
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from sprag import Agent
from sprag.testing import ScriptedModel, call
from sprag.workspace.sandbox import choose_tier

ROUNDS = 3
COMMANDS = {
    "Append to one file": "echo x >> d0/f0",
    "Search all files": "grep -r x . | wc -l",
    "Rewrite all files": "sed -i s/x/y/ d*/*",
    "Restore them with git": "git checkout -q .",
    "Install 10,000 files": "mkdir -p node_modules/a; cd node_modules/a; seq 10000 | xargs touch",
}


def seconds_for_each(root, tracked):
    for number in range(3000):
        path = root / f"d{number // 25}/f{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"x = {number}\n")
    setup = "git init -q && git add . && git -c user.name=a -c user.email=a@b -c gc.auto=0 commit -qm Start"
    subprocess.run(setup, shell=True, cwd=root, check=True)
    choose_tier("auto", root).tracks_writes = tracked
    model, times = ScriptedModel(*(call("run_bash", command=it) for it in ("true", *COMMANDS.values())), "Done."), []
    agent = Agent(model, workspace=root)
    agent.run_sync("Go.", on_event=lambda event: event.type == "replied" and times.append(time.perf_counter()))
    return [after - before for before, after in pairwise(times[1:])]


def main():
    with tempfile.TemporaryDirectory() as temporary:
        top = Path(temporary).resolve()
        os.environ["SPRAG_HOME"] = str(top / "state")
        rounds = [[seconds_for_each(top / f"{n}{on}", on) for on in (False, True)] for n in range(ROUNDS)]
    print("| Command | Untracked | Tracked | Ratio |\n|---|---|---|---|")
    for index, name in enumerate(COMMANDS):
        plain, tracked = (statistics.median(pair[side][index] for pair in rounds) for side in (0, 1))
        print(f"| {name} | {plain * 1000:,.0f} ms | {tracked * 1000:,.0f} ms | {tracked / plain:.1f} |")


if __name__ == "__main__":
    main()
