"""Turning a file's bytes into a part of a message. An image or a PDF is decoded, shrunk and stored once.

What is stored has been decoded whole, so no provider is sent a damaged or misnamed file.
"""

import hashlib
import io
import math
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from sprag.core.messages import Media, Message, Note, Part, Results, Text, ToolResult, without_reasoning
from sprag.core.protocols import Journal
from sprag.core.run import Run
from sprag.core.runner import MAX_MESSAGE, checked_message
from sprag.errors import ToolError, UsageError
from sprag.util.text import Secrets, as_text, clean, counted
from sprag.workspace.boundary import holds_secrets

if TYPE_CHECKING:
    from PIL.Image import Image

Content = str | Sequence[str | Path | Part]
LARGEST_FILE = 100_000_000
MOST_PAGES = 20
_LONGEST_SIDE, _MOST_PIXELS = 2000, 80_000_000
# Some providers take 5 MB of base64 for an image, and 32 MB for a whole request.
_LARGEST_IMAGE, _LARGEST_PDF = 3_500_000, 10_000_000
_TOKENS_A_PAGE = 3000
_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*", re.DOTALL)
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-")
PDF = "application/pdf"
ATTACHED = '\n\n<attached name="{name}">\n{text}\n</attached>'
_pdfium = threading.Lock()  # It can't be used from two threads.


class BadFile(ToolError, UsageError):
    """A file that can't be shown to a model."""


def is_media(start: bytes) -> bool:
    return bool(_IMAGE.match(start) or _PDF.match(start))


def attachment(journal: Journal, name: str, data: bytes) -> Part:
    """A file of any kind, for a message from the user."""
    if is_media(data):
        media = stored(journal, name, data, pages=100)
        return replace(media, text=f"\n{media.text}")
    if b"\0" in data:
        raise BadFile(f"{name} is neither text, an image nor a PDF.")
    if len(data) > MAX_MESSAGE:
        raise BadFile(f"{name} is over {MAX_MESSAGE:,} bytes. Name the file in your message instead.")
    text = as_text(data).replace("\r\n", "\n").rstrip("\n")
    return Text(ATTACHED.format(name=clean(name), text=Secrets().mask(text)))


def attached_file(journal: Journal, path: Path, name: str = "") -> Part:
    try:
        if not path.is_file():
            raise BadFile(f"{name or path} can't be attached, because it is not a file.")
        if holds_secrets(path.resolve()):
            raise BadFile(f"{name or path} holds secrets, so it is not sent to a model.")
        with path.open("rb") as file:
            return attachment(journal, name or str(path), file.read(LARGEST_FILE + 1))
    except OSError as error:
        raise BadFile(f"Can't read {path}: {error.strerror}.") from None


def stored(journal: Journal, name: str, data: bytes, *, first_page: int = 1, pages: int = MOST_PAGES) -> Media:
    """Put an image, or some pages of a PDF, in the journal, or raise `BadFile`."""
    if len(data) > LARGEST_FILE:
        raise BadFile(f"{name} is over the limit of {LARGEST_FILE:,} bytes.")
    try:
        if _PDF.match(data):
            content, what, tokens = _pages(data, first_page, pages)
            media_type = PDF
        else:
            content, media_type, what, tokens = _picture(data)
    except BadFile:
        raise
    except Exception as error:  # Decoders raise errors of every kind.
        reason = re.sub(r" <_io\..*", "", str(error))
        what = "needs a password" if "password" in reason else "is damaged, or no image or PDF that can be read"
        raise BadFile(f"{name} {what}: {reason}") from None
    journal.store({(blob := hashlib.sha256(content).hexdigest()): content})
    return Media(clean(f"[{name}: {what}]"), media_type, blob, len(content), tokens)


def _picture(data: bytes) -> tuple[bytes, str, str, int]:
    from PIL import Image, ImageOps

    with warnings.catch_warnings(action="ignore"):
        source = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"])
    if source.width * source.height > _MOST_PIXELS:
        raise ValueError(f"it has over {_MOST_PIXELS:,} pixels")
    image = ImageOps.exif_transpose(source)
    what = f"an image of {image.width}x{image.height}"
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda level: level / 256)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if max(image.size) > _LONGEST_SIDE:
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        what += f", shown at {image.width}x{image.height}"
    tokens = math.ceil(image.width / 28) * math.ceil(image.height / 28)
    if source.format not in ("JPEG", "MPO") and len(content := _saved(image, "PNG")) <= _LARGEST_IMAGE:
        return content, "image/png", what, tokens
    return _saved(image.convert("RGB"), "JPEG"), "image/jpeg", what, tokens


