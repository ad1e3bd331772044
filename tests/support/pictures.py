import io

from PIL import Image


def image(size=(64, 48), format="PNG", colour="teal", mode="RGB", **options):
    Image.new(mode, size, colour).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def pdf(*pages):
    """A PDF with one line of text on each page."""
    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def table(**entries):
        return DictionaryObject(
            {NameObject(f"/{k}"): NameObject(v) if isinstance(v, str) else v for k, v in entries.items()}
        )

    writer = PdfWriter()
    for text in pages:
        page, content = writer.add_blank_page(300, 200), DecodedStreamObject()
        content.set_data(f"BT /F 14 Tf 20 100 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = table(
            Font=table(F=table(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica"))
        )
        page.replace_contents(content)
    writer.write(file := io.BytesIO())
    return file.getvalue()
