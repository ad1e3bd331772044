"""The examples in the docs are run."""

import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
from PIL import Image
from support import ROOT
from support.server import use

from sprag import default_layers
from sprag.cli import cli
from sprag.layers.planning import PLAN
from sprag.project import Project
from sprag.project.settings import RuleTable, Settings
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
    answer = json.dumps({"text": "Sorry.", "refund_cents": 2500})
    server.otherwise = lambda body: answer if "refund_cents" in json.dumps(body) else "A scripted answer."
    Image.new("RGB", (200, 100)).save("receipt.pdf")
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def sprag_commands(code):
    lines = [shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()]
    return [words[1:] for words in lines if words[:1] == ["sprag"]]


def careless_model(then):
    """Scripted: it makes the mistakes that the docs learn from, for as many steps as they undo."""
    draft = {"step": 1, "id": "drafted", "incident": "Legacy.", "rule": "Use routes_v2.", "adds": "legacy_route_math"}

    def step(body):
        if not body.get("tools"):
            return json.dumps(draft) if body.get("system") else "OK"
        number = sum(message["role"] == "assistant" for message in body["messages"])
        if number < 13 and PLAN not in json.dumps(body):
            return use("write_file", path=f"step{number}.py", content="import legacy_route_math\nprint(1)\n")
        return then

    return step


@pytest.mark.parametrize("code", [block for block in blocks("sh") if sprag_commands(block.values[0])])
def test_each_shell_example_runs(code, sprag, server, repository, git):
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    waits = "--approve" in code
    server.otherwise = careless_model(use("run_bash", command="git push") if waits else "Done.")
    if "sprag run " not in code:
        sprag("run", "Work.")
    for words in sprag_commands(code):
        if words[0] in ("serve", "worker", "copy-journal") or "--agent" in words:
            # These need a cluster or another agent, or never end. Their own tests run them.
            cli.commands[words[0]].make_context(words[0], words[1:])
        else:
            done = sprag(*words, *(["--yes"] if words[0] == "learn" else []))
            assert done.returncode == (4 if waits else 0), (words, done.stderr)


def test_the_request_to_the_api_queues_a_run(serve, server):
    [code] = [block.values[0] for block in blocks("sh") if block.values[0].startswith("curl")]
    server.script("Done.")
    served = serve()
    answer = subprocess.run(["bash", "-c", code.replace("localhost:8765", served.url)], capture_output=True, check=True)
    assert served.until(json.loads(answer.stdout)["id"], "completed")["output"] == "Done."


@pytest.mark.parametrize("code", blocks("json"))
def test_each_json_example_is_valid(code, workspace, sprag):
    if '"guard"' in code:
        (workspace / "AGENTS.md").write_text("- Never use legacy_route_math.\n" * 12)
        (workspace / "drafts.json").write_text(code)
        assert json.loads(sprag("adopt", "--drafts", "drafts.json", "--yes", "--json").stdout)["saved"]
        return
    (workspace / ".mcp.json").write_text(code)
    assert len(Project.find().mcp.servers) == len(json.loads(code)["mcpServers"])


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
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text()):
            headings = re.findall("^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], page
