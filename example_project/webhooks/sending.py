"""One signed request, to the Standard Webhooks specification."""

import base64
import hmac
import json
import time

import httpx

from .addresses import checked_address
from .models import Delivery, Endpoint, Send

KEPT_BYTES = 1000


def send(delivery: Delivery, endpoint: Endpoint) -> int:
    """Log the request and return the answer's status. Redirects are not followed."""
    event, url = delivery.event, httpx.URL(endpoint.url)
    payload = {"type": event.type, "timestamp": event.created_at.isoformat(), "data": event.data}
    body = json.dumps(payload).encode()
    headers = {
        "host": url.netloc.decode(),
        "content-type": "application/json",
        "accept-encoding": "identity",
    }
    headers |= signed(f"msg_{event.id.hex}", body, endpoint.secret)
    target = url.copy_with(host=checked_address(url))
    with httpx.Client(timeout=10, trust_env=False) as client:
        tls = {"sni_hostname": url.raw_host.decode()}
        request = client.build_request(
            "POST", target, content=body, headers=headers, extensions=tls
        )
        log = Send(delivery=delivery, request_headers=dict(request.headers))
        started = time.monotonic()
        try:
            response = client.send(request, stream=True)
            log.status = response.status_code
            log.response = _start_of(response)
        except Exception as error:
            log.response = repr(error)
            raise
        finally:
            log.seconds = time.monotonic() - started
            log.save()
    return response.status_code


def signed(message_id: str, body: bytes, secret: str) -> dict[str, str]:
    timestamp = str(int(time.time()))
    key = base64.b64decode(secret.removeprefix("whsec_"))
    signature = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


def _start_of(response: httpx.Response) -> str:
    try:
        start = next(response.iter_raw(KEPT_BYTES), b"")
    except httpx.TransportError:  # the status has arrived, and that is what counts
        start = b""
    return start.decode(errors="replace").replace("\0", "")
