"""`init` keeps a hook only if it passes today, fails on a planted fault and changes no file."""

import json
import shutil
import tomllib

import pytest
from support import needed, tree
from support.sharing import read, write

from sprag.project import Project, load_agent
from sprag.project.scaffold import initialise
from sprag.testing import ScriptedModel, call

TYPES = "! grep -rq 'not a number' src"


def init(**options):
    said = "\n".join(initialise(Project.find(), **options))
    return {hook.name: hook.run for hook in Project.find().settings.hooks}, said


def test_a_project_whose_ruff_fixes_gets_a_hook_that_does_not(workspace):
    write(workspace, {"pyproject.toml": "[tool.ruff]\nfix = true\n", "a.py": "x = 1\n"})
    assert "ruff" in init()[0]["lint"]
    steps = [
        call("edit_file", path="a.py", old="x = 1", new="import os\nx = 1"),
        call("edit_file", path="a.py", old="1", new="os.sep"),
    ]
    load_agent(model=(model := ScriptedModel(*steps, "Done."))).run_sync("Go.")
    assert (read(workspace, "a.py"), ["F401" in it.text for it in model.results]) == (
        ["import os\nx = os.sep\n"],
        [True, False],
    )


def test_the_projects_own_scripts_are_proved_on_a_copy(workspace):
    needed(shutil.which("npm"), "npm is not installed")
    scripts = {
        "lint": "sed -i 's/  / /' src/*; grep -rq planted src && exit 1 || true",
        "typecheck": "true",
        "build": TYPES,
        "test": "echo x >> notes",
    }
    write(workspace, {"package.json": json.dumps({"scripts": scripts}), "src/App.tsx": "export {}\n", "notes": ""})
    before = tree(workspace)
    hooks, said = init()
    assert hooks == {"build": "CI=1 npm run --silent build"}
    assert [
        reason
        for reason in ("lint`: it rewrites", "typecheck`: it still passes", "test`: it changes notes")
        if reason not in said
    ] == []
    assert {name: it for name, it in tree(workspace).items() if name not in ("AGENTS.md", "sprag.toml")} == before


def test_run_again_it_offers_the_hooks_that_now_work(workspace):
    write(workspace, {"tsconfig.json": "{}", "src/App.tsx": "export {}\n"})
    (workspace / "sprag.toml").write_bytes(b"\xef\xbb\xbf# Mine.\r\n[limits]\r\nmax_steps = 7")
    assert init()[0] == {}
    write(workspace, {"node_modules/.bin/tsc": f"#!/bin/sh\n{TYPES}"})
    (workspace / "node_modules/.bin/tsc").chmod(0o755)
    hooks, said = init()
    assert (hooks, 'Can add the hook "types"' in said, "sprag init --yes" in said) == ({}, True, True)
    assert [list(init(agrees=lambda question: True)[0]) for _ in range(2)] == [["types"], ["types"]]
    written = (workspace / "sprag.toml").read_bytes()
    assert (written.count(b"\n"), tomllib.loads(written.decode("utf-8-sig"))["limits"]) == (
        written.count(b"\r\n"),
        {"max_steps": 7},
    )


@pytest.mark.parametrize(("build", "wrapper"), [("pom.xml", "mvnw"), ("build.gradle.kts", "gradlew")])
def test_maven_and_gradle_go_through_the_projects_wrapper(workspace, build, wrapper):
    write(
        workspace,
        {build: "x", "src/test/java/ATest.java": "class ATest {}", wrapper: "#!/bin/sh\n! grep -rq 'not code' src"},
    )
    (workspace / wrapper).chmod(0o755)
    assert init()[0]["tests"].startswith(f"./{wrapper} ")


def test_a_script_that_says_it_fixes_is_not_even_tried(workspace):
    scripts = {"lint": "npm run lint:js", "lint:js": "oxlint --fix --deny-warnings"}
    write(workspace, {"package.json": json.dumps({"scripts": scripts})})
    assert "lint" not in init()[1]
