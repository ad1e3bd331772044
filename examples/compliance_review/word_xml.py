"""A DOCX's XML, rewritten so that pandoc reads what a person sees; and a check of what it then read."""

import io
import re
import zipfile
from typing import Any

from lxml import etree

from .report import lowered, raised

_OFFICE = "http://schemas.openxmlformats.org"
_W, _M = f"{{{_OFFICE}/wordprocessingml/2006/main}}", f"{{{_OFFICE}/officeDocument/2006/math}}"
_FALLBACK = f"{{{_OFFICE}/markup-compatibility/2006}}Fallback"
_BODY = "word/document.xml"
_BESIDE_THE_BODY = re.compile(r"word/(header|footer|comments)\d*\.xml")
_NOTES = ("word/footnotes.xml", "word/endnotes.xml")
_LARGEST_LOGO = 3 * 914_400  # three inches
_NOT_SHOWN = {
    "a chart or an embedded object": ("{*}chart", "{*}relIds", "{*}OLEObject", f"{_W}altChunk"),
    "a drawing": ("{*}line", "{*}oval", "{*}polyline", "{*}custGeom"),
}


class Document:
    def __init__(self, package: zipfile.ZipFile) -> None:
        self._package, names = package, package.namelist()
        self._parts = {name: etree.fromstring(package.read(name)) for name in (_BODY, *_NOTES) if name in names}
        styles = etree.fromstring(package.read("word/styles.xml")) if "word/styles.xml" in names else []
        self._styles = {style.get(f"{_W}styleId"): style for style in styles}
        self._problems: list[str] = []
        for name in sorted(filter(_BESIDE_THE_BODY.fullmatch, names)):
            self._add_to_the_body(etree.fromstring(package.read(name)))
        for root in self._parts.values():
            self._mend(root)

    def saved(self) -> bytes:
        with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
            for name in self._package.namelist():
                is_mended = name in self._parts
                copy.writestr(name, etree.tostring(self._parts[name]) if is_mended else self._package.read(name))
        return file.getvalue()

    def missed(self, text: str, pictures: int) -> str:
        """What is in the document, and not in the text and the pictures that were read from it."""
        body, read = self._parts[_BODY], "".join(text.split())
        problems = [what for what, tags in _NOT_SHOWN.items() if any(True for _ in body.iter(*tags))]
        shapes = [shape for shape in body.iter("{*}wsp") if shape.find("{*}txbx") is None]
        problems += ["a drawing"] if len(shapes) > 1 else []
        problems += ["a picture"] if sum(1 for _ in body.iter("{*}blip", "{*}imagedata")) > pictures else []
        for run in body.iter(f"{_W}r", f"{_M}r"):
            fonts = run.find(f"{_W}rPr/{_W}rFonts")
            is_a_symbol = fonts is not None and re.search("Symbol|Wingdings", fonts.get(f"{_W}ascii", ""))
            words = "".join("".join(part.text or "" for part in run.findall(f"{_W}t")).split())
            numbers = re.findall(r"\d+", "".join(part.text or "" for part in run.iter(f"{_M}t")), re.ASCII)
            for part in [] if is_a_symbol else [words, *numbers]:
                if not any(form in read for form in (part, raised(part), lowered(part))):
                    problems.append(f"“{part[:80]}”")
        return ", ".join(list(dict.fromkeys([*self._problems, *problems]))[:5])

    def _add_to_the_body(self, part: Any) -> None:
        """Pandoc passes over headers, footers and comments."""
        etree.strip_elements(part, _FALLBACK)
        _lift_text_boxes(part)
        for graphic in list(part.iter(f"{_W}drawing", f"{_W}pict", f"{_W}object")):
            is_large = any(int(extent.get("cx")) > _LARGEST_LOGO for extent in graphic.iter("{*}extent"))
            if is_large and graphic.find(".//{*}blip") is not None:
                self._problems.append("a large picture in a header or footer")
            graphic.clear()
        for comment in part.iter(f"{_W}comment"):
            comment.find(f".//{_W}p").append(_run(" [a reviewer's comment]"))
        etree.strip_tags(part, f"{_W}comment")
        self._parts[_BODY].find(f"{_W}body").extend(part)

    def _mend(self, root: Any) -> None:
        etree.strip_elements(root, _FALLBACK, f"{_W}moveFrom")
        for equation in root.iter(f"{_M}oMath"):
            etree.strip_elements(equation, f"{_W}del")
            etree.strip_tags(equation, f"{_W}ins")
        etree.strip_tags(root, f"{_W}fldSimple", f"{_W}smartTag", f"{_W}customXml")
        _lift_text_boxes(root)
        for space in root.iter(f"{_W}ptab", f"{_W}cr"):
            space.tag = f"{_W}br"
        for choice in list(root.iter(f"{_W}ddList")):
            chosen = int(_value(choice.find(f"{_W}result")) or 0)
            for entry in choice.findall(f"{_W}listEntry")[chosen : chosen + 1]:
                next(choice.iterancestors(f"{_W}r")).addprevious(_run(_value(entry)))
        for symbol in root.iter(f"{_W}sym"):
            if symbol.get(f"{_W}font") != "Symbol":
                self._problems.append(f"a symbol in the font {symbol.get(f'{_W}font')}")
        for run in list(root.iter(f"{_W}r", f"{_M}r")):
            self._make_plain(run)

    def _make_plain(self, run: Any) -> None:
        """Drop a hidden run, and mark one that is struck out or off the line in the one way that pandoc knows."""
        is_struck = self._is_on(run, "strike") or self._is_on(run, "dstrike")
        rise = float(re.match(r"-?[\d.]*", self._setting(run, "position") or "")[0] or 0)
        if self._is_on(run, "vanish") or (is_struck and run.tag == f"{_M}r"):
            run.getparent().remove(run)
        elif run.tag == f"{_W}r" and (is_struck or abs(rise) >= 2):
            if run.find(f"{_W}rPr") is None:
                run.insert(0, etree.Element(f"{_W}rPr"))
            shift = ("vertAlign", "superscript" if rise > 0 else "subscript")
            name, value = ("strike", "true") if is_struck else shift
            etree.strip_elements(run, f"{_W}{name}")
            etree.SubElement(run.find(f"{_W}rPr"), f"{_W}{name}", {f"{_W}val": value})

    def _is_on(self, run: Any, name: str) -> bool:
        return self._setting(run, name) not in (None, "0", "false", "off")

    def _setting(self, run: Any, name: str) -> str | None:
        """From the run itself, else from its style, else from its paragraph's."""
        holders, paragraph = [run], next(run.iterancestors(f"{_W}p"), run)
        for named in (run.find(f"{_W}rPr/{_W}rStyle"), paragraph.find(f"{_W}pPr/{_W}pStyle")):
            while named is not None and (style := self._styles.get(_value(named))) not in (None, *holders):
                holders.append(style)
                named = style.find(f"{_W}basedOn")
        found = (holder.find(f"{_W}rPr/{_W}{name}") for holder in holders)
        return next((_value(setting) for setting in found if setting is not None), None)


def _value(element: Any) -> str:
    return "" if element is None else str(element.get(f"{_W}val", ""))


def _run(text: str) -> Any:
    run = etree.Element(f"{_W}r")
    etree.SubElement(run, f"{_W}t").text = text
    return run


def _lift_text_boxes(root: Any) -> None:
    for box in list(root.iter(f"{_W}txbxContent")):
        for block in reversed(box):
            next(box.iterancestors(f"{_W}p")).addnext(block)
