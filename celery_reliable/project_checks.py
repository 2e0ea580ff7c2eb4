"""System checks of how a project's own ways meet the package."""

from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.core import checks

from .integrations.state import get_current_app
from .tasks.base import ReliableTask

_W002 = "celery_reliable.W002"


def check_task_class(**_: Any) -> list[checks.CheckMessage]:
    app = get_current_app()
    if not (app.autofinalize or app.finalized) or not issubclass(app.Task, ReliableTask):
        return []
    from .integrations.tasks import load_tasks

    try:
        tasks = load_tasks(app)
    except Exception as error:  # a module may need what only workers have, or migrated tables
        return [checks.Warning(f"Cannot tell which tasks stay plain: {error!r}", id=_W002)]
    plain = sorted(
        name
        for name, task in tasks.items()
        if not (isinstance(task, ReliableTask) or type(task).__module__.startswith("celery."))
    )
    message = (
        "task_cls makes tasks reliable, but these have a base of their own and stay plain: "
        + ", ".join(plain)
    )
    hint = "To convert one, add the app's class to its base: class Base(Theirs, app.Task)."
    return [checks.Warning(message, hint, id=_W002)] if plain else []


def check_tenant_apps(**_: Any) -> list[checks.CheckMessage]:
    if not any(
        name.partition(".")[0] == "celery_reliable"
        for name in getattr(django_settings, "TENANT_APPS", ())
    ):
        return []
    message = "celery_reliable is in TENANT_APPS, so jobs would go to tables that no worker reads."
    return [checks.Error(message, "List it in SHARED_APPS only.", id="celery_reliable.E004")]


def check_model_names(**_: Any) -> list[checks.CheckMessage]:
    """The shell imports every model, and of two with one name, that of the earlier app."""
    ours, hidden = set(), []
    for model in apps.get_models():
        if model._meta.app_label == "celery_reliable":
            ours.add(model.__name__)
        elif model.__name__ in ours:
            hidden.append(model._meta.label)
    message = f"In manage.py shell, celery_reliable's models hide these: {', '.join(hidden)}"
    hint = 'Move "celery_reliable" to the end of INSTALLED_APPS.'
    return [checks.Warning(message, hint, id="celery_reliable.W003")] if hidden else []
