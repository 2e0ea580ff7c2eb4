from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import httpx
import pytest
import requests

from celery_reliable import GiveUp, RetryAfter
from celery_reliable.http import RetryableStatus, check_response

URL = "https://user:hunter2@hooks.example/T0/hunter2?token=hunter2"


@pytest.fixture(params=["requests", "httpx"])
def respond(request):
    def respond(status, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if request.param == "httpx":
            return httpx.Response(status, headers=headers, request=httpx.Request("GET", URL))
        response = requests.Response()
        response.status_code, response.url = status, URL
        response.headers.update(headers)
        return response

    return respond


def test_every_status(respond):
    for status in range(100, 600):
        response = respond(status)
        if status // 100 == 2 or status == 304:
            assert check_response(response) is response
            continue
        with pytest.raises(
            RetryableStatus if status in (408, 425, 429) or status >= 500 else GiveUp
        ) as error:
            check_response(response)
        assert str(error.value) == f"HTTP {status} from hooks.example"


def test_retry_after(respond):
    in_ten_minutes = format_datetime(datetime.now(UTC) + timedelta(minutes=10), usegmt=True)
    for value, seconds in (
        (" 120 ", 120),
        (in_ten_minutes, 600),
        ("86400", 3600),
        ("9" * 400, 3600),
    ):
        with pytest.raises(RetryAfter) as error:
            check_response(respond(429, retry_after=value))
        assert error.value.seconds == pytest.approx(seconds, abs=10)
        assert "hunter2" not in repr(error.value)
    for value in ("soon", "-5", "0", "Wed, 21 Oct 2015 07:28:00 GMT"):
        with pytest.raises(RetryableStatus):
            check_response(respond(503, retry_after=value))
    with pytest.raises(GiveUp):
        check_response(respond(404, retry_after="5"))
