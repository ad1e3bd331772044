"""A report as the agent gets it: its text, and the pictures that hold what the text doesn't."""

from bisect import bisect
from dataclasses import dataclass, field

_RAISED = str.maketrans("0123456789+-\u2212\u2013()n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁽⁾ⁿ")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


@dataclass(frozen=True)
class Picture:
    """`source` is a PDF's page, counted from 0, or a file in a DOCX. `position` is its place in the text.

    Every picture is sent to the model. If that can't see, the review is partial, unless the picture `is_optional`.
    """

    name: str
    source: int | str
    position: int
    is_optional: bool = False


@dataclass(frozen=True)
class Report:
    """`pages` says where each of a PDF's pages starts in the text. `warning` names what nobody can be shown."""

    text: str
    pages: list[int] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    warning: str = ""

    def page_at(self, position: int) -> int | None:
        return bisect(self.pages, position) or None


def raised(text: str) -> str:
    """A superscript, which must not run into the number before it: 10³ is not 103."""
    return _shifted(text, _RAISED, "^")


def lowered(text: str) -> str:
    return _shifted(text, _LOWERED, "_")


def _shifted(text: str, small: dict[int, int], sign: str) -> str:
    if all(ord(char) in small or char.isspace() for char in text):
        return text.translate(small)
    return f"{sign}({text})"


def struck_out(text: str) -> str:
    return f"[struck out: {text.strip()}] " if text.strip() else text
