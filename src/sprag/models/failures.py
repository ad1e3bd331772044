"""Turning what servers and SDKs report into one `ModelError`, whose kind says what can be done about it."""

import json
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from sprag.core.messages import FailureKind, ModelError
from sprag.util.text import clip

# Several of these share their status with errors of another kind, so the words come first.
_BY_WORDS: dict[FailureKind, str] = {
    "quota": r"insufficient_quota|credit_balance_exhausted|spend_limit_reached|billing_error|credit balance is too low",
    "overflow": r"prompt (is )?too long|context_length_exceeded|maximum context length|exceeds? ?(the )?_?context"
    r"|context (size|window|length)\b.{0,20}exceeded|input token count.{0,20}exceeds",
    "stale_reasoning": r"bound to a different conversation|invalid_encrypted_content",
    "transient": r"tool_use_failed",
    "refusal": r"flagged_input|content (filtering|management) policy",
    "auth": r"api key not valid",
    "not_found": r"not a valid model|model not exist",
    "bad_request": r"--jinja|failed to parse tool call arguments|\bimages? (input|(is|are) not)"
    r"|multimodal|\bvision\b",
}
_POLICY = re.compile(r"policy|content_filter|safety|prohibited|blocklist|recitation|moderation|invalid_prompt", re.I)
_BY_STATUS: dict[int, FailureKind] = {401: "auth", 402: "quota", 403: "auth", 404: "not_found", 413: "overflow"}
_BY_TYPE = {"invalid_request_error": 400, "authentication_error": 401, "permission_error": 403, "not_found_error": 404}
_ADVICE: dict[FailureKind, str] = {
    "quota": "The account's quota is spent, and waiting won't help. Add credit, then resume.",
    "not_found": "Check the model's name and the server's address.",
    "overflow": "The conversation doesn't fit the model's window.",
}


def ended_early() -> ModelError:
    return ModelError("The stream ended before the reply did.", "transient")


def refusal(detail: object) -> ModelError:
    return ModelError(f"The model's reply was a refusal: {detail or 'no reason was given'}", "refusal")


def is_a_policy(code: str) -> bool:
    """Whether an error's code, or a reason to stop, says that the provider's rules forbid the reply."""
    return bool(_POLICY.search(code))


def thrown_away(reason: object) -> ModelError:
    return ModelError(f"The reply ended with {reason} and was thrown away.", "transient")


def unknown_stop(reason: object) -> ModelError:
    return ModelError(f"The reply ended with the stop reason {reason!r}, which doesn't mean it is done.", "bad_reply")


def from_body(body: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """Classify an error body. With no status it came in mid-stream, and is transient unless it says otherwise."""
    headers = headers or {}
    detail = _innermost(body)
    said = f"HTTP {status}" if status else "Error in the stream"
    if status is None:
        status = _status_of(detail)
    kind = _kind(json.dumps(body, default=str), status, headers.get("x-should-retry"))
    if is_a_policy(f"{detail.get('code')} {detail.get('type')}"):
        kind = "refusal"
    message = f"{said}: {clip(str(detail.get('message') or body), 2000)} {_ADVICE.get(kind, '')}"
    return ModelError(message.strip(), kind, retry_after=_retry_after(headers), http_status=status)


def from_exception(error: Exception, url: str, key_variable: str) -> ModelError:
    """The three SDKs have different exception classes with the same few attributes."""
    status = getattr(error, "status_code", None)
    body = getattr(error, "body", None) or getattr(error, "error", None)
    if isinstance(status, int) and status >= 300:
        failure = from_body(body or str(error), status, getattr(getattr(error, "response", None), "headers", None))
        if failure.kind == "auth":
            failure.args = (f"{failure} Check {key_variable}.",)
        return failure
    if body:
        return from_body(body)
    if "timeout" in type(error).__name__.lower():
        return ModelError("The server stayed silent for too long.", "transient")
    reason = f"{type(error).__name__}: {error.__cause__ or error}".rstrip(": ")
    return ModelError(f"No whole reply came from {url or 'the server'} ({reason}).", "transient")


def _status_of(detail: Mapping[str, Any]) -> int:
    """The status that an error in mid-stream would have had."""
    if isinstance(code := detail.get("code"), int):
        return code
    names = f"{code} {detail.get('type')}"
    if "rate_limit" in names:
        return 429
    return 400 if re.search("invalid|mismatch", str(code)) else _BY_TYPE.get(str(detail.get("type")), 500)


def _kind(text: str, status: int, should_retry: str | None) -> FailureKind:
    for kind, words in _BY_WORDS.items():
        # A limit on tokens or images by the minute is worded much like one on a single request.
        if re.search(words, text, re.IGNORECASE) and (kind == "quota" or status not in (429, 502, 503, 504, 529)):
            return kind
    transient = status in (408, 409, 429) or status >= 500 if should_retry is None else should_retry == "true"
    return "transient" if transient else _BY_STATUS.get(status, "bad_request")


def _innermost(body: Any) -> Mapping[str, Any]:
    if isinstance(body, list) and body:
        return _innermost(body[0])
    if isinstance(body, dict):
        return _innermost(body["error"]) if body.get("error") else body
    return {"message": body}


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if "retry-after-ms" in headers:
            return float(headers["retry-after-ms"]) / 1000
        value = headers.get("retry-after", "")
        return float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None
