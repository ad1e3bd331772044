"""Reading the TOML and JSON files that people write, with errors that name the file and the key."""

import difflib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from sprag.errors import UsageError
from sprag.util.paths import read_document

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Text = Annotated[str, Field(pattern=r"\S")]


def _readable(version: int) -> int:
    if version != 1:
        raise ValueError(f"this Sprag reads version 1, not {version}. Upgrade Sprag")
    return version


Version = Annotated[int, AfterValidator(_readable)]


class Table(BaseModel):
    """A table whose keys may be in any letter case, and none of which may be unknown."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        folded = {key.lower(): value for key, value in data.items()}
        if len(folded) < len(data):
            raise ValueError("a key is given twice, in different letter case")
        for key in folded.keys() - cls.model_fields.keys():
            close = difflib.get_close_matches(key, cls.model_fields, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys here are: {', '.join(cls.model_fields)}."
            raise _UnknownKey(key, f"there is no such setting. {hint}")
        return folded

    @classmethod
    def load(cls, path: Path) -> Self:
        with errors_in(path):
            return cls.model_validate(read_document(path))


class _UnknownKey(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@contextmanager
def errors_in(path: Path) -> Iterator[None]:
    """Report a failure to parse or validate as a fault of this file."""
    try:
        yield
    except ValidationError as error:
        problems = error.errors()[:10]
        lines = [f"{path}: {_describe(problem)}" for problem in problems]
        if any(isinstance(part, int) for problem in problems for part in problem["loc"]):
            lines.append("Items are counted from 1.")
        raise UsageError("\n".join(lines)) from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None


def _describe(problem: ErrorDetails) -> str:
    cause = problem.get("ctx", {}).get("error")
    parts = [*problem["loc"], *([cause.key] if isinstance(cause, _UnknownKey) else [])]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    if problem["type"] == "string_pattern_mismatch":
        message = "it is blank" if not problem["input"].strip() else f"{problem['input']!r} is not allowed here"
    elif cause or problem["type"] == "missing":
        message = str(cause or "it is missing")
    else:
        message = f"{problem['msg']}, not {problem['input']!r:.80}"
    return f"{key}: {message}" if key else message
