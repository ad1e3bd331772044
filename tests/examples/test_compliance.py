import base64
import csv
import io
import json
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pypdf
import pytest
from playwright.sync_api import expect
from support import ROOT, HeldRequests, picture, wait_until
from support.pictures import image
from support.served import TOKEN
from support.server import Raw, held, use

from examples.compliance_review.store import _MIGRATIONS, Store

APP = ROOT / "examples/compliance_review"
REPORT = (APP / "invented_reports/harbour-car-park.txt").read_text()
CHECKING = [use("read_report"), use("search_code", query="cover")]


@pytest.fixture
def start(serve):
    return lambda *args: serve(
        *args, module=["examples.compliance_review"], env={"PYTHONPATH": str(ROOT)}, prefix="/sprag"
    )


def latest(app):
    return app.http.get(f"{app.url}/api/reports").json()["reports"][0]["reviews"][0]


def reviewed(app, text=REPORT, name="=report.txt"):
    id = app.http.post(f"{app.url}/api/reports", files={"file": (name, text)}).json()["id"]
    return app.http.post(f"{app.url}/api/reports/{id}/review").json()["id"]


def exported(app):
    return list(
        csv.DictReader(io.StringIO(app.http.get(f"{app.url}/api/reports/1/findings.csv").content.decode("utf-8-sig")))
    )


def test_upload_review_and_see_the_findings_in_chromium(page, start, tmp_path):
    page.set_content(f"<pre>{REPORT}</pre>")
    page.pdf(path=tmp_path / "harbour-car-park.pdf")
    (scan := pypdf.PdfWriter()).add_blank_page(200, 200)
    scan.write(tmp_path / "scan.pdf")
    page.goto(f"{start('--scripted').url}/#token={TOKEN}")
    expect(page.get_by_text(re.compile("Scripted mode.*invented"))).to_be_visible()
    page.get_by_label("Upload").set_input_files(tmp_path / "scan.pdf")
    expect(page.get_by_role("alert")).to_contain_text("is empty")
    page.get_by_role("button", name="Add the invented sample").click()
    page.get_by_label("Upload").set_input_files(tmp_path / "harbour-car-park.pdf")
    expect(page.locator("#name")).to_have_text("harbour-car-park.pdf")
    page.get_by_role("button", name="Run auto-review").click()
    page.get_by_text("Section 3.2", exact=True).click()
    expect(page.locator("#trace")).to_contain_text("search_code")
    expect(page.locator("#verdict")).to_have_text("Reviewed: 3 findings (scripted)")
    expect(page.get_by_text("45 mm where concrete")).to_be_visible()
    page.get_by_role("button", name="Show in the report: page 1").first.click()
    expect(page.locator("#text mark.chosen")).to_have_text("Cover to the top reinforcement is 25 mm")
    picture(page, "compliance")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    assert download.value.path().read_text().count("harbour-car-park.pdf") == 3


def test_a_double_click_starts_one_review_and_stopping_it_leaves_the_earlier_one(page, start, server):
    server.script(CHECKING, finding("reinforcement is 25 mm"), "Done.", step := held("Too late."))
    app = start()
    app.until(reviewed(app))
    page.goto(f"{app.url}/#token={TOKEN}")
    page.get_by_role("button", name="report.txt").click()
    page.get_by_role("button", name="Run auto-review").dblclick(delay=150)
    expect(page.locator("#verdict")).to_contain_text("in progress")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#verdict")).to_contain_text("INCOMPLETE")
    step.release()
    expect(page.get_by_label("Review", exact=True).locator("option")).to_have_count(2)
    page.get_by_label("Review", exact=True).select_option(index=1)
    expect(page.locator(".finding")).to_have_count(1)
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    assert download.value.path().read_text().count("Reviewed: 1 finding") == 1


def test_what_is_asked_while_an_answer_is_awaited_is_done_and_the_latest_is_shown(page, start):
    def upload(name, text):
        page.get_by_label("Upload").set_input_files({"name": name, "mimeType": "text/plain", "buffer": text})

    page.goto(f"{start('--scripted').url}/#token={TOKEN}")
    samples = HeldRequests(page, "**/api/samples")
    page.get_by_role("button", name="Add the invented sample").click()
    upload("mine.txt", b"My report.")
    expect(page.locator("#name")).to_have_text("mine.txt")
    upload("blank.txt", b"")
    expect(page.locator("#problem")).to_contain_text("is empty")
    samples.release()
    expect(page.locator("nav button")).to_have_count(4)
    expect(page.locator("#name")).to_have_text("mine.txt")
    expect(page.locator("#problem")).to_contain_text("is empty")


