"""Making text fit to store, send and share: valid Unicode, bounded, and without secrets."""

import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

MASK = "[secret hidden by Sprag]"
_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIAL|SALT|DSN|HMAC|WEBHOOK|AUTHORIZATION|_PWD?|_PIN|_PAT)S?(_|$)"
    r"|(^|_)AUTH$",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_STATED_PASSWORD = re.compile(r"(?:^|\s)password[ \t:=]+(\S+)|_auth\w* *= *(\S+)", re.IGNORECASE)
# Settings such as `true`, `production`, `db.internal:5432` or a path also occur in ordinary files.
_PLAIN = re.compile(
    r"([A-Za-z]{1,12}[ ._-]){0,4}[A-Za-z]{1,12}|[\d.:]{1,15}|[a-z_.-]+:\d+|\.{0,2}/[\w./-]*"
    r"|\w+://[a-z\d.:-]*(/[a-z._-]{0,12}\d?){0,4}"
)
# So do the passwords of a development set-up. Only the line that sets one is hidden.
_WELL_KNOWN = re.compile(r"password|postgres|secret|changeme|example|testing|development|mysql|minioadmin")
_LOOKS_SECRET = re.compile(
    r"\b(?:sk|rk|gh[pousr]|github_pat|glpat|xox[abprs]|hf|npm|pypi)[-_](?=[\w-]{0,200}\d)[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\bAIza[\w-]{35}|\beyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\]*(?:-----END[A-Z ]*-----)?"
    r"""|(?P<kept>(?i:password|passwd|secret|token|api_?key|secret_key)["']?\s?[:=]\s?["']"""
    r"""(?=[^\s"'\[{$]{8,200}["'])"""
    r"|(?i:password|passwd|secret|token|_key|apikey)[ \t]?[:=][ \t]?(?=[\w/+=-]{0,200}\d)(?=[\w/+=-]{10,200}(?:\s|$))"
    r"""|Bearer (?=[\w.-]{20})|://[^/\s:@]{0,99}:(?=[^/\s@\[]{4,99}@))[^\s"'@]+"""
)
_SHORTEST_SECRET = 6
_SHORTEST_KEY = 16
# In CACHE_KEY_PREFIX or TOKEN_LOCATION, the last word says that the value is only a setting.
_ENDS_IN_A_SECRET = re.compile(
    r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIAL|SALT|PWD?|PIN|PAT|AUTH)S?\d*$", re.IGNORECASE
)
_SETTING = re.compile(r"""([\w.-]+)["']?[ \t]*[:=][ \t]*["']?([^\s"',]{6,})""")
_KEY_LINE = re.compile(r"^[A-Za-z\d+/]{16,}=*(?=\r?$)", re.MULTILINE)
# The scanner knows vendors' tokens. These have no vendor: a password or token in a URL, and a header's value.
_IN_A_URL = re.compile(r"://[^/\s:@]{0,99}:((?![$%{<\[])[^/\s@\"'{}?]{8,200})@(?!sha256:)")
_UNNAMED = re.compile(
    r"(?:https?://(?=[\w-]{20,200}(?::[\w-]{0,30})?@)|[?&;][\w-]{0,20}(?:token|key|secret|password|sig|signature|auth)="
    r"""|(?:authorization|api-key|-token)["']?: ?["']?(?:basic |bearer |token )?)([\w%+/.=~-]{16,})""",
    re.IGNORECASE,
)
_SIGNS = ("token", "key=", "-key", "secret=", "password=", "sig", "auth", "@")
# Whatever stands between a key's markers, or next to one alone: its lines may be numbered, quoted or in a diff.
_KEY_MARKER = re.compile(r"-----(BEGIN|END) [A-Z ]{0,20}PRIVATE KEY")
_BASE64 = re.compile(r"[A-Za-z\d+/]{16,}=*")
_LONGEST_KEY = 10_000
# Starting the scanner takes a moment, so it waits for the first text with a long word that is no hash or name.
_MAY_BE_A_TOKEN = re.compile(r"[\w-]{20,}", re.ASCII)
_A_HASH_OR_NAME = re.compile(r"[\da-f-]+|[a-z_]++(\d{1,3}+[a-z_]*+){0,3}")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
T = TypeVar("T")


def valid(text: str) -> str:
    """Replace lone surrogates, which no encoder accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clean(text: str) -> str:
    return valid(text).replace("\0", "\ufffd")


def clip(text: str, limit: int) -> str:
    """Keep the head and the tail, where commands say what they started and how they ended."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_strings(item, change) for item in value)
    return value


