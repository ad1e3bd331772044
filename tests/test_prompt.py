"""What the model reads is interface. `UPDATE_SNAPSHOTS=1` accepts a change."""

import importlib
import json
import os
import pkgutil
import re

from support import ROOT

from sprag import Agent


def matches_snapshot(name, text):
    path = ROOT / "tests" / "snapshots" / name
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text)
    return path.read_text() == text


def test_sprags_own_part_of_a_request_is_under_8000_bytes(model, server, workspace):
    server.script("Done.")
    Agent(model, workspace=workspace).run_sync("Go.")
    assert len(server.bodies[0]) < 8000


def test_the_prompt_and_the_tools(server, workspace):
    server.script("Done.")
    Agent("anthropic:m", workspace=workspace).run_sync("Go.")
    assert matches_snapshot(
        "request.json",
        re.sub(
            r"Date: [\d-]+\\nPlatform: [^,]+", "Date and platform", json.dumps(server.requests[0], indent=1)
        ).replace(str(workspace), "/project")
        + "\n",
    )


def test_what_the_layers_say():
    names = [
        found.name for found in pkgutil.iter_modules(importlib.import_module("sprag.layers").__path__, "sprag.layers.")
    ]
    others = ["core.steps", "checks.layer", "checks.hook", "checks.people", "checks.claude.hooks", "workspace.boundary"]
    others += [
        "core.run",
        "layers.mcp.on_demand",
        "checks.aftermath",
        "workspace.denials",
        "workspace.tracker",
        "workspace.untracked",
        "workspace.commands",
        "tools.files",
        "tools.shell",
        "checks.permits",
        "checks.approval",
        "workspace.git_settings",
        "workspace.proxy",
    ]
    texts = [
        f"{module}.{name}\n{value}\n"
        for module in [*(f"sprag.{name}" for name in others), *names]
        for name, value in vars(importlib.import_module(module)).items()
        if name.isupper() and name[0] != "_" and isinstance(value, str) and ". " in f"{value} "
    ]
    assert matches_snapshot("layers.txt", "\n".join(texts))
