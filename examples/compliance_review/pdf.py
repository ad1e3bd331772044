"""A PDF's text, with what is raised, lowered or struck out; and the pages that must be seen as well as read."""

import ctypes
import io
import math
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, groupby
from typing import NamedTuple

import pypdfium2
from pypdfium2 import raw

from sprag import UsageError

from .report import Picture, Report, lowered, raised, struck_out

MAX_PAGES = 1000
_LONGEST_COVER_TEXT = 600
_LARGEST_LOGO = 0.25  # of a cover page
_MARGIN = 0.13  # of a page's height, at its top and bottom
_SEGMENTS_OF_A_BOX, _FEWEST_SHAPES = 10, 2
_pdfium = threading.Lock()  # It can't be used from two threads.
Box = tuple[float, float, float, float]


class _Letter(NamedTuple):
    """`along` and `up` place the start of its baseline, in the direction in which it is written."""

    char: str
    along: float
    up: float
    size: float
    is_struck: bool


def read(data: bytes) -> Report:
    texts, pictures = [], []
    with _pdfium, closing(pypdfium2.PdfDocument(data)) as document:
        if len(document) > MAX_PAGES:
            raise UsageError(f"This PDF has over {MAX_PAGES:,} pages. Split it.")
        for index, page in enumerate(document):
            rules, graphics = _graphics(page)
            text = "".join(_pieces(_letters(page, rules))).strip()
            is_garbled = any(char == "\ufffd" or unicodedata.category(char) == "Co" for char in text)
            is_more_than_text = is_garbled or _has_annotations(page)
            if graphics or is_more_than_text:
                is_a_cover = index == 0 and len(document) > 1 and 0 < len(text) < _LONGEST_COVER_TEXT
                is_decoration = not is_more_than_text and _are_logos(graphics, page, is_a_cover)
                pictures.append(Picture(f"page {index + 1}", index, is_decoration))
            texts.append(f"{text}\n\n")
    return Report("".join(texts).rstrip(), [0, *accumulate(map(len, texts[:-1]))], pictures)


def image_of_page(data: bytes, index: int) -> bytes:
    with _pdfium, closing(pypdfium2.PdfDocument(data)) as document:
        document.init_forms()
        page = document[index]
        page.render(scale=2000 / max(page.get_size())).to_pil().save(image := io.BytesIO(), "PNG")
    return image.getvalue()


def _graphics(page: pypdfium2.PdfPage) -> tuple[list[Box], list[Box]]:
    """The page's thin level lines; and its images and drawings, which are more than lines and boxes."""
    rules, images, shapes = [], [], []
    for item in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]):
        box, container = item.get_bounds(), item
        while container := container.container:
            box = container.get_matrix().on_rect(*box)
        if item.type == raw.FPDF_PAGEOBJ_IMAGE:
            images.append(box)
        elif box[3] - box[1] < 3 < box[2] - box[0]:
            rules.append(box)
        elif (segments := raw.FPDFPath_CountSegments(item)) > _SEGMENTS_OF_A_BOX:
            shapes += [box] * (segments // _SEGMENTS_OF_A_BOX)
    return rules, images + (shapes if len(shapes) >= _FEWEST_SHAPES else [])


def _are_logos(boxes: list[Box], page: pypdfium2.PdfPage, is_a_cover: bool) -> bool:
    left, bottom, right, top = page.get_bbox()
    margin = (top - bottom) * _MARGIN
    inner = {box for box in boxes if box[1] < top - margin and box[3] > bottom + margin}
    area = sum((box[2] - box[0]) * (box[3] - box[1]) for box in inner)
    return not inner or (is_a_cover and area < (right - left) * (top - bottom) * _LARGEST_LOGO)


def _has_annotations(page: pypdfium2.PdfPage) -> bool:
    """Whether it has notes, stamps or the fields of a form, whose words are not in the page's text."""
    kinds = set()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        kinds.add(raw.FPDFAnnot_GetSubtype(annotation := raw.FPDFPage_GetAnnot(page, index)))
        raw.FPDFPage_CloseAnnot(annotation)
    return bool(kinds - {raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP})


def _letters(page: pypdfium2.PdfPage, rules: list[Box]) -> Iterator[_Letter]:
    text, x, y, matrix = page.get_textpage(), ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX()
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        char = "-" if raw.FPDFText_IsHyphen(text, index) == 1 else chr(min(code, 0x10FFFF))
        if char.isspace():
            yield _Letter(char, 0, 0, 0, False)
            continue
        raw.FPDFText_GetCharOrigin(text, index, x, y)
        raw.FPDFText_GetMatrix(text, index, matrix)
        size = raw.FPDFText_GetFontSize(text, index) * math.hypot(matrix.c, matrix.d)
        angle = math.atan2(matrix.b, matrix.a)
        along = x.value * math.cos(angle) + y.value * math.sin(angle)
        up = y.value * math.cos(angle) - x.value * math.sin(angle)
        is_struck = any(
            left < x.value + size / 5 < right and 0.18 * size < (low + high) / 2 - y.value < 0.5 * size
            for left, low, right, high in rules
        )
        is_unknown = unicodedata.category(char) in ("Cc", "Cs") or raw.FPDFText_HasUnicodeMapError(text, index) == 1
        yield _Letter("\ufffd" if is_unknown else char, along, up, size, is_struck)


def _pieces(letters: Iterator[_Letter]) -> Iterator[str]:
    for (is_struck, shift), run in groupby(_placed(letters), key=lambda placed: placed[1:]):
        text = "".join(char for char, *_ in run)
        text = raised(text) if shift > 0 else lowered(text) if shift < 0 else text
        yield struck_out(text) if is_struck else text


def _placed(letters: Iterator[_Letter]) -> Iterator[tuple[str, bool, int]]:
    """Each character, whether it is struck out, and whether it is above (1) or below (-1) the line."""
    on_the_line = previous = None
    gap = ""
    for letter in letters:
        if letter.char.isspace():
            gap += letter.char
            continue
        shift = 0
        if on_the_line and previous:
            rise = (letter.up - on_the_line.up) / (on_the_line.size or 1)
            is_close = 0 <= letter.along - previous.along < 1.2 * on_the_line.size
            is_small = letter.size < 0.9 * on_the_line.size
            if is_close and 0.08 < abs(rise) < 0.75 and (is_small or (letter.char.isdigit() and not gap)):
                shift = 1 if rise > 0 else -1
            if not shift and abs(rise) >= 0.75:
                yield "\n", False, 0
            elif gap and not shift:
                yield " ", previous.is_struck and letter.is_struck, 0
        yield letter.char, letter.is_struck, shift
        on_the_line, previous, gap = on_the_line if shift else letter, letter, ""
