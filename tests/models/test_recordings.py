"""Recorded traffic from real servers, replayed through the real SDKs."""

import asyncio
import json
import os
import re
from pathlib import Path

import pytest
from support import ROOT
from support.server import Raw

from sprag import ModelError
from sprag.core.messages import Note, Request
from sprag.models import connect

FOLDER = Path(os.environ.get("RECORDINGS", ROOT.parent / "shared" / "recordings"))
PROTOCOLS = {"anthropic": "anthropic", "openai-chat": "openai-chat", "openai-responses": "openai"}
STOPS = {"max_tokens": "cut_off", "length": "cut_off", "max_output_tokens": "cut_off", "pause_turn": "paused"}
ERRORS = {
    "context": "overflow",
    "too-long": "overflow",
    "orphan": "bad_request",
    "404": "not_found",
    "429": "transient",
    "groq": "transient",
    "error-mid-stream": "bad_request",
    "refusal": "refusal",
}
NO_FINISH_REASON = {"text": "", "tool_calls": [{"id": "0", "name": "llm_version", "input": {}}], "stop": None}


@pytest.mark.skipif(
    not FOLDER.is_dir(), reason="the recordings are other people's data; set RECORDINGS to their folder"
)
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.json")) or [None], ids=lambda path: path and path.stem)
def test_each_recording_gives_its_reply_or_its_error(path, server):
    model = connect(f"{PROTOCOLS[path.parent.name]}:recorded")
    for exchange in json.loads(path.read_text())["exchanges"]:
        server.script(Raw(exchange["status"], exchange["body"], exchange["content_type"]))
        asking = model.reply(Request(model, "", [], [Note("Hello.")]), lambda _: None)
        expect = exchange.get("expect")
        if not expect and "repeated-tool-name" in path.stem:
            expect = NO_FINISH_REASON | {"input_tokens": 57, "output_tokens": 17}
        if not expect or "refusal" in path.stem:
            with pytest.raises(ModelError) as raised:
                asyncio.run(asking)
            assert raised.value.kind == next(kind for word, kind in ERRORS.items() if word in path.stem)
            continue

        reply = asyncio.run(asking)
        assert (reply.text, reply.stop) == (expect["text"], STOPS.get(expect["stop"], "finished"))
        cached = reply.usage.cache_read_tokens + reply.usage.cache_write_tokens if model.protocol == "anthropic" else 0
        assert reply.usage.input_tokens - cached == expect["input_tokens"]
        # Some providers count reasoning only in the total.
        totals = re.findall(r'"total_tokens": ?(\d+)', str(exchange["body"]))
        beyond_input = int(totals[-1]) - expect["input_tokens"] if totals else 0
        assert reply.usage.output_tokens == max(expect["output_tokens"], beyond_input)
        if reply.stop == "cut_off":
            assert [call.problem is not None for call in reply.calls] == [True] * len(expect["tool_calls"])
        else:
            assert [{"id": c.id, "name": c.name, "input": c.input} for c in reply.calls] == expect["tool_calls"]
