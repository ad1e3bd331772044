import csv
import io
import re

import docx
import pypdf
import pytest
from playwright.sync_api import expect
from support import ROOT, picture, wait_until
from support.served import TOKEN
from support.server import Raw, use

from examples.compliance_review.documents import extract
from examples.compliance_review.library import Library
from sprag import UsageError

APP = ROOT / "examples/compliance_review"
REPORT = (APP / "invented_reports/harbour-car-park.txt").read_text()


@pytest.fixture
def start(serve):
    return lambda *args: serve(
        *args, module=["examples.compliance_review"], env={"PYTHONPATH": str(ROOT)}, prefix="/sprag"
    )


def reports(app):
    return app.http.get(f"{app.url}/api/reports").json()["reports"]


def reviewed(app, text=REPORT):
    id = app.http.post(f"{app.url}/api/reports", files={"file": ("=report.txt", text)}).json()["id"]
    return app.http.post(f"{app.url}/api/reports/{id}/review").json()["review"]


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
    expect(page.get_by_role("alert")).to_contain_text("probably a scan")
    page.get_by_role("button", name="Add the invented sample").click()
    page.get_by_label("Upload").set_input_files(tmp_path / "harbour-car-park.pdf")
    expect(page.locator("#name")).to_have_text("harbour-car-park.pdf")
    page.get_by_role("button", name="Run auto-review").click()
    expect(page.locator("#verdict")).to_contain_text("in progress")
    expect(page.locator("#trace")).to_contain_text("search_code")
    expect(page.locator("#verdict")).to_have_text("Reviewed: 3 findings (scripted)")
    page.get_by_text("Section 3.2", exact=True).click()
    expect(page.locator(".finding").first).to_contain_text("45 mm where concrete")
    picture(page, "compliance")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    assert download.value.path().read_text().count("harbour-car-park.pdf") == 3


def test_a_review_killed_midway_resumes_and_duplicates_nothing(start):
    app = start("--scripted")
    review = reviewed(app)
    wait_until(lambda: reports(app)[0]["findings"])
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
    app.http.post(f"{app.url}/api/reports/1/review")
    app.until(review)
    [row] = exported(app)
    assert (row["report"], row["review"], row["recommendation"]) == (
        "'=report.txt",
        "Reviewed: 1 finding.",
        "'=HYPERLINK(1)",
    )
    assert row["quotation"] == "Cover to the top reinforcement is 25 mm"


def test_the_scripted_model_never_passes_a_report_that_it_does_not_know(start):
    app = start("--scripted")
    app.until(reviewed(app, "My own report, with a cover of 5 mm."))
    assert ("INCOMPLETE" in reports(app)[0]["verdict"], "only the sample" in reports(app)[0]["reason"]) == (True, True)


def test_reports_are_read_however_they_were_saved():
    document, saved = docx.Document(), io.BytesIO()
    field = '<w:fldSimple xmlns:w="{}"><w:r><w:t>ads</w:t></w:r></w:fldSimple>'.format(document.element.nsmap["w"])
    document.add_paragraph("Lo")._p.append(docx.oxml.parse_xml(field))
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Deck", "2.0 kPa"), strict=True):
        cell.text = text
    document.save(saved)
    assert extract("A.DOCX", saved.getvalue()) == extract("a.TXT", b"\xef\xbb\xbfLoads\r\nDeck | 2.0 kPa\r\n\r\n")
    for name, data, cause in (
        ("a.pdf", b"junk", "damaged"),
        ("a.doc", b"", "not a PDF"),
        ("a.txt", b"\xe9", "UTF-8"),
        ("a.md", b" ", "no text"),
    ):
        with pytest.raises(UsageError, match=cause):
            extract(name, data)


def test_a_library_loads_from_markdown_and_text(tmp_path):
    (tmp_path / "A.MD").write_bytes(
        b"\xef\xbb\xbf## 1.1: Loads\r\n\r\nFloors carry loads.\r\n### Section R2.3 Wind\r\n"
        b"It blows, but see\r\nSection 9.9 too."
    )
    (tmp_path / "7.4.txt").write_text("Stairs\nRisers are low.")
    library = Library(tmp_path)
    assert library.get("9.9") is None
    assert ([hit[0] for hit in library.search("floor")], library.get("r2.3").title, library.get("7.4").title) == (
        ["1.1"],
        "Wind",
        "Stairs",
    )
