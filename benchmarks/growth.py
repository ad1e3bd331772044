"""Whether Sprag slows as a run gets longer or its journal fuller, and how much of its input can be cached."""

import json
import os
import statistics
import subprocess
import sys
from itertools import pairwise

from contest import ours, scripted
from gauges import finished
from overhead import ROUNDS, measure
from support.rules import without_cache_marks
from support.server import Turn, use

from sprag.core.history import Summary
from sprag.journal import SqliteJournal


def long_runs():
    short, long = (measure(ours("with_sprag", "anthropic"), steps) for steps in (1_000, 10_000))
    for name, unit in (("step", "ms of CPU"), ("megabytes", "MiB at peak"), ("journal", "MB")):
        few, many = getattr(short, name), getattr(long, name)
        print(f"{name}: {few:.1f} {unit} at 1,000 steps, {many:.1f} at 10,000, ratio {many / few:.2f}")


def fill(journal, numbers):
    events = list(journal.read("first"))
    for id in map("copy-{}".format, numbers):
        summary = Summary(id)
        with journal.claim(id) as owner:
            for event in (event.model_copy(update={"run": id}) for event in events):
                journal.append(event, owner, summary := summary.after(event), durable=False)


def full_journal():
    with scripted(lambda *_: Turn("Done."), SPRAG_MODEL="anthropic:claude-sonnet-5-6") as (folder, environment):

        def cpu(home, *arguments):
            options = {"cwd": folder, "env": environment | {"SPRAG_HOME": str(home)}, "stderr": subprocess.DEVNULL}
            return finished(sys.executable, "-m", "sprag", *arguments, **options).cpu_seconds * 1000

        homes = {count: folder.with_name(f"state-{count}") for count in (10, 10_000)}
        for count, home in homes.items():
            cpu(home, "run", "Answer.", "--id", "first")
            fill(SqliteJournal(home / "journal.db"), range(count - 1))
        for arguments in (["runs"], ["show", "first"], ["resume", "first", "Again."]):
            rounds = [[cpu(home, *arguments) for home in homes.values()] for _ in range(ROUNDS)]
            few, many = map(statistics.median, zip(*rounds, strict=True))
            print(f"{arguments[0]}: {few:.0f} ms of CPU with 10 runs, {many:.0f} with 10,000, ratio {many / few:.2f}")


def cacheable():
    prompts = [""]

    def answer(body, size):
        prompts.append(json.dumps(without_cache_marks([body["tools"], body["system"], body["messages"]])))
        return Turn(calls=[use("look_up", text=f"item {len(prompts)}")]) if len(prompts) <= 50 else Turn("Done.")

    with scripted(answer) as (folder, environment):
        subprocess.run(ours("with_sprag", "anthropic"), cwd=folder, env=environment, check=True, capture_output=True)
    shared = sum(len(os.path.commonprefix(pair)) for pair in pairwise(prompts))  # noqa: RUF071
    print(f"cache: {shared / sum(map(len, prompts)):.1%} of {len(prompts) - 1} requests repeats the request before")


if __name__ == "__main__":
    cacheable()
    full_journal()
    long_runs()
