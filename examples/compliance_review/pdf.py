"""A PDF's text, with what is raised, lowered or struck out; and the pages that must be seen as well as read."""

import ctypes
import io
import math
import threading
import unicodedata
from bisect import bisect
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise

import pypdfium2
from pypdfium2 import raw

from sprag import UsageError

from .pdf_graphics import Graphics, Point, are_logos, has_annotations
from .report import Picture, Report, lowered, raised, struck_out

MAX_PAGES = 1000
_LONGEST_COVER_TEXT = 600
_FEWEST_LINES_OF_A_TABLE = 12
_pdfium = threading.Lock()  # It can't be used from two threads.


@dataclass
class _Letter:
    """`along` and `up` place the start of its baseline, in the direction in which it is written.

    `gap` is the space before it. Its `shift` is 1 above the line, and -1 below it.
    """

    char: str
    along: float
    up: float
    size: float
    gap: str
    shift: int
    is_struck: bool
    is_over_a_bar: bool


def read(data: bytes) -> Report:
    whole, starts, pictures, logos = "", [], [], set[object]()
    with _pdfium, closing(pypdfium2.PdfDocument(data)) as document:
        if len(document) > MAX_PAGES:
            raise UsageError(f"This PDF has over {MAX_PAGES:,} pages. Split it.")
        for index, page in enumerate(document):
            graphics = Graphics.of(page)
            letters = _placed(list(_letters(page, graphics)))
            text = _text(letters)
            is_garbled = any(char == "\ufffd" or unicodedata.category(char) == "Co" for char in text)
            new = [box for box, mark in graphics.pictures.items() if mark not in logos]
            is_a_cover = index == 0 and len(document) > 1 and 0 < len(text) < _LONGEST_COVER_TEXT
            only_logos = are_logos(new, page.get_bbox(), on_a_cover=is_a_cover)
            is_needed = is_garbled or not only_logos or has_annotations(page) or _has_a_fraction(letters)
            if is_needed or new or len(graphics.lines) >= _FEWEST_LINES_OF_A_TABLE:
                pictures.append(Picture(f"page {index + 1}", index, len(whole), is_optional=not is_needed))
            logos.update(graphics.pictures.values() if only_logos else ())
            starts.append(len(whole))
            whole += f"{text}\n\n"
    return Report(whole.rstrip(), starts, pictures)


def image_of_page(data: bytes, index: int) -> bytes:
    with _pdfium, closing(pypdfium2.PdfDocument(data)) as document:
        document.init_forms()
        page = document[index]
        page.render(scale=2000 / max(page.get_size())).to_pil().save(image := io.BytesIO(), "PNG")
    return image.getvalue()


def _turned(point: Point, angle: float) -> Point:
    x, y = point
    return x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)


def _letters(page: pypdfium2.PdfPage, graphics: Graphics) -> Iterator[_Letter]:
    @cache
    def level_lines(angle: float) -> list[tuple[float, float, float]]:
        """The height, start and end of each line that runs along text at this angle."""
        ends = (sorted(_turned(point, angle) for point in line) for line in graphics.lines)
        return sorted((left[1], left[0], right[0]) for left, right in ends if right[0] - left[0] > 3)

    text, x, y, matrix, gap = page.get_textpage(), ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX(), ""
    for index in range(text.count_chars()):
        char = "-" if raw.FPDFText_IsHyphen(text, index) == 1 else chr(raw.FPDFText_GetUnicode(text, index))
        if char.isspace():
            gap = " "
            continue
        raw.FPDFText_GetCharOrigin(text, index, x, y)
        raw.FPDFText_GetMatrix(text, index, matrix)
        size = raw.FPDFText_GetFontSize(text, index) * math.hypot(matrix.c, matrix.d) or 1
        angle = round(math.atan2(matrix.b, matrix.a), 4)
        (along, up), lines = _turned((x.value, y.value), angle), level_lines(angle)
        near = lines[bisect(lines, (up - 0.6 * size,)) : bisect(lines, (up + 0.5 * size,))]
        crossing = [(height - up, end - start) for height, start, end in near if start < along + size / 5 < end]
        is_struck = any(height > 0.18 * size for height, _ in crossing)
        is_over_a_bar = any(height < 0 and length < 8 * size for height, length in crossing)
        # A font's own superscript has the size and the baseline of any other digit.
        shift = int(char in "0123456789" and not angle and text.get_charbox(index)[1] - up > 0.2 * size)
        if unicodedata.category(char) == "Cc" or raw.FPDFText_HasUnicodeMapError(text, index) == 1:
            char = "\ufffd"
        yield _Letter(char, along, up, size, gap, shift, is_struck, is_over_a_bar)
        gap = ""


def _placed(letters: list[_Letter]) -> list[_Letter]:
    """Work out which letters are off the line, and where lines and columns end."""
    on_the_line = 0
    for index, letter in enumerate(letters[1:], 1):
        base, distance = letters[on_the_line], letter.along - letters[index - 1].along
        size = max(base.size, letter.size)
        rise = (letter.up - base.up) / size
        is_off = 0 <= distance < 1.2 * size and 0.08 < abs(rise) < 0.75
        if is_off and base.size < 0.9 * letter.size and rise < 0:  # The line began with a note's mark.
            for earlier in reversed(letters[max(0, index - 4) : index]):
                earlier.shift = 1 if earlier.up == base.up else earlier.shift
        elif is_off and (letter.size < 0.9 * base.size or (letter.char.isdigit() and not letter.gap)):
            letter.shift, letter.gap = 1 if rise > 0 else -1, ""
            continue
        elif abs(rise) >= 0.75:
            letter.gap = "\n"
        elif distance > 2.5 * size:
            letter.gap = " | "
        on_the_line = index
    return letters


def _has_a_fraction(letters: list[_Letter]) -> bool:
    """Whether the text goes on just below a letter that has a short line under it."""
    return any(
        top.is_over_a_bar and 0.5 < (top.up - low.up) / top.size < 2 and abs(top.along - low.along) < 4 * top.size
        for top, low in pairwise(letters)
    )


def _text(letters: list[_Letter]) -> str:
    pieces = []
    for (is_struck, shift), run in groupby(letters, key=lambda letter: (letter.is_struck, letter.shift)):
        first, *rest = run
        text = first.char + "".join(letter.gap + letter.char for letter in rest)
        text = raised(text) if shift > 0 else lowered(text) if shift < 0 else text
        pieces += [first.gap, struck_out(text) if is_struck else text]
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace").strip()
