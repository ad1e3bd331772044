"""The text of an uploaded report."""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import docx
import pypdf
from docx.oxml import parse_xml
from docx.oxml.ns import qn

from sprag import UsageError

MAX_UPLOAD = 25_000_000
MAX_TEXT = 1_000_000
MAX_PAGES = 1000
_MAX_UNPACKED = 200_000_000
_FEWEST_CHARACTERS = 20  # a scanned page may still carry a page number as text, or with a picture on it, a stamp
_LONGEST_STAMP = 200
_BESIDE_THE_BODY = re.compile(r"/word/(header|footer|footnotes|endnotes)\d*\.xml")


def extract(name: str, data: bytes) -> tuple[str, str]:
    """The text, and a warning if part of the report has none."""
    kind = PurePath(name).suffix.lower()
    if kind not in _READERS:
        raise UsageError(f"{name} is not a PDF, a DOCX or a text file (.txt or .md).")
    try:
        text, warning = _READERS[kind](data)
    except UsageError:
        raise
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except Exception as error:
        raise UsageError(
            f"{name} can't be read: it is damaged, protected by a password, or not a {kind} file."
        ) from error
    text = "\n".join(text.encode(errors="replace").decode().replace("\0", "").splitlines()).strip()
    if not text:
        raise UsageError(f"{name} holds no text.")
    if len(text) > MAX_TEXT:
        raise UsageError(f"{name} has over {MAX_TEXT:,} characters. Split it.")
    return text, warning


def _pdf(data: bytes) -> tuple[str, str]:
    pages = pypdf.PdfReader(io.BytesIO(data)).pages
    if len(pages) > MAX_PAGES:
        raise UsageError(f"This PDF has over {MAX_PAGES:,} pages. Split it.")
    texts = [page.extract_text() for page in pages]
    fewest = [_LONGEST_STAMP if len(page.images) else _FEWEST_CHARACTERS for page in pages]
    blank = [str(index + 1) for index, text in enumerate(texts) if len(text.strip()) < fewest[index]]
    if len(blank) == len(texts):
        raise UsageError("This PDF has no text: it is probably a scan. Run it through OCR, and upload the result.")
    return "\n\n".join(texts), f"These pages have no text, and can't be reviewed: {', '.join(blank)}." * bool(blank)


def _docx(data: bytes) -> tuple[str, str]:
    if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > _MAX_UNPACKED:
        raise UsageError(f"This document unpacks to over {_MAX_UNPACKED:,} bytes.")
    document = docx.Document(io.BytesIO(data))
    notes = [part for part in document.part.package.parts if _BESIDE_THE_BODY.search(part.partname)]
    lines = [
        line for root in (document.element.body, *(parse_xml(part.blob) for part in notes)) for line in _lines(root)
    ]
    pictures = document.element.xpath("//w:drawing | //w:pict | //w:object")
    return "\n".join(lines), "This report has pictures or embedded objects, which can't be reviewed." * bool(pictures)


def _lines(element: Any) -> Iterator[str]:
    """From the XML itself, since python-docx passes over equations, fields, insertions and text boxes."""
    for child in element:
        if child.tag == qn("w:p"):
            parts = child.iter(qn("w:t"), qn("m:t"), qn("w:tab"), qn("w:br"), qn("w:noBreakHyphen"))
            yield "".join(part.text or ("-" if part.tag == qn("w:noBreakHyphen") else " ") for part in parts)
        elif child.tag == qn("w:tr"):
            yield " | ".join(" ".join(_lines(cell)) for cell in child.iter(qn("w:tc")))
        else:
            yield from _lines(child)


def _text(data: bytes) -> tuple[str, str]:
    return data.decode("utf-8-sig"), ""


_READERS = {".pdf": _pdf, ".docx": _docx, ".txt": _text, ".md": _text}
