"""A real model does a task through the command, over each protocol. `make test-live` starts it."""

import json
import os
import secrets

import pytest
from support.server import PROTOCOLS

pytestmark = pytest.mark.live
LOCAL = {name: os.environ.get(name) for name in ("OLLAMA_HOST", "SPRAG_MODEL")}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_real_model_reads_a_file_and_reports_what_it_holds(protocol, sprag, workspace):
    host, model = LOCAL["OLLAMA_HOST"], LOCAL["SPRAG_MODEL"].partition(":")[2]
    addresses = {"OLLAMA_HOST": host, "ANTHROPIC_BASE_URL": f"http://{host}", "OPENAI_BASE_URL": f"http://{host}/v1"}
    code = str(1000 + secrets.randbelow(9000))
    (workspace / "door.txt").write_text(f"The door code is {code}.\n")

    # The model is small and sampled, so it gets several short tries. It can't know the code without a call.
    for _ in range(6):
        task = "Read the file door.txt and tell me the door code."
        done = sprag("run", task, "--model", f"{protocol}:{model}", "--max-steps", "3", env=addresses, timeout=900)
        if done.returncode == 0 and code in done.stdout:
            break

    assert (done.returncode, code in done.stdout) == (0, True), done.stderr
    run = json.loads(sprag("show", "last", "--json").stdout)
    assert any(event["type"] == "call_finished" for event in run["events"])
    assert run["usage"]["input_tokens"] > 0
