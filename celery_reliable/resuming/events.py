"""Sending an event."""

import logging
from functools import partial
from typing import Any

from kombu.exceptions import EncodeError

from ..broker import sending
from ..calls import redaction
from ..db.connections import after_commit
from ..db.transactions import will_hear_of_commit
from ..enqueue import enqueuing, scopes
from ..follow_ups.results import dump_result
from ..integrations.protocols import App
from ..ledger import looks
from ..ledger.gates import event
from ..ledger.new_job import KEY_SHOWN
from ..policy.keys import event_gate, read_name
from ..policy.text import storable

logger = logging.getLogger("celery_reliable")

#: Each job that waits for an event keeps a copy of its payload.
MAX_PAYLOAD = 256 * 1024


def send(app: App, given: object, payload: Any) -> bool:
    name, serializer = read_name(given, "event"), app.conf.task_serializer
    shown = storable(redaction.hidden().cut_key(name), KEY_SHOWN)
    what = f"The payload of event {shown!r}"
    try:
        stored = dump_result(payload, serializer, what, MAX_PAYLOAD)
    except EncodeError as error:
        raise TypeError(f"{what} cannot be stored as {serializer}: {error}") from None
    gate = event_gate(name, scopes.of_call(None))
    if not event.send(gate, shown, stored):
        return False
    if enqueuing.after_storing:
        enqueuing.after_storing[-1]()
    elif will_hear_of_commit():
        after_commit(partial(_wake, app, gate))
    return True


def _wake(app: App, gate: str) -> None:
    try:
        sending.send_woken(app, looks.after_event(gate))
    except Exception as error:  # the event is safe by now
        logger.warning("Leaving an event to the sweeper: %r", error)
