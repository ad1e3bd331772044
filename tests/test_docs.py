"""The examples in the docs are run."""

import re
import subprocess
import sys
import tomllib

import pytest
from support import ROOT

from sprag import default_layers
from sprag.cli import cli
from sprag.project.rules import RuleTable
from sprag.project.settings import Settings
from sprag.ratchet.cases import CaseTable

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_each_python_example_runs(code, server):
    if code.startswith("async def loop"):
        assert (ROOT / "src/sprag/core/loop.py").read_text().endswith(code)
        return
    server.otherwise = "A scripted answer."
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("code", blocks("toml"))
def test_each_toml_example_is_valid(code):
    kind = RuleTable if "[guard]" in code else CaseTable if "task =" in code else Settings
    assert kind.model_validate(tomllib.loads(code)).model_fields_set


def test_every_layer_and_command_is_documented_and_every_link_leads_somewhere():
    listed = re.findall(
        r"^\| `(\w+)` \|", (ROOT / "docs/how-it-works.md").read_text().partition("## The layers")[2], re.M
    )
    assert listed == list(dict.fromkeys(layer.name for layer in default_layers()))
    assert [name for name in cli.commands if f"`sprag {name}" not in (ROOT / "docs/commands.md").read_text()] == []
    links = [page.parent / target for page in PAGES for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert [link for link in links if not link.exists()] == []
