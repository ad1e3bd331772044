"""A DOCX, through pandoc, which reads its equations, superscripts, deletions, symbols and tables."""

import io
import json
import re
import subprocess
import zipfile
from dataclasses import replace
from itertools import count
from typing import Any

from sprag import UsageError

from .report import Picture, Report, lowered, raised, struck_out
from .word_xml import Document

_MAX_UNPACKED = 200_000_000
_LONGEST_COVER_TEXT = 600
_LARGEST_LOGO = 3  # inches
_SIMPLE_FRACTION = re.compile(r"(^|= *)\\frac\{([\d.]+)\}\{([\d.]+)\}$")


def read(data: bytes) -> Report:
    package = zipfile.ZipFile(io.BytesIO(data))
    if sum(part.file_size for part in package.infolist()) > _MAX_UNPACKED:
        raise UsageError(f"This document unpacks to over {_MAX_UNPACKED:,} bytes.")
    document, writer = Document(package), _Writer()
    text = "\n".join(filter(None, [writer.blocks(_converted(document)), *writer.notes]))
    pictures = [replace(picture, position=max(0, text.find(f"[{picture.name}]"))) for picture in writer.pictures]
    missed = document.missed(text, len(pictures))
    return Report(text, pictures=pictures, warning=missed and f"This could not be read: {missed}. Upload it as a PDF.")


def _converted(document: Document) -> list[Any]:
    command = ["pandoc", "--from=docx", "--to=json", "--sandbox"]
    try:
        done = subprocess.run(command, input=document.saved(), capture_output=True, check=True, timeout=120)
    except FileNotFoundError:
        raise UsageError("Reading a DOCX needs pandoc. Install that, or upload the report as a PDF.") from None
    tree = json.loads(done.stdout)
    # Pandoc takes the title, the author and the abstract out of the body.
    return [*tree["meta"].values(), *tree["blocks"]]


class _Writer:
    """Pandoc's tree as plain text, with a table's row on one line."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.pictures: list[Picture] = []
        self._written = 0

    def blocks(self, blocks: list[Any], between: str = "\n") -> str:
        return between.join(filter(None, (self.text(block).strip() for block in blocks)))

    def text(self, node: Any) -> str:
        if isinstance(node, list):
            return "".join(map(self.text, node))
        if not isinstance(node, dict):
            return ""
        content = node.get("c")
        match node["t"]:
            case "Str":
                self._written += len(content)
                return str(content)
            case "Space" | "SoftBreak" | "LineBreak":
                return " "
            case "Code" | "CodeBlock":
                return str(content[1])
            case "Para" | "Plain" | "Header":
                line = re.sub(" +", " ", self.text(content)).strip()
                if (
                    self.pictures
                    and f"[{self.pictures[-1].name}]" in line
                    and re.search(r"\w", re.sub(r"\[.*?\]", "", line))
                ):
                    # In a sentence, a small picture is more likely a formula.
                    self.pictures[-1] = replace(self.pictures[-1], is_optional=False)
                return f"{line}\n"
            case "Superscript" | "Subscript" | "Strikeout":
                return {"Superscript": raised, "Subscript": lowered, "Strikeout": struck_out}[node["t"]](
                    self.text(content)
                )
            case "Math":
                return " " + _SIMPLE_FRACTION.sub(r"\1\2/\3", content[1]) + " "
            case "Note":
                self.notes.append(f"[note {len(self.notes) + 1}] {self.blocks(content, ' ')}")
                return f" [note {len(self.notes)}]"
            case "OrderedList":
                return "\n".join(f"({number}) {self.blocks(it)}" for number, it in enumerate(content[1], content[0][0]))
            case "Table":
                return self._table(*content[1:])
            case "Image":
                return self._picture(dict(content[0][2]), content[2][0])
        return self.text(content)

    def _table(self, caption: Any, columns: Any, head: Any, bodies: Any, foot: Any) -> str:
        rows = [*head[1], *(row for body in bodies for row in (*body[2], *body[3])), *foot[1]]
        grid: list[dict[int, str]] = [{} for _ in rows]
        for number, (_, cells) in enumerate(rows):
            for *_, height, width, blocks in cells:
                first, text = next(at for at in count() if at not in grid[number]), self._cell(blocks)
                for row in grid[number : number + height]:  # A merged cell counts in each of its rows.
                    row |= {first: text} | dict.fromkeys(range(first + 1, first + width), "")
        return "\n".join([self.text(caption).strip(), *(" | ".join(row[at] for at in sorted(row)) for row in grid)])

    def _cell(self, blocks: Any) -> str:
        shown = len(self.pictures)
        texts = [(block["t"], self.text(block).strip().replace("\n", "; ")) for block in blocks]
        self.pictures[shown:] = [replace(picture, is_optional=False) for picture in self.pictures[shown:]]
        return "; ".join(f"({text})" if kind == "Table" else text for kind, text in texts if text)

    def _picture(self, size: dict[str, str], path: str) -> str:
        width, height = (float(size.get(side, "99in").removesuffix("in")) for side in ("width", "height"))
        is_a_logo = not self.pictures and self._written < _LONGEST_COVER_TEXT and max(width, height) < _LARGEST_LOGO
        self.pictures.append(Picture(f"picture {len(self.pictures) + 1}", f"word/{path}", 0, is_a_logo))
        return f" [{self.pictures[-1].name}] "
