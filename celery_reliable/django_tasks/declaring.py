"""Each Django task is a reliable task under its own path. No other path can be run."""

import inspect
import sys
from contextlib import suppress
from typing import Any

from django.utils.module_loading import autodiscover_modules, import_string

from ..calls.give_up_hook import GivenUpJob
from ..integrations.protocols import App
from ..integrations.tasks import is_success_watched
from ..policy.backoff import DEFAULT_BACKOFF, Backoff
from ..policy.parameters import signature_of
from ..tasks.base import ReliableTask
from ..tasks.decorator import reliable_task
from . import apis, choices
from .routing import route

#: Django's task objects, by path.
declared: dict[str, Any] = {}


def our_backends(api: apis.Api) -> list[Any]:
    """Other backends are not made, as they may connect, or work only with the other API."""
    found = []
    for alias, params in api.backends.settings.items():
        with suppress(ImportError, LookupError):  # for Django to report
            if hasattr(import_string(params["BACKEND"]), "load_reliable_tasks"):
                found.append(api.backends[alias])
    return found


def as_chosen(name: str, header: Any) -> Any:
    aliases = [backend.alias for backend in our_backends(apis.of_task(declared[name]))]
    return choices.load(declared[name], header, aliases)


class DjangoApiTask(ReliableTask[..., Any]):
    """It imports what needs models late, as a task may be declared while they are loaded."""

    typing = False  # in Django, wrong arguments are an error of the attempt
    ignore_result = False

    @property
    def as_called(self) -> Any:
        header = self.request.get(choices.HEADER) or (self.request.headers or {}).get(
            choices.HEADER
        )
        return as_chosen(self.name, header)

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        if choices.HEADER not in (options.get("headers") or {}):  # from the inbox or a schedule
            options = route(self.app, declared[self.name], args, kwargs) | options
        return super().apply_async(args, kwargs, *more, **options)

    def is_success_watched(self) -> bool:
        api = apis.of_task(declared[self.name])
        return api.is_end_watched() or is_success_watched(self, DjangoApiTask)

    def on_success(self, value: Any, *call: Any) -> None:
        from . import running

        running.succeeded(self.request, value)
        super().on_success(value, *call)


def _gave_up(task: DjangoApiTask, job: GivenUpJob) -> None:
    from . import running

    running.gave_up(task.as_called, task.request, job)


def declare(django_task: Any, backoff: Backoff | None) -> None:
    name, function = django_task.module_path, django_task.func
    if (known := declared.get(name)) is None:
        # With no backoff of the project's, ours counts only crashes.
        options: dict[str, Any] = {"backoff": backoff or DEFAULT_BACKOFF}
        options |= {"on_give_up": staticmethod(_gave_up), "errors_are_final": backoff is None}
        reliable_task(name=name, base=DjangoApiTask, bind=True, **options)(_body(django_task))
    if known is None or known.func is not function:  # its module has been reloaded
        declared[name] = django_task


def _body(django_task: Any) -> Any:
    """It has the function's parameters, for masking, keys and `Job.arguments`."""

    def run(task: DjangoApiTask, /, *args: Any, **kwargs: Any) -> Any:
        from . import running

        return running.run(task.as_called, task.request, args, kwargs)

    function, kind = django_task.func, inspect.Parameter
    own = [
        each.replace(annotation=kind.empty) for each in signature_of(function).parameters.values()
    ]
    first = kind("reliable_self", kind.POSITIONAL_ONLY)
    vars(run)["__signature__"] = inspect.Signature([first, *own[django_task.takes_context :]])
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(run, name, getattr(function, name))
    run.__annotations__ = {}
    return run


def discover(app: App) -> None:
    """Import the modules that have tasks, and declare those of other backends too.

    Any of them may be sent to one of ours, with ``using(backend=...)``.
    """
    autodiscover_modules("tasks")
    for module in app.loader.default_modules:
        app.loader.import_task_module(module)
    for api in apis.in_use():
        ours = our_backends(api)
        backoffs = [backend.backoff for backend in ours]  # wrong OPTIONS stop a worker
        if 0 < len(ours) < len(api.backends.settings):
            for django_task in _module_level_instances(api.base.Task):
                declare(django_task, backoffs[0])


def _module_level_instances(kind: type) -> list[Any]:
    # By type(), as isinstance() would evaluate lazy objects.
    modules = [each for each in list(sys.modules.values()) if type(each) is type(sys)]
    values = (value for module in modules for value in list(vars(module).values()))
    return [value for value in values if issubclass(type(value), kind)]
