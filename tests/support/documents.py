"""Word documents, written as the XML that Word itself writes."""

import io
import zipfile

from support.pictures import image

_OFFICE = "http://schemas.openxmlformats.org"
_NAMESPACES = (
    f'xmlns:w="{_OFFICE}/wordprocessingml/2006/main" xmlns:m="{_OFFICE}/officeDocument/2006/math" '
    f'xmlns:r="{_OFFICE}/officeDocument/2006/relationships" xmlns:a="{_OFFICE}/drawingml/2006/main" '
    f'xmlns:wp="{_OFFICE}/drawingml/2006/wordprocessingDrawing" xmlns:pic="{_OFFICE}/drawingml/2006/picture" '
    f'xmlns:mc="{_OFFICE}/markup-compatibility/2006" xmlns:v="urn:schemas-microsoft-com:vml"'
)


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*parts):
    return f"<w:p>{''.join(part if part.startswith('<') else run(part) for part in parts)}</w:p>"


def table(*cells):
    columns = '<w:gridCol w:w="2000"/>' * len(cells)
    row = "".join(f"<w:tc>{cell}</w:tc>" for cell in cells)
    return f"<w:tbl><w:tblPr/><w:tblGrid>{columns}</w:tblGrid><w:tr>{row}</w:tr></w:tbl>"


def math(text):
    return f"<m:r><m:t>{text}</m:t></m:r>"


def drawing(width, height, content='<pic:pic><pic:blipFill><a:blip r:embed="picture"/></pic:blipFill></pic:pic>'):
    """Its size is in centimetres."""
    extent = f'<wp:extent cx="{width * 360000}" cy="{height * 360000}"/><wp:docPr id="1" name="P"/>'
    graphic = f'<a:graphic><a:graphicData uri="{_OFFICE}/drawingml/2006/picture">{content}</a:graphicData></a:graphic>'
    return f"<w:r><w:drawing><wp:inline>{extent}{graphic}</wp:inline></w:drawing></w:r>"


def docx(*blocks, footnote="", header="", styles=""):
    note = f'<w:footnote w:id="1">{paragraph(footnote)}</w:footnote>'
    parts = {
        "footnotes": f"<w:footnotes {_NAMESPACES}>{note}</w:footnotes>",
        "header": f"<w:hdr {_NAMESPACES}>{header}</w:hdr>",
        "styles": f"<w:styles {_NAMESPACES}>{styles}</w:styles>",
    }

    def relations(*links):
        kind = f"{_OFFICE}/officeDocument/2006/relationships"
        each = "".join(f'<Relationship Id="{id}" Type="{kind}/{type}" Target="{to}"/>' for id, type, to in links)
        return f'<Relationships xmlns="{_OFFICE}/package/2006/relationships">{each}</Relationships>'

    word = "application/vnd.openxmlformats-officedocument.wordprocessingml"
    types = '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
    types += '<Default Extension="png" ContentType="image/png"/>'
    types += f'<Override PartName="/word/document.xml" ContentType="{word}.document.main+xml"/>'
    types += "".join(f'<Override PartName="/word/{name}.xml" ContentType="{word}.{name}+xml"/>' for name in parts)
    body = f'{"".join(blocks)}<w:sectPr><w:headerReference w:type="default" r:id="header"/></w:sectPr>'
    links = [("picture", "image", "media/p.png"), *((name, name, f"{name}.xml") for name in parts)]
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as package:
        package.writestr("[Content_Types].xml", f'<Types xmlns="{_OFFICE}/package/2006/content-types">{types}</Types>')
        package.writestr("_rels/.rels", relations(("main", "officeDocument", "word/document.xml")))
        package.writestr("word/document.xml", f"<w:document {_NAMESPACES}><w:body>{body}</w:body></w:document>")
        package.writestr("word/_rels/document.xml.rels", relations(*links))
        package.writestr("word/media/p.png", image((600, 400)))
        for name, content in parts.items():
            package.writestr(f"word/{name}.xml", content)
    return saved.getvalue()
