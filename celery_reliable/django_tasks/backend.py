"""``ReliableBackend``. It imports what needs models late, as `declaring` does."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from ..calls.event_loops import outside_loop
from ..integrations.protocols import App
from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..policy.backoff import DEFAULT_BACKOFF, Backoff
from . import apis, choices, declaring
from .options import read_backoff
from .routing import route

if TYPE_CHECKING:
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import Task
else:
    BaseTaskBackend = apis.preferred().backend_class


class ReliableBackend(BaseTaskBackend):
    """Runs Django's ``@task`` functions as jobs. See docs/django-tasks.md."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True
    #: What `hooks` looks for.
    load_reliable_tasks = staticmethod(declaring.discover)

    def __init__(self, alias: str, params: Any) -> None:
        super().__init__(alias, params)
        self.api = apis.of_caller()
        self.task_class = self.api.base.Task
        self.api.backend_class.register(type(self))

    @cached_property
    def backoff(self) -> Backoff | None:
        return read_backoff(self.alias, self.options)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        try:
            read_backoff(self.alias, self.options)
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), id="celery_reliable.E006")]
        return []

    def validate_task(self, django_task: Any) -> None:
        """Django calls this for each task that it makes, which is how we learn of them."""
        self.api.backend_class.validate_task(self, django_task)
        if django_task.name == "<lambda>":
            raise self.api.invalid_task("A worker finds a task by its name, and a lambda has none.")
        backoff = None
        with suppress(ImproperlyConfigured):  # or the check that reports it could not run
            backoff = self.backoff
        declaring.declare(django_task, backoff)

    def enqueue(self, task: "Task[..., Any]", args: Any, kwargs: Any) -> Any:
        self.validate_task(
            chosen := task if task.backend == self.alias else task.using(backend=self.alias)
        )
        args, kwargs = self.api.normalize_json(args), self.api.normalize_json(kwargs)
        app = get_current_app()
        send = self._run_eagerly if app.conf.task_always_eager else self._store
        return outside_loop(
            partial(send, self._with_our_backoff(app, chosen), chosen, args, kwargs)
        )

    def _with_our_backoff(self, app: App, chosen: Any) -> Any:
        """The app's task, or a copy if it was declared on a backend with another backoff."""
        found, backoff = app.tasks[chosen.module_path], self.backoff
        if not isinstance(found, declaring.DjangoApiTask):
            raise self.api.invalid_task(f"A Celery task already has the name {found.name}.")
        options = found.reliable
        rules = replace(
            options.rules, backoff=backoff or DEFAULT_BACKOFF, errors_are_final=backoff is None
        )
        if rules == options.rules:
            return found
        copy: Any = object.__new__(type(found))
        vars(copy).update(vars(found), reliable=replace(options, rules=rules))
        return copy

    def _store(self, sender: Any, chosen: Any, args: Any, kwargs: Any) -> Any:
        from ..enqueue.enqueuing import after_storing
        from . import results

        options = route(sender.app, chosen, args, kwargs)
        if (eta := chosen.run_after) and timezone.is_naive(eta):
            eta = timezone.make_aware(eta, timezone.get_default_timezone())
        options.update(eta=eta, ignore_result=False, headers={choices.HEADER: choices.dump(chosen)})
        with ExitStack() as stack:
            if after_storing:  # under run_immediately, task_enqueued still comes first
                after_storing.append(lambda: None)
                stack.callback(after_storing.pop)
            job_id = sender.apply_async(args, kwargs, **options).id
        result = results.of_call(chosen, job_id, args, kwargs)
        self.api.signals.task_enqueued.send(type(self), task_result=result)
        if after_storing:
            after_storing[-1]()
            result.refresh()
        return result

    def _run_eagerly(self, sender: Any, chosen: Any, args: Any, kwargs: Any) -> Any:
        from ..enqueue.calls import new_id
        from ..execution.eager import RULES
        from . import results, running

        result = results.of_call(chosen, new_id(), args, kwargs)
        self.api.signals.task_enqueued.send(type(self), task_result=result)
        headers = {choices.HEADER: choices.dump(chosen), running.IN_MEMORY: result}
        headers[RULES] = sender.reliable.rules  # Celery runs the app's task, and not our copy
        sender.apply(args, kwargs, task_id=result.id, headers=headers)
        return result

    def get_result(self, result_id: str) -> Any:
        return outside_loop(partial(self._read, result_id))

    def _read(self, result_id: str) -> Any:
        from ..broker.message import Message
        from ..enqueue.calls import is_usable
        from ..models.base import MAX_ID
        from . import results

        app, job_id = get_current_app(), str(result_id)
        rows = results.read_rows(job_id) if is_usable(job_id, MAX_ID) else None
        if rows and rows[0].task not in declaring.declared:
            load_tasks(app)
        if rows is None or (name := rows[0].task) not in declaring.declared:
            raise self.api.exceptions.TaskResultDoesNotExist(result_id)
        header, args, kwargs = None, (), dict[str, Any]()
        with suppress(ValueError):  # a job with a damaged message has still failed
            message = Message.load(rows[0].message)
            header = message.headers.get(choices.HEADER)
            args, kwargs, _ = message.payload(["json", *app.conf.accept_content])
        return results.of_rows(declaring.as_chosen(name, header), rows, args, kwargs)
