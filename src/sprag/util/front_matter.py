"""Reading a Markdown file that may start with YAML, as leniently as other agents do."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sprag.util.paths import read_text
from sprag.util.text import clean

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)(.*)", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"^([\w-]+):(.*(?:\n(?![\w][\w-]*:).*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Document:
    fields: dict[str, Any]
    body: str

    @classmethod
    def read(cls, path: Path) -> Self:
        text = clean(read_text(path))
        if (parts := _FRONT_MATTER.match(text)) is None:
            return cls({}, text.strip())
        return cls({key.lower(): _value(value) for key, value in _FIELD.findall(parts[1])}, parts[2].strip())

    def text(self, key: str) -> str:
        value = self.fields.get(key)
        return "" if value is None else " ".join(str(value).split())

    def items(self, key: str) -> list[str]:
        """A list, whether written as one or with commas."""
        value = self.fields.get(key) or []
        listed = (
            value if isinstance(value, list) else re.findall(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+", str(value).strip("[]"))
        )
        return [str(item).strip("\"' ") for item in listed if str(item).strip()]


def _value(text: str) -> Any:
    """Each field is read alone, so one that isn't YAML, such as `[a] [b]` or a text with a colon, is just text."""
    import yaml

    with suppress(yaml.YAMLError, ValueError, RecursionError):
        value = yaml.safe_load(f"key: {text}")["key"]
        if isinstance(value, str | bool | list) and not re.search(r"&\w", text):
            return value
    lines = [line.strip() for line in text.strip().removeprefix(">").removeprefix("|").splitlines()]
    lines = [line for line in lines if line and line[0] != "#"]
    is_a_list = lines and all(line.startswith("- ") for line in lines)
    return [line[2:].partition(" #")[0].strip("\"' ") for line in lines] if is_a_list else " ".join(lines)
