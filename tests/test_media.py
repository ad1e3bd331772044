"""Images and PDFs, through the real SDKs."""

import base64
import io
import json
import re
import sqlite3
import sys

import pytest
from PIL import Image
from support import ROOT
from support.pictures import image, pdf
from support.server import Raw, Turn, extends, use

from sprag import Agent, McpServer, ModelError, UsageError
from sprag.journal import SqliteJournal
from sprag.layers.attachments import Attachments
from sprag.media import stored, text_of_pages
from sprag.models import connect
from sprag.testing import call

REFUSAL = Raw(400, {"error": {"message": "Could not process image"}})


def files_in(body):
    """The kind of each file in a request."""
    starts = re.findall(r'[",](iVBORw0KGg|/9j/|JVBERi)', json.dumps(body))
    return [{"i": "png", "/": "jpeg", "J": "pdf"}[start[0]] for start in starts]


def shown(data, **options):
    part = stored(journal := SqliteJournal(), "x", data, **options)
    return part, journal.load([part.blob])[part.blob]


def test_files_in_the_task_and_in_results_reach_each_protocol_and_are_stored_once(model, server, workspace, tmp_path):
    (workspace / "shot.jpg").write_bytes(image())
    (workspace / "a.pdf").write_bytes(pdf("Total: 42"))
    server.script([use("read_file", path="shot.jpg"), use("read_file", path="a.pdf")], "Seen.", "Again.")
    Agent(model, workspace=workspace).run_sync(["Look.", workspace / "shot.jpg"], id="r")
    Agent(model, workspace=workspace).resume_sync("r", "Once more.")
    is_ollama = model.startswith("ollama")
    assert [files_in(request) for request in server.requests[:2]] == [
        ["png"],
        ["png", "png", "jpeg" if is_ollama else "pdf"],
    ]
    assert (extends(server.bodies[2], server.bodies[1]), "Total: 42" in server.last) == (True, is_ollama)
    results = [it for it in server.requests[1].get("messages", ()) if it["role"] == "tool"]
    assert all(isinstance(it["content"], str) for it in results)
    with sqlite3.connect(tmp_path / "state/journal.db") as db:
        assert db.execute("SELECT count(*) FROM blobs").fetchone() == (2,)
        assert "iVBOR" not in str(db.execute("SELECT data FROM events").fetchall())


