"""How a reliable task relates to its app's own task class, which is Celery's ``task_cls``."""

from collections.abc import Callable
from typing import Any, Generic

from django.core.exceptions import ImproperlyConfigured

from ..integrations.protocols import Task
from ..integrations.tasks import app_of_new_class, is_made_by_decorator

OUR_RETRYING = ("backoff", "retry_on", "give_up_on")


def join(cls: Any, reliable: type) -> None:
    """Give a new task class the bases that it should have. `reliable` is `ReliableTask`."""
    if (app := app_of_new_class(cls)) is None:
        return
    project = app.Task
    if not issubclass(cls, project):
        if is_made_by_decorator(cls):  # a hand-written class has the bases that it names
            _build_on(cls, project, reliable)
    elif issubclass(project, reliable):
        if cls.__module__.startswith("celery."):
            _keep_plain(cls, reliable)
        elif "converted" not in vars(cls):
            cls.converted = True


def _build_on(cls: Any, project: type, reliable: type) -> None:
    # The project's class goes ahead of ours, so that its overrides wrap them as they wrap Celery's.
    members: dict[str, Any] = {"__module__": __name__}
    own = [base for base in cls.__mro__ if base not in reliable.__mro__]
    if any(name in vars(base) for base in own for name in OUR_RETRYING):
        # The task's own choice comes before the project's defaults.
        members |= {"autoretry_for": (), "max_retries": vars(reliable)["max_retries"]}
    bridge = type("ReliableTask", (project, reliable), members)
    try:
        cls.__bases__ = (*(base for base in cls.__bases__ if base is not reliable), bridge)
    except TypeError as error:
        if not issubclass(cls, project.__bases__[0]):  # else it has both, in an order of its own
            raise ImproperlyConfigured(
                f"Task {cls.name} cannot build on both its base and the app's task_cls: {error}"
            ) from None
    else:
        cls.borrowed_bases = frozenset(project.__mro__)


def _keep_plain(cls: Any, reliable: type) -> None:
    """Celery's own tasks are the plumbing of canvases, and poll or finish within moments."""
    cls.__bases__ = tuple(
        base for base in cls.__mro__ if not issubclass(base, reliable) and base is not Generic
    )


def override(task: Task, name: str) -> Any:
    """The method `name` as the app's class defines it for this task, or None."""
    for base in task.app.Task.__mro__:
        package = base.__module__.partition(".")[0]
        if name in vars(base) and package not in ("celery", "celery_reliable", "builtins"):
            return vars(base)[name] if isinstance(task, base) else None
    return None


def call_in_place_of_body(task: Task, action: Callable[[], object], args: Any, kwargs: Any) -> None:
    """Run `action` inside the ``__call__`` of the app's class, which may enter a tenant."""
    if (call := override(task, "__call__")) is None:
        action()
        return
    outcomes: list[Exception | None] = []

    def run(*_: Any, **__: Any) -> None:
        try:
            action()
            outcomes.append(None)
        except Exception as error:
            outcomes.append(error)
            raise

    stand_in = object.__new__(type(task))
    vars(stand_in).update(vars(task), run=run)
    call(stand_in, *args, **kwargs)
    if None not in outcomes:  # it has swallowed the error, or skipped the call
        raise (outcomes and outcomes[-1]) or RuntimeError(
            f"{call.__qualname__} did not run the hook"
        )
