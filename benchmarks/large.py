"""Three steps that are hard in a large project, each as a ratio to the same command run bare.

python benchmarks/large.py [CASE ...]
"""

import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from race import add_rules, commit_all, fill, git, seconds_of

from sprag.project import Project, load_agent
from sprag.testing import ScriptedModel, call


def packages(root):
    """500 packages, each with a .env and an AGENTS.md"""
    for number in range(500):
        (folder := root / f"packages/p{number}").mkdir(parents=True)
        (folder / "AGENTS.md").write_text(f"Package {number} has its own tests.\n")
        (folder / ".env").write_text(f"API_TOKEN=t0ken-{number:04}-abcdefghijklmnop\n")
    (root / ".gitignore").write_text(".env\n")
    commit_all(root)
    return ["echo 1 >> log.txt"] * 4


def sed(root):
    """sed over 10,000 files under 200 rules"""
    kinds = [
        "files = '*.py'\nadds = 'legacy_{}'",
        "files = 'package{}/**'\nadds = 'print[(]'",
        "files = '*.py'\nremoves = 'assert check_{}'",
        "protects = 'generated{}/'",
        "command = '^deploy{} '",
    ]
    add_rules(root, [kind.format(number) for number in range(40) for kind in kinds])
    fill(root, 10_000)
    return [f"find package* -name '*.py' | xargs sed -i s/{swap}/" for swap in ("value/amount", "amount/value")]


def switch(root):
    """git switch with 200 old matches of a guard"""
    add_rules(root, ["files = '*.py'\nadds = 'legacy_'"])
    fill(root, 1000)
    git(root, "switch", "-c", "old")
    for path in sorted(root.glob("package0/*/*.py"))[:200]:
        path.write_text(f"{path.read_text()}import legacy_routes\n")
    git(root, "commit", "-am", "Old ways")
    git(root, "switch", "main")
    return ["git switch -q old", "git switch -q main"]


def measure(case, root):
    commands, times = case(root), []
    bare = statistics.mean(seconds_of(command, shell=True, cwd=root) for command in commands)

    def step(reply):
        return lambda request: times.append(time.perf_counter()) or reply

    calls = [call("run_bash", command=f"{command} # {number}") for number, command in enumerate(["true", *commands])]
    model = ScriptedModel(*map(step, [*calls, "Done."]))
    load_agent(Project.find(root), model=model).run_sync("Work.")
    assert not any(result.is_error for result in model.results), model.results
    first, *steps = (later - earlier for earlier, later in pairwise(times))
    print(
        f"{case.__doc__}: {max(steps):.2f} s for the slowest step, {max(steps) / bare:.1f} times the bare command. "
        f"The first checkpoint takes {first:.1f} s."
    )


if __name__ == "__main__":
    for case in (packages, sed, switch):
        if case.__name__ in (sys.argv[1:] or [case.__name__]):
            with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
                os.environ["SPRAG_HOME"] = f"{folder}/state"
                (root := Path(folder, "project")).mkdir()
                measure(case, root)