def as_text(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace")


def short_hash(name: str | Path) -> str:
    """A short file name for any text, the same on file systems that ignore case."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def batched(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Like `itertools.batched`, which Python 3.11 lacks."""
    return (items[start : start + size] for start in range(0, len(items), size))


def mask_lookalikes(text: str) -> str:
    """Hide what has the shape of a credential. It can be wrong, so it is only for text that will be shared."""
    return _LOOKS_SECRET.sub(lambda found: (found["kept"] or "") + MASK, text)


def passwords_in(text: str) -> list[str]:
    """The passwords in a text, as `.netrc`, `.pypirc`, `.npmrc` and `.git-credentials` write them."""
    return [*_URL_PASSWORD.findall(text), *(first or second for first, second in _STATED_PASSWORD.findall(text))]


def _can_hide_anywhere(value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET and not _WELL_KNOWN.fullmatch(value)


def secrets_among(values: Mapping[str, str], is_in_source: Callable[[str], bool]) -> set[str]:
    """What to hide, given the values in secret files with their names. Ordinary words are hidden only where set."""
    found = set()
    for value, name in values.items():
        found |= {password for password in _URL_PASSWORD.findall(value) if _is_secret("PASSWORD", password)}
        may_be_a_word = _PLAIN.fullmatch(value) or not (_ENDS_IN_A_SECRET.search(name) or re.search(r"\w{20}", value))
        if _is_secret(name, value) and not (may_be_a_word and is_in_source(value)):
            found |= {value, *(line for line in value.splitlines() if len(line) >= _SHORTEST_KEY)}
        elif value and _ENDS_IN_A_SECRET.search(name):
            found |= {f"{name}={quote}{value}{quote}" for quote in ("", "'", '"')}
    return found


def is_secret_variable(name: str, value: str) -> bool:
    """Whether an environment variable may hold a credential, by its name or as one long random word."""
    if value.lower() in ("", "0", "1", "true", "false"):
        return False
    return bool(_SECRET_NAME.search(name) or (re.fullmatch(r"[\w+=.-]{20,}", value) and _looks_random(value)))


def _is_secret(name: str, value: str) -> bool:
    if not _can_hide_anywhere(value):
        return False
    if _PLAIN.fullmatch(value):
        return bool(_ENDS_IN_A_SECRET.search(name))
    return bool(_SECRET_NAME.search(name) or _looks_random(value))


def _looks_random(text: str) -> bool:
    """Whether it has a long run that is neither a number nor words."""
    for run in re.findall(r"[A-Za-z\d]{12,}", text, re.ASCII):
        is_words = run.isalpha() and (len(run) < 24 or 0 < sum(map(str.isupper, run)) < len(run) / 4)
        if not (run.isdigit() or is_words):
            return True
    return False


def _lines_of_keys(text: str) -> Iterator[str]:
    markers = list(_KEY_MARKER.finditer(text))
    for before, after in pairwise([None, *markers, None]):
        start, end = before.end() if before else 0, after.start() if after else len(text)
        if before and before[1] == "BEGIN":
            runs = _BASE64.findall(text, start, min(end, start + _LONGEST_KEY))
        else:
            runs = _BASE64.findall(text, max(start, end - _LONGEST_KEY), end) if after and after[1] == "END" else []
        mixed = [run for run in runs if run != run.lower() and _looks_random(run.replace("+", "").replace("/", ""))]
        yield from mixed if any(len(run) >= 40 for run in mixed) else ()


def values_in(text: str) -> dict[str, str]:
    """The values in a secret file, each with its name, whether it is written as `.env`, JSON, YAML, INI or a key."""
    from dotenv.parser import parse_stream

    found = {value: name for name, value in _SETTING.findall(text) if _ENDS_IN_A_SECRET.search(name)}
    found |= dict.fromkeys([*passwords_in(text), *_KEY_LINE.findall(text)], "PASSWORD")
    return found | {it.value: it.key for it in parse_stream(io.StringIO(text)) if it.key and it.value}


@cache
def _scanner() -> "Scanner":
    from kingfisher_sdk import Scanner

    return Scanner(base64=False)


@lru_cache(maxsize=8)
def _tokens_in(text: str) -> set[str]:
    """What has the shape of a credential."""
    found = {it for it in _IN_A_URL.findall(text) if it not in (it.lower(), it.upper()) or re.search(r"\d", it)}
    lower = text.lower()
    if any(sign in lower for sign in _SIGNS):
        found.update(token for token in _UNNAMED.findall(text) if _looks_random(token))
    found.update(_lines_of_keys(text) if "PRIVATE KEY" in text else ())
    if any(_looks_random(word) and not _A_HASH_OR_NAME.fullmatch(word) for word in _MAY_BE_A_TOKEN.findall(text)):
        # Its generic rules go by a variable's name, and so take ordinary code for secrets.
        findings = [
            it for it in _scanner().scan(text) if "generic" not in it.rule_id and "private-key" not in it.rule_id
        ]
        found |= {it.secret for it in findings if it.visible and _looks_random(it.secret)}
    return found


def _replace(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted((secret for secret in secrets if secret in text), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


class Secrets:
    """The credentials of this process: the model's keys, and environment variables that are named like secrets."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._all: set[str] = set()
        self._keys: set[str] = set()
        self.add_named(os.environ)
        self.add(keys)

    def add_named(self, values: Mapping[str, str]) -> None:
        found = []
        for name, value in values.items():
            if _SECRET_NAME.search(name) and _is_secret(name, value) and not os.path.exists(value):
                found.append(value.removeprefix("Bearer "))
            found += _URL_PASSWORD.findall(value)
        self.add(found)

    def add(self, keys: Iterable[str]) -> None:
        self._all |= {key for key in keys if _can_hide_anywhere(key)}
        self._keys = {key for key in self._all if len(key) >= _SHORTEST_KEY}

    def is_clean(self, as_json: str) -> bool:
        """Whether `scrub` would change nothing in some JSON, where U+FFFD may stand for what was not valid Unicode."""
        return not any(json.dumps(it, ensure_ascii=False)[1:-1] in as_json for it in (*self._keys, "\ufffd"))

    def scrub(self, text: str) -> str:
        """Hide long keys in text that is to be recorded. A short password may be a word of the task."""
        return _replace(valid(text), self._keys)

    def mask(self, text: str, from_files: Iterable[str] = ()) -> str:
        """Hide every secret in text from outside, such as a result: short ones too, and those `from_files`."""
        text = _replace(clean(text), {*self._all, *from_files})
        return _replace(text, _tokens_in(text))

    def mask_for_others(self, text: str, from_files: Iterable[str] = ()) -> str:
        """For text that will be shared: also hide what only looks like a credential."""
        return mask_lookalikes(self.mask(text, from_files))


def without_colours(text: str) -> str:
    return _COLOURS.sub("", text)