def test_a_slow_answer_neither_takes_the_reader_back_nor_names_another_report(page, start):
    app = start("--scripted")
    app.until(review := reviewed(app, name="first.txt"))
    app.http.post(f"{app.url}/api/reports", files={"file": ("second.txt", "Another report.")})
    page.goto(f"{app.url}/#token={TOKEN}")
    page.get_by_role("button", name="first.txt").click()
    slow = HeldRequests(page, re.compile(r"findings.csv|/review$"))
    page.get_by_role("button", name="Export CSV").click()
    page.get_by_role("button", name="Run auto-review").click()
    page.get_by_role("button", name="second.txt").click()
    expect(page.locator("#name")).to_have_text("second.txt")
    with page.expect_download() as download, page.expect_response("**/review") as started:
        slow.release()
    assert download.value.suggested_filename == f"findings-1-{review}.csv"
    # By the time the page shows a report that was added after the answer, it has acted on that answer.
    assert started.value.json()["id"] != review
    app.http.post(f"{app.url}/api/reports", files={"file": ("third.txt", "One more.")})
    expect(page.get_by_role("button", name="third.txt")).to_be_visible()
    assert page.url.endswith("#2")


def test_the_page_is_drawn_when_each_answer_takes_longer_than_the_wait_for_the_next(page, start):
    app = start("--scripted")
    reviewed(app, name="first.txt")
    page.add_init_script(
        "const ask = fetch; fetch = (...given) => new Promise((go) => setTimeout(go, 2500)).then(() => ask(...given))"
    )
    page.goto(f"{app.url}/#token={TOKEN}")
    page.get_by_role("button", name="first.txt").click()
    expect(page.locator("#name")).to_have_text("first.txt")


def test_resuming_from_two_tabs_at_once_resumes_once(start, server):
    server.script(Raw(400, {}))
    app = start()
    app.until(review := reviewed(app))
    server.otherwise = step = held("Done.")
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(app.http.post, [f"{app.url}/api/reports/1/reviews/{review}/resume"] * 4))
    step.release()
    app.until(review)
    assert [answer.status_code for answer in answers] == [202] * 4
    assert server.last.count("Go on with the review") == 1


def test_a_review_killed_midway_resumes_and_duplicates_nothing(start):
    app = start("--scripted")
    review = reviewed(app)
    wait_until(lambda: "0 findings" not in latest(app)["verdict"])
    app.process.kill()
    app.process.wait()
    app.start()
    app.until(review)
    assert [row["section"] for row in exported(app)] == ["3.2", "2.1", "6.1"]


def finding(quotation, section="3.2", recommendation="=HYPERLINK(1)"):
    return use("record_finding", severity="high", quotation=quotation, section=section, recommendation=recommendation)


def test_bad_findings_are_refused_and_an_early_stop_never_looks_clean(start, server):
    wrong = [finding("Cover is only 25 mm"), finding("reinforcement is 2"), finding("reinforcement is 25 mm", "9.9")]
    server.script(
        "All fine.",
        use("read_report"),
        "All fine.",
        use("search_code", query='cover" OR (*'),
        wrong,
        "Done.",
        Raw(400, {}),
    )
    app = start()
    app.until(review := reviewed(app))
    told = [
        "not read the whole",
        "not consulted the code",
        "3.2 Concrete cover",
        "not a sentence",
        "no section 9.9",
        "would look clean",
    ]
    assert [text for text in told if text not in server.last] == []
    assert [row["review"][:10] for row in exported(app)] == ["INCOMPLETE"]

    server.script(
        [finding("cover to the top reinforcement is 25 mm"), finding("reinforcement is 25 mm, to keep", "§ 3.2")],
        "Done.",
    )
    app.http.post(f"{app.url}/api/reports/1/reviews/{review}/resume")
    app.until(review)
    [row] = exported(app)
    assert (row["report"], row["recommendation"]) == ("'=report.txt", "'=HYPERLINK(1)")
    assert row["review"].startswith("Partly reviewed: 1 finding. A finding was refused and never mended")
    assert row["quotation"] == "Cover to the top reinforcement is 25 mm"


def test_the_scripted_model_never_passes_a_report_that_it_does_not_know(start):
    app = start("--scripted")
    app.until(reviewed(app, "My own report, with a cover of 5 mm."))
    assert ("INCOMPLETE" in latest(app)["verdict"], "only the sample" in latest(app)["reason"]) == (True, True)


def printed(page, *pages):
    page.set_content("".join(f'<div style="break-after: page">{html}</div>' for html in pages))
    return page.pdf()


def picture_tag(width, height):
    return f'<img src="data:image/png;base64,{base64.b64encode(image()).decode()}" width="{width}" height="{height}">'


@pytest.mark.parametrize("sight", ["sees", "refuses images", "can't make it out"])
def test_a_page_with_a_picture_is_seen_or_else_the_review_is_partial(page, start, server, sight):
    footer = "<p>This page was scanned by the records office, and is a true copy of the original.</p>" * 5
    report = printed(page, f"<h1>Report</h1>{picture_tag(200, 200)}", picture_tag(600, 200) + footer)
    steps = [CHECKING, use("declare_no_risk")]
    steps += [use("declare_unreadable", number=2)] if sight == "can't make it out" else []

    def step(body):
        if sight == "refuses images" and "input_image" in json.dumps(body):
            return Raw(400, {"error": {"message": "This model takes no images."}})
        return steps.pop(0) if steps else "Clean."

    server.otherwise = step
    app = start()
    app.until(reviewed(app, report, "a.pdf"))
    assert server.last.count("input_image") == (0 if sight == "refuses images" else 2)
    partial = "Partly reviewed: 0 findings. The model could not see page 2."
    assert exported(app)[0]["review"] == ("Reviewed: the agent found no risk." if sight == "sees" else partial)


