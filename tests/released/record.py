"""Makes `VERSION.tar.gz`: a project and its SPRAG_HOME, as a release of Sprag writes them.

Run it with that release installed, once for each release: `python tests/released/record.py 0.1.0`.
"""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing, suppress
from pathlib import Path

from sprag import Agent, RunWaiting
from sprag.project import Options, load_agent
from sprag.server import Service
from sprag.testing import ScriptedModel, call

TOP = Path("/tmp/sprag-released")
PROJECT = TOP / "project"


def start_project():
    shutil.rmtree(TOP, ignore_errors=True)
    PROJECT.mkdir(parents=True)
    os.chdir(PROJECT)
    os.environ.update(SPRAG_HOME=str(TOP / "state"), HOME=str(TOP / "home"), PATH="/usr/bin:/bin")
    Path("AGENTS.md").write_text("# Deliveries\n\n")
    Path("app.py").write_text("x = 1\n")
    Path("notes.txt").write_text("Bring the map.\n")
    Path("sprag.toml").write_text('[[hooks]]\nname = "no-todo"\non = "after_edit"\nrun = \'! grep TODO "$@"\'\n')
    for command in (["init", "--template=", "-b", "main"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run(["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com", *command], check=True)


def learn_a_rule():
    model = ScriptedModel(
        call("run_bash", command="echo 'x = 2' > app.py"),
        call("write_file", path="route.py", content="import legacy\n"),
        "Done.",
    )
    load_agent(model=model).run_sync("Write route.py.", id="mistake")
    rule = ["--id", "no-legacy", "--rule", "Use routes_v2.", "--adds", "legacy", "--files", "*.py"]
    for command in (["learn", "mistake", *rule, "--allow", "import routes_v2", "--yes"], ["undo", "mistake"]):
        subprocess.run([sys.executable, "-m", "sprag", *command], check=True)


def reproduce_the_mistake():
    from sprag.journal import open_journal
    from sprag.project import Project
    from sprag.ratchet.ablate import Ablator
    from sprag.ratchet.trials import Purse, Runner

    model = ScriptedModel(*[call("write_file", path="route.py", content="import legacy\n")] * 2)
    project, journal = Project.find(), open_journal()
    runner = Runner(open_journal(TOP / "trials.db"), Purse(1))
    asyncio.run(Ablator(project, journal, runner, trials=1).ablate(project.rules[0], model))


async def serve_a_run():
    model = ScriptedModel(call("write_file", path="served.txt", content="From a copy.\n"), "Done.")
    service = Service(Agent(model, workspace=PROJECT), queue="released")
    app = service.app()
    async with app.router.lifespan_context(app):
        run = await service.submit("Write served.txt.", key="served")
        while service.summary(run.id).status != "completed":
            await asyncio.sleep(0.1)


def leave_a_subagent_waiting():
    model = ScriptedModel(
        call("run_bash", command="echo 'x = 3 # TODO' > app.py; rm notes.txt; mkdir pkg; ln -s ../app.py pkg/link"),
        call("run_bash", command="echo 'import legacy' > new.py"),
        call("delegate", task="Add a rule."),
        call("write_file", path="child.txt", content="From the child.\n"),
        call("write_file", path="pkg/AGENTS.md", content="Be brief.\n"),
    )
    with suppress(RunWaiting):
        load_agent(options=Options(max_steps=20), model=model).run_sync("Tidy up.", id="waiting")


def pack(version):
    with closing(sqlite3.connect(TOP / "state/journal.db")) as journal:
        journal.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with tarfile.open(Path(__file__).with_name(f"{version}.tar.gz"), "w:gz") as archive:
        for name in ("project", "state"):
            archive.add(TOP / name, name)


if __name__ == "__main__":
    start_project()
    learn_a_rule()
    reproduce_the_mistake()
    asyncio.run(serve_a_run())
    leave_a_subagent_waiting()
    pack(sys.argv[1])
