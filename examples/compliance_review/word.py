"""A DOCX, through pandoc, which reads its equations, superscripts, deletions, symbols and tables."""

import io
import json
import re
import subprocess
import zipfile
from dataclasses import replace
from typing import Any

from lxml import etree

from sprag import UsageError

from .report import Picture, Report, lowered, raised, struck_out

_MAX_UNPACKED = 200_000_000
_LONGEST_COVER_TEXT = 600
_LARGEST_LOGO = 6  # square inches
_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_FALLBACK = "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback"
_BODY = "word/document.xml"
_NOT_SHOWN = re.compile(r"^word/(charts|diagrams|embeddings)/|\.(emf|wmf)$|/afchunk", re.IGNORECASE)
_SIMPLE_FRACTION = re.compile(r"(?<![\d.])\\frac\{([\d.]+)\}\{([\d.]+)\}(?![\d^])")


def read(data: bytes) -> Report:
    package = zipfile.ZipFile(io.BytesIO(data))
    if sum(part.file_size for part in package.infolist()) > _MAX_UNPACKED:
        raise UsageError(f"This document unpacks to over {_MAX_UNPACKED:,} bytes.")
    body = _as_it_looks(package)
    writer = _Writer()
    text = "\n".join(filter(None, [writer.blocks(_converted(package, body)), *writer.notes]))
    problems = []
    if any(map(_NOT_SHOWN.search, package.namelist())):
        problems.append("It has charts, diagrams or embedded objects, which can't be read. Upload it as a PDF.")
    if lost := _lost(body, text):
        problems.append(f"Some of its text could not be read, such as “{lost[:80]}”. Upload it as a PDF.")
    return Report(text, pictures=writer.pictures, warning=" ".join(problems))


def _as_it_looks(package: zipfile.ZipFile) -> Any:
    """The body, without what pandoc would read though it is hidden, and with what it would pass over."""
    root = etree.fromstring(package.read(_BODY))
    body = root.find(f"{_W}body")
    for name in sorted(filter(re.compile(r"word/(header|footer)\d*\.xml").fullmatch, package.namelist())):
        margin = etree.fromstring(package.read(name))
        for graphic in list(margin.iter(f"{_W}drawing", f"{_W}pict")):
            graphic.clear()
        body.extend(margin)
    etree.strip_elements(root, _FALLBACK)
    etree.strip_tags(root, f"{_W}fldSimple", f"{_W}smartTag", f"{_W}customXml")
    for box in list(root.iter(f"{_W}txbxContent")):
        for block in reversed(box):
            next(box.iterancestors(f"{_W}p")).addnext(block)
    for style in root.findall(f".//{_W}r/{_W}rPr"):
        hidden, position = style.find(f"{_W}vanish"), style.find(f"{_W}position")
        if hidden is not None and hidden.get(f"{_W}val") not in ("0", "false"):
            style.getparent().clear()
        elif position is not None and abs(rise := int(position.get(f"{_W}val"))) > 3:
            etree.SubElement(style, f"{_W}vertAlign", {f"{_W}val": "superscript" if rise > 0 else "subscript"})
        for double in style.findall(f"{_W}dstrike"):
            double.tag = f"{_W}strike"
    return root


def _converted(package: zipfile.ZipFile, body: Any) -> list[Any]:
    with zipfile.ZipFile(mended := io.BytesIO(), "w") as copy:
        for name in package.namelist():
            copy.writestr(name, etree.tostring(body) if name == _BODY else package.read(name))
    command = ["pandoc", "--from=docx", "--to=json", "--sandbox"]
    try:
        done = subprocess.run(command, input=mended.getvalue(), capture_output=True, check=True, timeout=120)
    except FileNotFoundError:
        raise UsageError("Reading a DOCX needs pandoc. Install that, or upload the report as a PDF.") from None
    document = json.loads(done.stdout)
    # Pandoc takes the title, the author and the abstract out of the body.
    return [*document["meta"].values(), *document["blocks"]]


def _lost(body: Any, text: str) -> str:
    """A run of text that is in the document and not in what was read, if there is one."""
    read = "".join(text.split())
    for run in body.iter(f"{_W}r"):
        fonts = run.find(f"{_W}rPr/{_W}rFonts")
        is_a_symbol = fonts is not None and re.search("Symbol|Wingdings", fonts.get(f"{_W}ascii", ""))
        for part in [] if is_a_symbol or run.getparent().tag == f"{_W}moveFrom" else run.findall(f"{_W}t"):
            words = "".join((part.text or "").split())
            if not any(form in read for form in (words, raised(words), lowered(words))):
                return str(part.text)
    return ""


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
                    self.pictures[-1] = replace(self.pictures[-1], is_decoration=False)
                return f"{line}\n"
            case "Superscript" | "Subscript" | "Strikeout":
                return {"Superscript": raised, "Subscript": lowered, "Strikeout": struck_out}[node["t"]](
                    self.text(content)
                )
            case "Math":
                return " " + _SIMPLE_FRACTION.sub(r"\1/\2", content[1]) + " "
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
        lines = [" | ".join(self._cell(cell) for cell in cells) for _, cells in rows]
        return "\n".join([self.text(caption).strip(), *lines])

    def _cell(self, cell: Any) -> str:
        *_, columns, blocks = cell
        shown = len(self.pictures)
        texts = [(block["t"], self.text(block).strip().replace("\n", "; ")) for block in blocks]
        self.pictures[shown:] = [replace(picture, is_decoration=False) for picture in self.pictures[shown:]]
        return " ".join(f"({text})" if kind == "Table" else text for kind, text in texts) + " |" * (columns - 1)

    def _picture(self, size: dict[str, str], path: str) -> str:
        width, height = (float(size.get(side, "99in").removesuffix("in")) for side in ("width", "height"))
        is_a_logo = not self.pictures and self._written < _LONGEST_COVER_TEXT and width * height < _LARGEST_LOGO
        self.pictures.append(Picture(f"picture {len(self.pictures) + 1}", f"word/{path}", is_a_logo))
        return f" [{self.pictures[-1].name}] "
