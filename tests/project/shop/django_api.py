"""Tasks of Django's API. They are declared once for each package of it that is installed."""

import builtins
import os
import signal
import sys
from importlib import import_module
from importlib.util import find_spec
from types import FunctionType, SimpleNamespace

from django.test import override_settings

from celery_reliable import current_job

from .journal import first_time, note, wait_at
from .models import Entry

OURS = "celery_reliable.django_tasks.ReliableBackend"
PACKAGES = [name for name in ("django.tasks", "django_tasks") if find_spec(name)]


def backends(package):
    return {
        "default": {"BACKEND": OURS, "QUEUES": ["default", "mail"]},
        "retrying": {"BACKEND": OURS, "OPTIONS": {"backoff": [0, 0]}},
        "other": {"BACKEND": f"{package}.backends.dummy.DummyBackend"},
    }


class Declined(Exception):
    pass


def echo(*args, **kwargs):
    note("start", args[0] if args else "")
    return args, kwargs


def fails(context, times):
    if context.attempt <= times:
        raise (Declined, KeyError)[context.attempt % 2 == 0]("no\nother.Declined: no")
    return context.attempt, context.task_result.id, context.task_result.status


async def naps(name):
    job = current_job()
    await job.step("write", lambda: Entry.objects.create(name=name).pk)
    await job.sleep("nap", 0.01)
    return await Entry.objects.filter(name=name).acount()


def dies(name, always=False):
    if always or first_time(name):
        os.kill(os.getpid(), signal.SIGKILL)


def exits():
    sys.exit(3)


def hangs():
    wait_at("never")


def returns_a_set():
    return {1}


def returns_itself():
    (value := []).append(value)
    return value


def raises(name):
    raise getattr(builtins, name)("no")


def logs_in(user, password):
    if not user:
        raise Declined(f"{password} is nobody's")
    return user


def mails():
    pass


def elsewhere():
    return "ran"


def undeclared():
    note("start", "undeclared")


def noting(signal_name):
    def receiver(sender, task_result, **_):
        details = {"status": task_result.status, "sender": sender.__name__}
        note(signal_name, task_result.id, **details, errors=len(task_result.errors))

    return receiver


def declare(package):
    api, tasks = import_module(package), SimpleNamespace()
    options = {
        fails: {"takes_context": True},
        mails: {"queue_name": "mail", "priority": 100},
        elsewhere: {"backend": "other"},
        raises: {"backend": "retrying"},
    }
    plain = (echo, naps, dies, exits, hangs, returns_a_set, returns_itself, logs_in)
    for function in (*plain, *options):
        own = FunctionType(function.__code__, globals(), argdefs=function.__defaults__)
        own.__qualname__ = f"{package.replace('.', '')}_{function.__name__}"
        globals()[own.__qualname__] = declared = api.task(**options.get(function, {}))(own)
        setattr(tasks, function.__name__, declared)
    for name in ("task_enqueued", "task_started", "task_finished"):
        getattr(import_module(f"{package}.signals"), name).connect(noting(name), weak=False)
    return tasks


TASKS = {}
for _package in PACKAGES:
    import_module(f"{_package}.signals")
    with override_settings(TASKS=backends(_package)):
        TASKS[_package] = declare(_package)
