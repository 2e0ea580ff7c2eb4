"""A job's stored message: all that Celery would have given the broker."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from celery.app.task import Context
from kombu import serialization
from kombu.exceptions import DecodeError, EncodeError
from kombu.utils import json

from ..integrations.values import load_payload
from ..policy.envelope import NO_ARGUMENTS, compact, pack, unpack
from ..policy.envelope import NewerFormat as NewerFormat

#: The header that marks a message as having a job. A message without it is adopted.
MARK = "reliable"
#: In that header: the version of the message, as it is on the broker.
FORMAT = 1
#: Headers that a worker turns back into attributes of the request.
ETA = "reliable_eta"
SCHEDULED_FOR = "reliable_scheduled_for"
#: The header that lets a call take over the id of a job that was replaced.
HEIR = "reliable_heir"
#: The header with the place at an ordering key that a replacement takes over.
PLACE = "reliable_place"
#: The header with the id under which a chord waits for a job that had to take another.
MEMBER = "reliable_member"
#: The header that names the tenant in which a call was made.
SCOPE = "reliable_scope"
#: The header that names the keyed job whose body made a call, or started its canvas.
CALLER = "reliable_caller"

_KOMBUS_TYPES = ("datetime", "date", "time", "decimal", "uuid", "bytes", "base64")
#: Not every error: a project's decoder may look a row up while the database is away.
_UNDECODABLE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)


@dataclass
class Message:
    body: bytes
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    exchange: str
    routing_key: str
    #: Queues to declare: a name that the app knows, or a whole definition.
    declare: list[Any]

    def dump(self) -> bytes:
        return compact(self.packed())

    def packed(self) -> bytes:
        envelope = {name: value for name, value in vars(self).items() if name != "body"}
        try:
            return pack(json.dumps(envelope, separators=(",", ":")).encode(), self.body)
        except (TypeError, ValueError) as error:
            raise EncodeError(f"the call's headers or options cannot be stored: {error}") from error

    @classmethod
    def load(cls, stored: bytes | memoryview) -> "Message":
        """Raises `NewerFormat`, or ``ValueError`` if the message is damaged."""
        unreadable = "the job's stored message is unreadable"
        try:
            envelope, body = unpack(stored)
        except ValueError as error:
            raise ValueError(f"{unreadable}: {error}") from None
        try:
            message = cls(body, **json.loads(envelope))
        except _UNDECODABLE as error:
            why = f"its headers and options cannot be decoded ({type(error).__name__})"
            raise ValueError(f"{unreadable}: {why}") from None
        for name, kind in (("headers", dict), ("properties", dict), ("declare", list)):
            if not isinstance(getattr(message, name), kind):
                raise ValueError(f"{unreadable}: {name} is not a {kind.__name__}")
        return message

    def payload(self, accept: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """The arguments, keyword arguments and canvas, if the content type is in `accept`."""
        return load_payload(vars(self), self.body, accept)

    def canvas(self, accept: Any) -> dict[str, Any]:
        with suppress(Exception):  # one that cannot be read leads nowhere
            return self.payload(accept)[2]
        return {}

    def with_payload(self, args: Any, kwargs: Any, canvas: dict[str, Any]) -> "Message":
        serializer = serialization.registry.type_to_name[self.content_type]
        content_type, encoding, body = encode((args, kwargs, canvas), serializer)
        headers = {name: value for name, value in self.headers.items() if name != "compression"}
        return replace(
            self, body=body, content_type=content_type, content_encoding=encoding, headers=headers
        )

    def with_id(self, job_id: str, **headers: Any) -> "Message":
        return replace(
            self,
            headers={**self.headers, **headers, "id": job_id},
            properties={**self.properties, "correlation_id": job_id},
        )

    def request(self, accept: Any) -> Context:
        """The request that a worker would have made of this message."""
        args, kwargs, canvas = self.payload(accept)
        delivery = {"exchange": self.exchange, "routing_key": self.routing_key}
        return Context(
            {**self.headers, **canvas},
            args=args,
            kwargs=kwargs,
            called_directly=False,
            reply_to=self.properties.get("reply_to"),
            correlation_id=self.headers["id"],
            delivery_info=delivery | {"priority": self.properties.get("priority")},
        )


def encode(value: Any, serializer: str) -> tuple[str, str, bytes]:
    """The content type, the encoding and the bytes."""
    content_type, encoding, data = serialization.dumps(value, serializer)
    return content_type, encoding, data.encode(encoding) if isinstance(data, str) else bytes(data)


def round_trip(value: Any, serializer: str) -> Any:
    """A value as a worker would receive it. Raises ``ValueError`` if it cannot be sent."""
    try:
        content_type, encoding, data = encode(value, serializer)
        if content_type == "application/json":
            return json.loads(data, object_hook=_without_own_types)
        return serialization.loads(data, content_type, encoding, accept=[content_type])
    except (EncodeError, DecodeError) as error:
        raise ValueError(str(error)) from error


def _without_own_types(fields: dict[str, Any]) -> Any:
    """A project's own decoder may look a row up, which says nothing of what was sent."""
    return json.object_hook(fields) if fields.get("__type__") in _KOMBUS_TYPES else fields


def blank(job_id: str, task: str, queue: str) -> Message:
    """A message with no arguments, which is all that a follow-up needs."""
    headers = {"lang": "py", "task": task, "id": job_id, "root_id": job_id}
    return Message(NO_ARGUMENTS, "application/json", "utf-8", headers, {}, "", queue, [queue])
