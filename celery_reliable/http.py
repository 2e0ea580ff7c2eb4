"""From an HTTP response, of requests or httpx, to a job's outcome."""

from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

from .exceptions import GiveUp, RetryAfter
from .policy.durations import Duration, to_seconds

__all__ = ["RetryableStatus", "check_response"]

Response = TypeVar("Response")


class RetryableStatus(Exception):
    """The server may answer better later. The job's backoff picks the wait.

    If you narrow `retry_on`, include this.
    """


def check_response(response: Response, *, max_retry_after: Duration = "1h") -> Response:
    """Return a 2xx or 304 response. Retry on 408, 425, 429 and 5xx, and give up on the rest.

    Args:
        response: A response of requests or httpx.
        max_retry_after: The longest wait that a `Retry-After` header may ask for.

    Raises:
        RetryAfter: For a status to retry that has `Retry-After`, in seconds or as a date.
        RetryableStatus: For one that has not.
        GiveUp: For any other status, redirects too.
    """
    answer: Any = response
    cap, status = to_seconds(max_retry_after), answer.status_code
    if 200 <= status < 300 or status == 304:
        return response
    text = f"HTTP {status}{_origin(answer)}"
    if status not in (408, 425, 429) and not 500 <= status < 600:
        raise GiveUp(text)
    if (wait := _retry_after(answer.headers.get("Retry-After", ""))) > 0:
        raise RetryAfter(min(wait, cap), text)
    raise RetryableStatus(text)


def _origin(response: Any) -> str:
    # The host alone: the path of a webhook's URL is often its secret.
    try:
        host = urlsplit(str(response.url)).hostname
    except (RuntimeError, ValueError):  # an httpx response that was made without a request
        return ""
    return f" from {host}" if host else ""


def _retry_after(value: str) -> float:
    if value.strip().isdecimal():
        return float(value)
    try:
        when = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return 0
    return (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
