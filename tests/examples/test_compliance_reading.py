"""The agent reads what a person reads, in reports and in codes."""

import shutil

import pytest
from support import needed
from support.documents import docx, drawing, math, paragraph, run, table

from examples.compliance_review.documents import extract
from examples.compliance_review.library import Library
from sprag import UsageError

UP = '<w:vertAlign w:val="superscript"/>'
FRACTION = f"<m:oMath><m:f><m:num>{math(3)}</m:num><m:den>{math(2)}</m:den></m:f></m:oMath>"
DELETED = '<w:del w:id="1" w:author="a"><w:r><w:delText>45</w:delText></w:r></w:del>'
BOXED = f"<v:textbox><w:txbxContent>{paragraph('12 kN')}</w:txbxContent></v:textbox>"
BOX = f"<w:r><w:pict><v:shape>{BOXED}</v:shape></w:pict></w:r>"
HIDDEN = '<w:style w:type="character" w:styleId="Hidden"><w:name w:val="H"/><w:rPr><w:vanish/></w:rPr></w:style>'
BELOW = f"<w:tr><w:tc>{paragraph('B2')}</w:tc><w:tc><w:tcPr><w:vMerge/></w:tcPr><w:p/></w:tc></w:tr></w:tbl>"
MERGED = table(paragraph("B1"), f'<w:tcPr><w:vMerge w:val="restart"/></w:tcPr>{paragraph("20")}')
MERGED = MERGED.replace("</w:tbl>", BELOW)


def read(*blocks, **parts):
    needed(shutil.which("pandoc"), "pandoc is not installed")
    return extract("A.DOCX", docx(*blocks, **parts))


@pytest.mark.parametrize(
    ("block", "text"),
    [
        (paragraph("A factor of ", FRACTION), "A factor of 3/2"),
        (paragraph("10", run(3, UP), " and 10", run("-2.5", UP)), "10³ and 10^(-2.5)"),
        (paragraph("10", run(3, '<w:position w:val="8"/>')), "10³"),
        (paragraph("950", '<w:r><w:footnoteReference w:id="1"/></w:r>'), "950 [note 1]\n[note 1] To the rail."),
        (paragraph(run(45, "<w:strike/>"), "25"), "[struck out: 45] 25"),
        (paragraph(run(45, "<w:dstrike/>"), "25"), "[struck out: 45] 25"),
        (paragraph(DELETED, run(46, "<w:vanish/>"), "25"), "25"),
        (paragraph('<w:r><w:sym w:font="Symbol" w:char="F0A3"/></w:r>', "25"), "≤25"),
        (paragraph(run("£", '<w:rFonts w:ascii="Symbol" w:hAnsi="Symbol"/>'), "25"), "≤25"),
        (table(paragraph("Deck"), table(paragraph("Load"), paragraph("2.0")) + paragraph("")), "Deck | (Load | 2.0)"),
        (paragraph("2", f'<w:fldSimple w:instr="REF a">{run(5)}</w:fldSimple>'), "25"),
        (paragraph(run(45, '<w:rStyle w:val="Hidden"/>'), "25", "<w:r><w:cr/></w:r>", "150"), "25 150"),
        (paragraph(f"<m:oMath><w:del>{math(45)}</w:del><w:ins>{math(25)}</w:ins></m:oMath>"), "25"),
        (paragraph(FRACTION.replace("</m:f>", f"</m:f>{math('w')}")), r"\frac{3}{2}w"),
        (MERGED, "B1 | 20\nB2 | 20"),
        (paragraph("Beside", BOX), "Beside\n12 kN"),
    ],
)
def test_a_docx(block, text):
    report = read(block, footnote="To the rail.", styles=HIDDEN)
    assert (report.text, report.warning) == (text, "")


def test_of_a_docxs_pictures_only_a_logo_may_go_unseen():
    cover, margin = [paragraph(drawing(4, 4)), paragraph("Report")], paragraph(drawing(2, 2), "Rev. 3")
    report = read(*cover, paragraph(drawing(4, 4)), header=margin)
    assert ([it.is_optional for it in report.pictures], report.text[-6:], report.warning) == (
        [True, False],
        "Rev. 3",
        "",
    )
    for block in (paragraph(drawing(15, 8)), paragraph("The load is ", drawing(2, 1)), table(paragraph(drawing(2, 1)))):
        assert not read(block).pictures[0].is_optional


