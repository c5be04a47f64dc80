"""What a provider's error means for the engine: try again, compact, take the input back, or just
fail the turn.
"""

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
_BAD_REQUEST = re.compile(
    "invalid_request|context_length|invalid_prompt|_policy|invalid_encrypted_content|image"
)
_TOO_LONG = re.compile(
    r"context_length_exceeded|context_window_exceeded|exceed_context_size|request_too_large"
    r"|(prompt|input) (is )?too long|maximum (context|prompt|model) length|reduce the length of the messages"
    r"|(exceed\w*|greater than|longer than) ([\w']+ ){0,4}context (length|limit|window|size)"
    r"|context (length|limit|window|size) (has been |is )?exceed|exceeded model token limit"
    r"|(input|prompt) token count.{0,30} exceeds|input tokens exceed|range of input length"
    r"|`inputs` tokens \+ `max_new_tokens` must be|'(messages|input)': array too long"
    # Limits on the images of a whole request, which a compaction cures as well.
    r"|too much media|too many images|many-image requests|maximum number of images|at most [1-9]\d* image",
    re.I,
)
_NO_IMAGES = re.compile(
    r"(not|n't|no endpoints found that) support (image|vision|multi-?modal)"
    r"|image(s|_url| inputs?)? (is|are) (not|only) supported",
    re.I,
)
_TRANSCRIPT = ("messages", "input")
_ABOUT_CONTENT = re.compile(
    r"^(messages|input)\b|context[ _](length|limit|window|size)|prompt is too long", re.I
)
_ABOUT_ACCOUNT = re.compile(
    r"api[ _-]?key|credit balance|usage limits|billing|organization|workspace|anthropic-beta"
    r"|(invalid|unknown) model|model_not_found|not a valid model|(unrecognized|unsupported) (request arg|param)"
    r"|does not support|not supported (on|with|for|by) this model",
    re.I,
)


def failure(
    body: object, status: int | None, headers: Mapping[str, str], fields: Collection[str]
) -> ModelError:
    """`status` is None or 200 for an error in mid-stream. `fields` are those of the request."""
    error = _unwrap(body)
    details = error.get("details")
    labels = [
        error.get("type"),
        error.get("code"),
        details.get("error_code") if isinstance(details, dict) else None,
    ]
    codes = " ".join(str(label) for label in labels if label)
    message = str(error.get("message") or "The provider failed and gave no reason.")
    if _NO_FUNDS.search(codes):
        return ModelError(message)
    # A gateway can hold the provider's own words in `metadata`, and pass a refusal on as its own
    # 500.
    metadata = error.get("metadata")
    words = f"{message} {codes} {metadata.get('raw', '') if isinstance(metadata, dict) else ''}"
    if status is None or status == 200:
        # Some servers open the stream first and only then find that the request is too long, or
        # breaks a policy.
        code = error.get("code")
        status = (
            int(code)
            if code in (400, 413, 422, 429)
            else 400
            if _BAD_REQUEST.search(codes)
            else 500
        )
    elif not error.get("message"):
        message = f"The provider answered with HTTP {status} and gave no reason."
    if status == 413 or ((status in (400, 422) or status >= 500) and _TOO_LONG.search(words)):
        return ModelError(message, too_long=True)
    if _NO_IMAGES.search(words):
        # It reads like a fault of the setup, but the image would fail every later turn.
        return ModelError(message, rejected=True)
    if status in (408, 409, 429) or status >= 500:
        return ModelError(message, retryable=True, retry_after=retry_after(headers))
    is_content = status in (400, 422) and not _blames_setup(
        f"{message} {codes}", error.get("param"), fields
    )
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
    return {
        **body,
        "message": body.get("message") or body.get("detail") or (body and json.dumps(body)),
    }


def _blames_setup(text: str, param: object, fields: Collection[str]) -> bool:
    """When in doubt, no: content that is wrongly kept fails every later turn."""
    if "cache_control" in text:
        return True
    if _ABOUT_CONTENT.search(text):
        return False
    if isinstance(param, str) and param:
        return not param.startswith(_TRANSCRIPT)
    names = "|".join(re.escape(name) for name in fields if name not in _TRANSCRIPT)
    return bool(
        _ABOUT_ACCOUNT.search(text) or re.search(rf"^({names})[.:]|[`'\"]({names})[`'\".]", text)
    )