@pytest.mark.parametrize(
    ("data", "media_type", "size"),
    [
        (image((6000, 3000)), "image/png", (2000, 1000)),
        (
            image((40, 20), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0"),
            "image/jpeg",
            (20, 40),
        ),
        (image(format="JPEG", mode="CMYK"), "image/jpeg", (64, 48)),
        (image(format="GIF"), "image/png", (64, 48)),
        (image(format="WEBP"), "image/png", (64, 48)),
        (image(format="BMP"), "image/png", (64, 48)),
    ],
    ids=["large", "rotated", "cmyk", "gif", "webp", "bmp"],
)
def test_an_image_is_decoded_turned_and_shrunk(data, media_type, size):
    part, content = shown(data)
    assert (part.media_type, Image.open(io.BytesIO(content)).size) == (media_type, size)


def test_sixteen_bits_keep_their_shade():
    assert Image.open(io.BytesIO(shown(image(mode="I;16", colour=0x8000))[1])).getpixel((0, 0)) == (128, 128, 128)


def test_a_long_pdf_is_read_some_pages_at_a_time():
    part, content = shown(pdf(*(f"Page {n}" for n in range(1, 51))), first_page=21)
    assert ("only 21 to 40" in part.text, text_of_pages(content).split()[1::2]) == (True, list(map(str, range(21, 41))))


@pytest.mark.parametrize(
    "data",
    [image((500, 500))[:200], b"%PDF-1.7 nonsense", image((10_000, 10_000), mode="1", colour=0)],
    ids=["cut", "pdf", "bomb"],
)
def test_a_damaged_file_is_an_error_and_is_never_sent(play, workspace, data):
    (workspace / "bad.png").write_bytes(data)
    [result] = play(call("read_file", path="bad.png")).results
    assert (result.is_error, result.media, "bad.png is damaged" in result.text) == (True, [], True)
    with pytest.raises(UsageError, match="damaged"):
        Agent("anthropic:m").run_sync(["Look.", workspace / "bad.png"])


def test_a_page_that_is_named_like_an_image_is_text(play, workspace):
    (workspace / "a.png").write_text("<html>Not found</html>")
    assert play(call("read_file", path="a.png")).results[0].text == "1\t<html>Not found</html>"


def test_a_file_that_the_provider_refuses_gives_way_to_words(model, server, workspace):
    (workspace / "good.png").write_bytes(image())
    (workspace / "a.pdf").write_bytes(pdf("Total: 42"))
    steps = [Turn(calls=[use("read_file", path=name)], thinking="Hm.") for name in ("good.png", "a.pdf")]
    server.script(*steps, REFUSAL, Turn(calls=[use("run_bash", command="true")], thinking="Hm."), "Done.")
    Agent(model, workspace=workspace).run_sync("Look.")
    assert (files_in(server.requests[-1]), "provider refused" in server.last, "Total: 42" in server.last) == (
        ["png"],
        True,
        True,
    )


def test_an_error_with_another_cause_costs_no_picture(server, workspace):
    (workspace / "a.png").write_bytes(image())
    server.script(*[Raw(400, {"error": {"message": "Unknown field"}})] * 2, "Done.")
    with pytest.raises(ModelError, match="Unknown field"):
        Agent("anthropic:m").run_sync(["Look.", workspace / "a.png"], id="r")
    Agent("anthropic:m").resume_sync("r")
    assert files_in(server.requests[-1]) == ["png"]


def test_old_pictures_go_before_a_request_gets_too_large(server, workspace):
    (workspace / "a.png").write_bytes(image())
    server.script(*(Turn(calls=[use("read_file", path="a.png")], thinking="Hm.") for _ in range(9)), "Done.")
    Agent("anthropic:m", workspace=workspace, layers=[Attachments(most=4)]).run_sync("Look.")
    assert [len(files_in(request)) for request in server.requests] == [0, 1, 2, 3, 4, 3, 4, 3, 4, 3]


@pytest.mark.parametrize(("data", "files"), [(image(), ["png"]), (b"<svg/>", [])], ids=["good", "bad"])
def test_an_mcp_tools_image(server, data, files):
    server.script(use("mcp__t__picture", data=base64.b64encode(data).decode()), "Done.")
    Agent("anthropic:m", mcp=[McpServer("t", sys.executable, [str(ROOT / "tests/support/mcp_server.py")])]).run_sync(
        "Go."
    )
    assert (files_in(server.requests[1]["messages"][-1]), "not shown" in server.last) == (files, not files)


def test_pruning_a_transcript_deletes_the_pictures_that_no_other_run_has(sprag, server, workspace, tmp_path):
    (workspace / "a.png").write_bytes(image())
    server.script("Done.")
    sprag("run", "Look.", "--attach", "a.png")
    [blob] = (journal := SqliteJournal()).media_of(journal.runs()[0].id)
    sprag("prune", "--older-than", "0", "--transcripts", "--yes")
    assert journal.missing([blob]) == {blob}


def test_a_pdf_that_would_fill_the_window_goes_as_text(server, workspace):
    (workspace / "a.pdf").write_bytes(pdf(*(f"Page {n}" for n in range(1, 101))))
    server.script("Done.")
    Agent(connect("anthropic:m", context_window=100_000)).run_sync(["Read.", workspace / "a.pdf"])
    assert (files_in(server.requests[0]), "Page 100" in server.last) == ([], True)


def test_a_request_that_is_too_large_for_its_picture_goes_without_it(server, workspace):
    (workspace / "a.png").write_bytes(image())
    server.otherwise = lambda body: Raw(413, {"error": {"message": "Too large"}}) if files_in(body) else "Done."
    assert Agent("anthropic:m").run_sync(["Look.", workspace / "a.png"]).output == "Done."


def test_long_attached_texts_never_fill_the_window(server, workspace):
    server.window, server.otherwise = 20_000, "Seen."
    agent = Agent(connect("anthropic:m", context_window=20_000), workspace=workspace)
    (workspace / "big.log").write_text("START " + "line\n" * 200_000 + "END")
    agent.run_sync(["Why?", workspace / "big.log"], id="r")
    assert [word in server.last for word in ("START", "END", "The whole is in")] == [True] * 3
    for _ in range(5):
        assert agent.resume_sync("r", ["And now?", workspace / "big.log"]).output == "Seen."


def test_what_is_filled_into_a_form_is_on_the_page():
    widget = "/Type /Annot /Subtype /Widget /FT /Tx /T (name) /V (Ada Lovelace) /F 4 /Rect [20 20 200 50]"
    widget += " /DA (/Helv 12 Tf 0 g)"
    objects = [
        "/Type /Catalog /Pages 2 0 R /AcroForm << /Fields [4 0 R] /NeedAppearances true >>",
        "/Type /Pages /Kids [3 0 R] /Count 1",
    ]
    objects += ["/Type /Page /Parent 2 0 R /MediaBox [0 0 300 100] /Annots [4 0 R]", widget]
    body = "".join(f"{number} 0 obj << {text} >> endobj\n" for number, text in enumerate(objects, start=1))
    assert "Ada Lovelace" in text_of_pages(shown(f"%PDF-1.4\n{body}trailer << /Root 1 0 R >>".encode())[1])