def test_text_that_the_converter_passes_over_makes_the_report_partial():
    assert "“5mm”" in read(paragraph("Cover ", f"<w:unheardOf>{run('5 mm')}</w:unheardOf>")).warning


def test_a_pdf(page):
    lines = [
        "A load of 10<sup>3</sup> kN at 950<sup>1</sup>",
        "Cover <s>45</s>25 <u>mm</u>",
        "f<sub>ck</sub> ≤ 10<sup>-2</sup>",
    ]
    cells = "<table border=1><tr><td>Deck</td><td>2.0</td><td>15</td></tr></table>"
    page.set_content(f'{"<br>".join(lines)}{cells}<p style="break-before: page">Second</p>')
    report = extract("a.pdf", page.pdf())
    assert report.text.splitlines()[:4] == [
        "A load of 10³ kN at 950¹",
        "Cover [struck out: 45] 25 mm",
        "f_(ck) ≤ 10⁻²",
        "Deck 2.0 15",
    ]
    assert (report.page_at(0), report.page_at(report.text.index("Second"))) == (1, 2)
    assert [picture for picture in report.pictures if not picture.is_optional] == []


@pytest.mark.parametrize(
    ("html", "is_needed"),
    [
        ("<ul><li>One<li>Two<li>Three</ul>", False),
        ("2<math><mfrac><mn>3</mn><mn>4</mn></mfrac></math>", True),
        ('Bars <svg><rect width="20" height="40"/><rect x="40" width="20" height="90"/></svg>', True),
        ('Line <svg><path d="M0 0L90 60" stroke="red"/></svg>', True),
        (
            'Cover 50 <svg style="position: absolute; left: 40px"><rect width="40" height="20" fill="white"/></svg>',
            True,
        ),
    ],
)
def test_a_pdfs_page_must_be_seen_if_its_text_could_mislead(page, html, is_needed):
    page.set_content(f'<div style="margin-top: 400px">{html}</div>')
    assert any(not picture.is_optional for picture in extract("a.pdf", page.pdf()).pictures) == is_needed


def test_text_is_read_however_it_was_saved_and_bad_files_are_named():
    assert extract("a.TXT", b"\xef\xbb\xbfLoads\r\nDeck\r\n\r\n").text == "Loads\nDeck"
    for name, data, cause in (
        ("a.pdf", b"junk", "damaged"),
        ("a.pdf", b"", "is empty"),
        ("a.docx", b"junk", "damaged"),
        ("a.doc", b"", "not a PDF"),
        ("a.txt", b"\xe9", "UTF-8"),
        ("a.md", b" ", "is empty"),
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


def test_sections_are_found_as_codes_cite_them_and_repeated_numbers_are_told_apart(tmp_path):
    contents = "Section 2.1. Stairs\n\nSection 2.2. Doors\n\n"
    divisions = "DIVISION A\n\nSection 2.1. Aims\n\nBe safe.\n\nDIVISION B\n\nSection 2.1. Stairs\n\nHave a rail.\n\n"
    (tmp_path / "code.txt").write_text(
        f"{contents}{divisions}Section 2.2. Doors\n\nOpen out.\n\n**2.2.1.1. Width**\n\nWide."
    )
    (tmp_path / "cfr.md").write_text("# 9 Animals\n\nAll.\n\n##### § 77.12 Ramps. #####\n\n(a) Gentle.\n")
    library = Library(tmp_path)
    cited = {"§ 77.12(b)(1)": "Ramps", "9 CFR 77.12": "Ramps", "2.2": "Doors", "Article 2.2.1.1.(2)": "Width"}
    cited |= {"b/2.1": "Stairs", "Division A, Section 2.1.": "Aims"}
    assert {citation: library.get(citation).title for citation in cited} == cited
    assert (library.get("2.1"), library.get("9 CFR 99")) == (None, None)
    assert [section.id for section in library.cited("2.1")] == ["A/2.1", "B/2.1"]
