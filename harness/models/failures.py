"""What a provider's error means for the engine: try again, take the input back, or just fail the turn."""

import json
import math
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from harness.models.protocol import ModelError

# By code only: some servers word a limit per minute as an exceeded quota.
_NO_FUNDS = re.compile("insufficient_quota|spend_limit|credit_balance|billing")
_BAD_REQUEST = re.compile("invalid_request|context_length|invalid_prompt|_policy|invalid_encrypted_content")
_TRANSCRIPT = ("messages", "input")
_ABOUT_CONTENT = re.compile(r"^(messages|input)\b|context[ _](length|limit|window|size)|prompt is too long", re.I)
_ABOUT_ACCOUNT = re.compile(
    r"api[ _-]?key|credit balance|usage limits|billing|organization|workspace|anthropic-beta"
    r"|(invalid|unknown) model|model_not_found|not a valid model|(unrecognized|unsupported) (request arg|param)"
    r"|does not support|not supported (on|with|for|by) this model",
    re.I,
)


def failure(body: object, status: int | None, headers: Mapping[str, str], fields: Collection[str]) -> ModelError:
    """`status` is None or 200 for an error in mid-stream. `fields` are those of the request."""
    error = _unwrap(body)
    details = error.get("details")
    labels = [error.get("type"), error.get("code"), details.get("error_code") if isinstance(details, dict) else None]
    codes = " ".join(str(label) for label in labels if label)
    message = str(error.get("message") or "The provider failed and gave no reason.")
    if _NO_FUNDS.search(codes):
        return ModelError(message)
    if status is None or status == 200:
        # Some servers open the stream first and only then find that the request is too long, or breaks a policy.
        status = 400 if _BAD_REQUEST.search(codes) or error.get("code") in (400, 413, 422) else 500
    elif not error.get("message"):
        message = f"The provider answered with HTTP {status} and gave no reason."
    if status in (408, 409, 429) or status >= 500:
        return ModelError(message, retryable=True, retry_after=retry_after(headers))
    is_content = status in (400, 413, 422) and not _blames_setup(f"{message} {codes}", error.get("param"), fields)
    return ModelError(message, rejected=is_content)


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0.0)
    with suppress(ValueError, OverflowError):
        if (date := parsedate_tz(headers.get("retry-after", ""))) is not None:
            return max(mktime_tz(date) - time.time(), 0.0)
    return None


def redact(message: str, key: str) -> str:
    # Local servers take a dummy such as "x", which must not eat the letters of other words.
    pattern = re.escape(key) if len(key) >= 8 else rf"(?<!\w){re.escape(key)}(?!\w)"
    return re.sub(pattern, "[key]", message) if key else message


def _unwrap(body: object) -> Mapping[str, Any]:
    """Compatible servers and proxies each have their own shape of error."""
    if isinstance(body, list) and body:
        return _unwrap(body[0])
    if not isinstance(body, dict):
        return {"message": body}
    if body.get("error") and (isinstance(body["error"], dict) or not body.get("message")):
        return _unwrap(body["error"])
    return {**body, "message": body.get("message") or body.get("detail") or (body and json.dumps(body))}


def _blames_setup(text: str, param: object, fields: Collection[str]) -> bool:
    """When in doubt, no: content that is wrongly kept fails every later turn."""
    if _ABOUT_CONTENT.search(text):
        return False
    if isinstance(param, str) and param:
        return not param.startswith(_TRANSCRIPT)
    names = "|".join(re.escape(name) for name in fields if name not in _TRANSCRIPT)
    return bool(_ABOUT_ACCOUNT.search(text) or re.search(rf"^({names})[.:]|[`'\"]({names})[`'\".]", text))
