"""Reading an uploaded report, of whichever kind."""

import io
import zipfile
from pathlib import PurePath

from sprag import UsageError

from . import pdf, word
from .report import Picture, Report

MAX_UPLOAD = 25_000_000
MAX_TEXT = 1_000_000
MAX_PICTURES = 1000


def extract(name: str, data: bytes) -> Report:
    kind = PurePath(name).suffix.lower()
    if kind not in _READERS:
        raise UsageError(f"{name} is not a PDF, a DOCX or a text file (.txt or .md).")
    try:
        report = _READERS[kind](data) if data else Report("")
    except UsageError:
        raise
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except Exception as error:
        raise UsageError(
            f"{name} can't be read: it is damaged, protected by a password, or not a {kind} file."
        ) from error
    if not (report.text.strip() or report.pictures):
        raise UsageError(f"{name}: {report.warning}" if report.warning else f"{name} is empty: no text, no picture.")
    if len(report.text) > MAX_TEXT or len(report.pictures) > MAX_PICTURES:
        raise UsageError(f"{name} has over {MAX_TEXT:,} characters or {MAX_PICTURES} pictures. Split it.")
    return report


def image_of(picture: Picture, data: bytes) -> bytes:
    if isinstance(picture.source, int):
        return pdf.image_of_page(data, picture.source)
    return zipfile.ZipFile(io.BytesIO(data)).read(picture.source)


def _text(data: bytes) -> Report:
    return Report("\n".join(data.decode("utf-8-sig").replace("\0", "").splitlines()).strip())


_READERS = {".pdf": pdf.read, ".docx": word.read, ".txt": _text, ".md": _text}
