"""What a PDF's page holds besides its text, and whether that can say something that the text doesn't."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import pypdfium2
from pypdfium2 import raw

Box = tuple[float, float, float, float]
Point = tuple[float, float]
_THIN, _A_LETTER = 3, 9  # points
_LARGEST_LOGO = 0.12  # of a cover page
_MARGIN = 0.13  # of a page's height, at its top and bottom


@dataclass
class Graphics:
    """`lines` are level or upright. `pictures` are images and drawings, each with what it is recognised by."""

    lines: list[tuple[Point, Point]] = field(default_factory=list)
    pictures: dict[Box, object] = field(default_factory=dict)

    @classmethod
    def of(cls, page: pypdfium2.PdfPage) -> "Graphics":
        found, texts, fills = cls(), list[Box](), list[Box]()
        for item in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH, raw.FPDF_PAGEOBJ_TEXT]):
            box, matrix, container = item.get_bounds(), item.get_matrix(), item
            while container := container.container:
                box, matrix = container.get_matrix().on_rect(*box), matrix.multiply(container.get_matrix())
            width, height = box[2] - box[0], box[3] - box[1]
            if item.type == raw.FPDF_PAGEOBJ_TEXT:
                texts.append(box)
            elif item.type == raw.FPDF_PAGEOBJ_IMAGE:
                found.pictures[box] = hash(bytes(item.get_data())), round(width), round(height)
            elif not found._take_lines(item, matrix) and max(width, height) > _A_LETTER:
                found.pictures[box] = box
            elif min(width, height) > _THIN and max(width, height) > _A_LETTER and (colour := _fill_of(item)):
                if any(_holds(box, text, wholly=False) for text in texts):  # It is painted over words.
                    found.pictures[box] = box
                fills += [box] if colour != (255, 255, 255) else []
        # A coloured box with no words in it may be a bar of a chart.
        bars = [box for box in fills if not any(_holds(box, text, wholly=True) for text in texts)]
        found.pictures |= {box: box for box in bars if len(bars) > 1}
        return found

    def _take_lines(self, path: pypdfium2.PdfObject, matrix: pypdfium2.PdfMatrix) -> bool:
        """Whether the path has only level and upright lines."""
        is_plain = True
        for (_, start), (kind, end) in pairwise(_points(path, matrix)):
            if kind == raw.FPDF_SEGMENT_LINETO and min(abs(end[0] - start[0]), abs(end[1] - start[1])) < 1:
                self.lines.append((start, end))
            elif kind != raw.FPDF_SEGMENT_MOVETO:
                is_plain = False
        return is_plain


def are_logos(boxes: list[Box], page: Box, *, on_a_cover: bool) -> bool:
    width, height = page[2] - page[0], page[3] - page[1]

    def is_in_a_corner(box: Box) -> bool:
        is_in_a_margin = box[1] > page[3] - height * _MARGIN or box[3] < page[1] + height * _MARGIN
        return is_in_a_margin and box[2] - box[0] < width / 3

    inner = [box for box in boxes if not is_in_a_corner(box)]
    area = sum((box[2] - box[0]) * (box[3] - box[1]) for box in inner)
    return not inner or (on_a_cover and area < width * height * _LARGEST_LOGO)


def has_annotations(page: pypdfium2.PdfPage) -> bool:
    """Whether it has notes, stamps or the fields of a form, whose words are not in the page's text."""
    kinds = set()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        kinds.add(raw.FPDFAnnot_GetSubtype(annotation := raw.FPDFPage_GetAnnot(page, index)))
        raw.FPDFPage_CloseAnnot(annotation)
    return bool(kinds - {raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP})


def _points(path: pypdfium2.PdfObject, matrix: pypdfium2.PdfMatrix) -> Iterator[tuple[int, Point]]:
    x, y = ctypes.c_float(), ctypes.c_float()
    for index in range(raw.FPDFPath_CountSegments(path)):
        raw.FPDFPathSegment_GetPoint(segment := raw.FPDFPath_GetPathSegment(path, index), x, y)
        yield raw.FPDFPathSegment_GetType(segment), matrix.on_point(x.value, y.value)


def _fill_of(path: pypdfium2.PdfObject) -> tuple[int, ...] | None:
    mode, colour = ctypes.c_int(), [ctypes.c_uint() for _ in "rgba"]
    raw.FPDFPath_GetDrawMode(path, mode, ctypes.c_int())
    raw.FPDFPageObj_GetFillColor(path, *colour)
    return tuple(part.value for part in colour[:3]) if mode.value else None


def _holds(box: Box, text: Box, *, wholly: bool) -> bool:
    is_level = box[1] < (text[1] + text[3]) / 2 < box[3]
    if wholly:
        return is_level and box[0] < (text[0] + text[2]) / 2 < box[2]
    return is_level and min(box[2], text[2]) - max(box[0], text[0]) > _THIN