def _saved(image: "Image", format: str) -> bytes:
    image.save(file := io.BytesIO(), format, quality=85, compress_level=3)
    return file.getvalue()


def _pages(data: bytes, first: int, most: int) -> tuple[bytes, str, int]:
    import pypdfium2

    with _pdfium, closing(pypdfium2.PdfDocument(data)) as source:
        total = len(source)
        if first > total:
            raise BadFile(f"The PDF has only {counted(total, 'page')}.")
        wanted, content = list(range(first - 1, min(first - 1 + most, total))), data
        if has_a_form := source.get_formtype() != pypdfium2.raw.FORMTYPE_NONE:
            source.init_forms()
        for index in wanted:
            with closing(source[index]) as page:
                if has_a_form:  # What is filled in becomes part of the page, where every reader finds it.
                    pypdfium2.raw.FPDFPage_Flatten(page, pypdfium2.raw.FLAT_NORMALDISPLAY)
        is_whole = len(wanted) == total and not has_a_form and pypdfium2.raw.FPDF_GetSecurityHandlerRevision(source) < 0
        while not is_whole or len(content) > _LARGEST_PDF:
            with closing(pypdfium2.PdfDocument.new()) as part:
                part.import_pages(source, wanted)
                part.save(file := io.BytesIO())
            if len(content := file.getvalue()) <= _LARGEST_PDF:
                break
            if not (wanted := wanted[: len(wanted) // 2]):
                raise BadFile(f"Page {first} of the PDF alone is over {_LARGEST_PDF:,} bytes.")
    what = f"a PDF of {counted(total, 'page')}"
    what += f", of which only {first} to {wanted[-1] + 1} are here" if len(wanted) < total else ""
    return content, what, _TOKENS_A_PAGE * len(wanted)


def text_of_pages(pdf: bytes) -> str:
    import pypdfium2

    with _pdfium, closing(pypdfium2.PdfDocument(pdf)) as document:
        return clean("\n\n".join(page.get_textpage().get_text_bounded().replace("\r\n", "\n") for page in document))


def pictures_of_pages(pdf: bytes) -> list[bytes]:
    """Each page as a JPEG, for a model that takes no PDF."""
    import pypdfium2

    with _pdfium, closing(pypdfium2.PdfDocument(pdf)) as document:
        return [
            _saved(page.render(scale=1400 / max(page.get_size())).to_pil().convert("RGB"), "JPEG") for page in document
        ]


def read_content(journal: Journal, content: Content) -> tuple[str, tuple[Part, ...]]:
    """A message's own words, and what is attached to it."""
    if not isinstance(content, list | tuple):
        return checked_message(cast(str, content)), ()
    parts = [attached_file(journal, it) if isinstance(it, Path) else it for it in content]
    if odd := [part for part in parts if not isinstance(part, str | Part)]:
        raise UsageError(f"A message is made of texts and paths, and this has a {type(odd[0]).__name__}.")
    words = "\n".join(part for part in parts if isinstance(part, str))
    return checked_message(words), tuple(part for part in parts if not isinstance(part, str))


def with_stand_ins(messages: Sequence[Message], stand_in: Callable[[Media], Part]) -> list[Message]:
    """The messages with what `stand_in` gives for each file in turn, and so without their reasoning."""

    def parts(content: Note | ToolResult) -> str | tuple[Part, ...]:
        return (
            tuple(stand_in(it) if isinstance(it, Media) else it for it in content.parts)
            if content.media
            else content.content
        )

    replaced: list[Message] = []
    for message in without_reasoning(messages):
        if isinstance(message, Results):
            message = Results(tuple((call, replace(it, content=parts(it))) for call, it in message.answers))
        elif isinstance(message, Note):
            message = replace(message, content=parts(message))
        replaced.append(message)
    return replaced


def file_result(run: Run, name: str, data: bytes) -> ToolResult:
    """What a tool returns to show the model an image or a PDF."""
    return ToolResult((Text(""), stored(run.journal, name, data)))
