"""An editor's prompt as a message: its words, and the files and pictures that go with them."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from acp import schema

from sprag.core.messages import Part
from sprag.core.protocols import Journal
from sprag.errors import UsageError
from sprag.media import BadFile, attached_file, attachment
from sprag.workspace.boundary import holds_secrets

NO_WORDS = "See what I have attached."


def as_message(journal: Journal, blocks: Sequence[Any]) -> tuple[str, list[Part]]:
    words, parts = [], []
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                words.append(block.text)
            case schema.ImageContentBlock():
                parts.append(attachment(journal, "a pasted image", _decoded(block.data)))
            case schema.ResourceContentBlock():
                path = _path_of(block.uri)
                words.append(f" {path or block.uri} ")
                # A folder, or a file that can't be shown, is only named.
                with suppress(BadFile):
                    parts += [attached_file(journal, path)] if path else []
            case schema.EmbeddedResourceContentBlock(resource=resource):
                path = _path_of(resource.uri)
                if path and holds_secrets(path.resolve()):
                    raise BadFile(f"{path} holds secrets, so it is not sent to a model.")
                is_text = isinstance(resource, schema.TextResourceContents)
                data = resource.text.encode(errors="replace") if is_text else _decoded(resource.blob)
                words.append(f" {path or resource.uri} ")
                parts.append(attachment(journal, unquote(resource.uri).removeprefix("file://"), data))
            case _:
                raise UsageError(f"Sprag takes text, files and images, but not {block.type}.")
    return "".join(words).strip() or (NO_WORDS if parts else ""), parts


def _path_of(uri: str) -> Path | None:
    address = urlsplit(uri)
    return Path(unquote(address.path)) if address.scheme == "file" else None


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise BadFile("A file in the message is not valid base64.") from None