def test_a_cover_with_a_logo_is_no_gap_and_a_finding_in_a_picture_is_labelled(page, start, server):
    report = printed(page, f"<h1>Report</h1>{picture_tag(200, 200)}", f"<p>The covers:</p>{picture_tag(600, 400)}")
    in_the_picture = use(
        "record_finding", severity="high", quotation="25 mm", section="3.2", recommendation="More.", picture=2
    )
    server.script(CHECKING, finding("The cover is 25 mm"), in_the_picture, "Done.")
    app = start()
    app.until(reviewed(app, report, "a.pdf"))
    page.goto(f"{app.url}/#token={TOKEN}")
    page.get_by_role("button", name="a.pdf").click()
    expect(page.locator("#verdict")).to_have_text("Reviewed: 1 finding")
    page.get_by_role("button", name="page 2, as the model read it").click()
    expect(page.get_by_alt_text("page 2")).to_have_js_property("naturalHeight", 2000)


def test_a_part_that_compaction_cut_has_not_been_read(start, server):
    overflow = Raw(400, {"error": {"message": "prompt is too long"}})
    server.script(
        [*CHECKING, *(use("read_report", part=part) for part in range(2, 11))], overflow, use("declare_no_risk")
    )
    server.otherwise = "Clean."
    app = start()
    app.until(reviewed(app, " ".join(map(str, range(8000)))))
    assert latest(app)["verdict"].startswith("INCOMPLETE")


def test_the_page_says_when_the_model_fails_or_the_application_restarts(page, start, server):
    server.otherwise = Raw(529, {"error": {"message": "Overloaded."}})
    app = start()
    reviewed(app)
    page.goto(f"{app.url}/#token={TOKEN}")
    page.get_by_role("button", name="report.txt").click()
    expect(page.locator("#verdict")).to_contain_text(re.compile("The model is failing.*Overloaded"))
    app.process.kill()
    expect(page.locator("#connection")).to_contain_text("can't be reached")
    app.options["env"]["SPRAG_TOKEN"] = "another"
    server.otherwise = Raw(402, {"error": {"message": "No credit."}})
    app.start()
    expect(page.locator("#connection")).to_contain_text("new address")
    page.goto(f"{app.url}/#token=another")
    expect(page.locator("#verdict")).to_contain_text(re.compile("INCOMPLETE.*No credit", re.DOTALL))
    expect(page.locator("#connection")).to_be_hidden()


def test_twenty_reports_on_a_phone_are_dated_and_can_be_removed(page, start):
    app = start("--scripted")
    for number in range(20):
        app.http.post(f"{app.url}/api/reports", files={"file": (f"r{number % 19}.txt", f"Report {number}")})
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(f"{app.url}/#token={TOKEN}")
    expect(page.get_by_role("button", name=re.compile(r"r0.txt No. \d+, .*20\d\d"))).to_have_count(2)
    page.goto(f"{app.url}/#2")
    expect(page.locator("#text")).to_have_text("Report 1")
    for shown in (page.locator("[aria-current=true]"), page.locator("#name"), page.locator("#verdict")):
        expect(shown).to_be_in_viewport()
    picture(page, "compliance-phone")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Remove").click()
    expect(page.locator("nav button")).to_have_count(19)


def test_the_first_version_of_the_tables_opens_with_its_reviews(tmp_path):
    with sqlite3.connect(tmp_path / "old.db") as db:
        db.executescript(f"""{_MIGRATIONS[0]} PRAGMA user_version = 1;
            INSERT INTO reports VALUES (1, 'a.PDF', 'Text', '', 'second'), (2, 'b.txt', 'Text', '', NULL);
            INSERT INTO risk_findings VALUES (1, 1, 'first', 'high', 'Text', '3.2', 'Mend it.', 0, 4);""")
    store = Store(tmp_path / "old.db")
    assert [review["id"] for review in store.reviews(1)] == ["second", "first"]
    assert (store.findings("first")[0]["section"], store.report(1).text, store.report(2).warning) == ("3.2", "Text", "")
    assert "Upload it again" in store.report(1).warning


@pytest.mark.parametrize(("second", "verdict"), [("piles is 30 mm", "Reviewed"), ("deck is 25 mm", "Partly reviewed")])
def test_only_a_finding_about_the_same_words_mends_a_refused_one(start, server, second, verdict):
    server.script(CHECKING, finding("Cover to the piles is just 30 mm"), finding(f"Cover to the {second}"), "Done.")
    app = start()
    app.until(reviewed(app, "Cover to the deck is 25 mm. Cover to the piles is 30 mm."))
    assert latest(app)["verdict"] == f"{verdict}: 1 finding"
