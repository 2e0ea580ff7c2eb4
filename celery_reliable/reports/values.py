"""What a job has stored, as people are shown it: masked, shortened, and never unpickled."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from django.db.models import BinaryField, Case, QuerySet, When
from django.db.models.functions import Length
from kombu import compression, serialization
from kombu.utils import json

from ..broker.message import Message
from ..calls.secrets import masker_for, of_payload
from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..ledger.rows import rules_or_safest
from ..models import Job, State
from ..policy.envelope import NO_ARGUMENTS
from ..policy.secret_names import looks_secret
from ..policy.secrets import Secrets
from ..policy.text import storable

#: A larger value is not even fetched.
MOST_BYTES = 300_000
#: Of a longer text, the middle is cut out.
MOST_CHARACTERS = 2_000
ERASED = "(erased, as the job had a secret)"
WITHHELD = "(not shown, as it may hold one of the job's secrets)"
UNREADABLE = "(unreadable)"
_PLAIN_TYPES = ("datetime", "date", "time", "decimal", "uuid", "bytes", "base64")


class NotShown(Exception):
    """Its text stands in for the value."""


def with_value(rows: QuerySet[Any], column: str, most: int = MOST_BYTES) -> QuerySet[Any]:
    """Each row gets the `size` of a stored value, and that value as `small` unless it is large."""
    small = Case(When(size__lte=most, then=column), output_field=BinaryField())
    return rows.defer(column).annotate(size=Length(column)).annotate(small=small)


def _plain_object(fields: dict[str, Any]) -> Any:
    """A project's own decoder is code, which may query or unpickle."""
    return json.object_hook(fields) if fields.get("__type__") in _PLAIN_TYPES else fields


def _decode(content_type: str, encoding: str, data: bytes) -> Any:
    if content_type == "application/json":
        return json.loads(data, object_hook=_plain_object)
    if content_type == "application/x-msgpack":
        return serialization.loads(data, content_type, encoding, accept=[content_type])
    name = serialization.registry.type_to_name.get(content_type, "an unknown format")
    raise NotShown(f"({len(data):,} bytes of {name}, which only a worker reads)")


def payload_of(message: Message) -> Any:
    """Raises if it cannot be read, or not safely."""
    body = message.body
    if method := message.headers.get("compression"):
        body = compression.decompress(body, method)
    return _decode(message.content_type, message.content_encoding, body)


def load(row: Any) -> Any:
    """The value of a row from `with_value`."""
    if row.small is None:
        raise NotShown(f"({row.size:,} bytes, which is too large to show)")
    head, _, data = bytes(row.small).partition(b"\n")
    content_type, encoding = head.decode().split()
    return _decode(content_type, encoding, data)


class Values:
    """Of one job, for a reader who may see its data."""

    def __init__(self, job: Job) -> None:
        self.job, self.app = job, get_current_app()
        self.has_secrets = rules_or_safest(job).secrets

    @cached_property
    def _message(self) -> Message | None:
        try:
            return Message.load(self.job.message)
        except Exception:
            return None

    @property
    def is_erased(self) -> bool:
        if not (self.has_secrets and self.job.state == State.SUCCEEDED):
            return False
        return self._message is None or self._message.body == NO_ARGUMENTS

    @cached_property
    def secrets(self) -> Secrets | None:
        """None if it has some, and they cannot be told here."""
        message, is_known = self._message, self.job.task in load_tasks(self.app)
        unknown = None if self.has_secrets else Secrets()
        if message is None or self.is_erased or (self.has_secrets and not is_known):
            return unknown
        try:
            return of_payload(self.app, message.headers, payload_of(message))
        except Exception:
            return unknown

    def stored(self, row: Any, name: str = "", *, is_clean: bool = False) -> str:
        """Of a row from `with_value`. One that `is_clean` has none of the job's own secrets."""
        return self.read(partial(load, row), name, is_clean=is_clean)

    def read(self, get: Callable[[], Any], name: str = "", *, is_clean: bool = False) -> str:
        try:
            value = get()
            secrets = self.secrets or (Secrets() if is_clean or value is None else None)
            if secrets is None:
                return WITHHELD
            masker = masker_for(self.app)
            text = repr(masker.hide(value) if looks_secret(name) else masker.value(value))
            # Before it is shortened, which could leave half of a secret.
            return storable(Secrets(secrets.values | masker.found).cut(text), MOST_CHARACTERS)
        except NotShown as instead:
            return str(instead)
        except Exception:
            return UNREADABLE

    def note(self, text: str) -> str:
        """The worker has cut the job's own secrets from it."""
        return str(masker_for(self.app).value(text))
