"""A call that cannot be made, and has no caller to tell, becomes a job that gave up."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ..calls import redaction, secrets
from ..calls.errors import describe
from ..db.connections import UNAVAILABLE
from ..integrations.protocols import Task
from . import calls
from .calls import Call
from .conflicts import without_keys

#: What ties a call to its canvas.
_PLACE = (
    *("task_id", "root_id", "parent_id", "group_id", "group_index", "reply_to"),
    *("chain", "chord", "link_error"),
)


def first_that_works(builders: Iterable[Callable[[], Call | None]], cause: Exception) -> Call:
    """Each builder keeps less of the call than the one before."""
    for build in builders:
        try:
            call = build()
        except UNAVAILABLE:
            raise
        except Exception:
            continue
        if call:
            call.job = replace(without_keys(call.job), due=None, expires=None)
            call.failure = describe(cause)
            return call
    raise cause


def for_next_step(
    task: Task, args: Any, kwargs: Any, options: dict[str, Any], predecessor: Any, cause: Exception
) -> Call:
    def builder(args: Any, kwargs: Any, options: dict[str, Any]) -> Callable[[], Call | None]:
        # By name, so that Celery does not check the arguments.
        call = (task.app, task, None, args, kwargs, {"ignore_result": task.ignore_result} | options)
        return lambda: calls.build(*call, keyed=False, predecessor=predecessor)[0]

    place = {name: options[name] for name in _PLACE if name in options}
    with_headers = place | {"headers": options.get("headers")}  # which may name its tenant
    arguments: list[tuple[Any, Any]] = [(args, kwargs), ((), {})]
    builders = [
        builder(*kept, given) for given in (options, with_headers, place) for kept in arguments
    ]
    with redaction.hiding(lambda: secrets.of_request(task.app, task.name, args, kwargs, options)):
        return first_that_works(builders, cause)
