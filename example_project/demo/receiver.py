"""A web server on loopback that misbehaves to order.

The first part of a path lists its answers in turn, and the last one repeats: ``/503-503-200``.
Besides a status, an answer may be ``drop`` (close the connection), ``hang``, ``flaky``
or ``slow`` (200 after a while).
Each path counts by itself, and so does each webhook.
"""

import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from standardwebhooks import Webhook, WebhookVerificationError

ETAG, LAST_MODIFIED = '"v1"', "Fri, 01 Jan 2027 00:00:00 GMT"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    status: int | str
    #: By `time.monotonic`.
    arrived_at: float
    answered_at: float


class Receiver(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests: list[Request] = []
        #: Webhook secrets by path. A wrong signature is answered with 401.
        self.secrets: dict[str, str] = {}
        self.turns: Counter[tuple[str, str | None]] = Counter()
        self.closing = threading.Event()

    def __enter__(self) -> "Receiver":
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    def url(self, answers: str) -> str:
        return f"http://127.0.0.1:{self.server_port}/{answers}"

    def statuses(self, answers: str = "") -> list[int | str]:
        return [
            request.status for request in self.requests if request.path.startswith(f"/{answers}")
        ]

    def answer(self, path: str, headers: dict[str, str], body: bytes) -> int | str:
        if path in self.secrets:
            try:
                Webhook(self.secrets[path]).verify(body, headers)
            except WebhookVerificationError:
                return 401
        answers, key = path.split("/")[1].split("-"), (path, headers.get("webhook-id"))
        answer = answers[min(self.turns[key], len(answers) - 1)]
        self.turns[key] += 1
        if answer == "flaky":
            answer = random.choice(["200", "200", "503", "drop"])
        if answer == "slow":
            time.sleep(0.3)
            return 200
        if answer == "200" and headers.get("if-none-match") == ETAG:
            return 304
        return answer if answer in ("drop", "hang") else int(answer) if answer.isdecimal() else 404


class _Handler(BaseHTTPRequestHandler):
    server: Receiver

    def do_GET(self) -> None:
        arrived_at = time.monotonic()
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        status = self.server.answer(self.path, headers, body)
        request = Request(self.command, self.path, headers, status, arrived_at, time.monotonic())
        self.server.requests.append(request)
        if status == "hang":
            self.server.closing.wait()
        if isinstance(status, str):
            return
        self.send_response(status)
        self.send_header("ETag", ETAG)
        self.send_header("Last-Modified", LAST_MODIFIED)
        self.send_header("Location", "/200")
        self.end_headers()
        if status not in (204, 304):
            self.wfile.write(b"answer " * 200)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass
