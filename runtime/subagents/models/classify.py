"""The one place that decides what kind of failure a provider's error is."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from subagents.domain.failures import Failure
from subagents.models.protocol import ModelError

_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|maximum prompt length"
    r"|request_too_large|input token count.*exceeds|reduce the length of the messages"
    r"|exceeded model token limit|maximum sequence length|max_model_len|prompt sequence length"
)
# "Billing" alone won't do: rate limit messages link to the page where one can pay for more.
_BILLING = re.compile(
    r"insufficient[ _](quota|credit|balance|funds)|credit balance|billing_(error|hard|not)"
    r"|specified api usage limits"
)
_BAD_KEY = re.compile(r"api[ _]key (is )?not valid|(invalid|incorrect)[ _]api[ _]key")
_NO_SUCH_MODEL = re.compile(r"model_not_found|does not have access to model")
# An error inside a stream has no status, so its name stands in for one.
_STATUS_BY_NAME = {
    re.compile(r"rate_limit|too_many_requests|resource_exhausted"): 429,
    re.compile(r"authentication_|permission_"): 401,
    re.compile(r"not_found"): 404,
    re.compile(r"invalid_|_policy|content_filter|image_|exceed"): 400,
}


def classify(
    body: object, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ModelError:
    """The error for a response with this decoded body. With no `status`, it came mid-stream."""
    message, names, inner_status = _read(body)
    code = status or inner_status
    code = code or next((s for name, s in _STATUS_BY_NAME.items() if name.search(names)), 500)
    kind, cause = _judge(code, f"{names} {message[:2000]}".lower())
    where = f"HTTP {status}" if status else "in the stream"
    detail = f": {message}" if message else ""
    return ModelError(f"{cause} ({where}){detail}", kind, retry_after=retry_after(headers or {}))


def _judge(status: int, text: str) -> tuple[Failure, str]:
    if status == 402 or _BILLING.search(text):
        return Failure.BILLING, "the account is out of credit or quota"
    if status == 429:
        return Failure.RATE_LIMIT, "too many requests"
    if status == 413 or _OVERFLOW.search(text):
        return Failure.OVERFLOW, "the request is too long for the model"
    if status == 404 or _NO_SUCH_MODEL.search(text):
        return Failure.REJECTED, "the server has no such model, or the baseUrl is wrong"
    if status in (401, 403) or _BAD_KEY.search(text):
        return Failure.AUTH, "the API key is missing or was refused"
    if status >= 500 or status in (408, 409):
        return Failure.UNAVAILABLE, "the server failed or is overloaded"
    if status < 400:
        return Failure.REJECTED, "the baseUrl redirects; set it to the final address"
    return Failure.REJECTED, "the server refused the request"


def _read(body: object) -> tuple[str, str, int | None]:
    """An error's message, its type and code as words, and the HTTP status that it quotes."""
    if isinstance(body, list) and body:
        return _read(body[0])
    if not isinstance(body, dict):
        return str(body or ""), "", None
    if isinstance(body.get("error"), dict):
        return _read(body["error"])
    message = body.get("message") or body.get("error") or body.get("detail") or body
    code = body.get("code")
    status = code if isinstance(code, int) and 400 <= code < 600 else None
    return str(message), f"{body.get('type')} {code} {body.get('status')}".lower(), status


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks its client to wait."""
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(headers.get(name, "")) * scale) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        return max(0, date.timestamp() - time.time())
    return None
