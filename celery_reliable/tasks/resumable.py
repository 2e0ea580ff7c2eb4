"""``current_job`` and ``send_event``."""

from functools import partial
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async

from ..calls.bodies import running_body
from ..calls.event_loops import outside_loop
from ..integrations.state import get_current_app

if TYPE_CHECKING:
    from ..resuming.job import CurrentJob


def current_job() -> "CurrentJob":
    """The job whose body is running, with which it records steps, sleeps and reports progress.

    It works anywhere below a body, but raises `RuntimeError` in a hook or in a thread that the
    body starts. In a direct or eager call it works in memory, and never sleeps.
    """
    if (body := running_body.get()) is None:
        raise RuntimeError(
            "current_job() is for the body of a reliable task. Pass the job to any thread that "
            "the body starts."
        )
    job: CurrentJob = body.get_job()
    return job


def send_event(event: str, payload: Any = None) -> bool:
    """Wake the jobs that wait for `event`, now or later. It joins your transaction.

    The first event of a name counts. Returns False for any other. The payload is stored with
    `task_serializer`, and is at most 256 KiB. Otherwise this raises, and stores nothing.
    """
    from ..resuming import events

    return outside_loop(partial(events.send, get_current_app(), event, payload))


async def asend_event(event: str, payload: Any = None) -> bool:
    """`send_event` for async code."""
    return await sync_to_async(send_event)(event, payload)
