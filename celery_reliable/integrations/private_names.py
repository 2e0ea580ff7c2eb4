"""The undocumented names that we rely on. Any release of their libraries may drop one."""

import inspect
import re
from importlib import import_module
from importlib.metadata import version
from pkgutil import resolve_name

from django.core.exceptions import ImproperlyConfigured

KNOWN_VERSIONS = "5.5 to 5.7"
KNOWN_ASGIREF = "3.8 to 3.14"
_LIBRARIES = ("celery", "kombu", "billiard", "asgiref")

#: By the module or class that has them.
ATTRIBUTES = {
    "asgiref.sync": "_restore_context",
    "asgiref.sync:AsyncToSync": "executors",
    "asgiref.sync:SyncToAsync": "context_to_thread_executor thread_sensitive_context threadlocal",
    "billiard.common": "_should_have_exited",
    "celery._state": "_set_current_app _task_stack get_current_task get_current_worker_task",
    "celery.app.control:Control": "revoke",
    "celery.app.task:Task": "__trace__ _app _get_exec_options on_replace replace",
    "celery.app.trace": "ExceptionInfo",
    "celery.app.trace:TraceInfo": "handle_ignore",
    "celery.backends.base:BaseKeyValueStoreBackend": "_get_task_meta_for",
    "celery.backends.base:Backend": (
        "_call_task_errbacks add_to_chord apply_chord chord_error_from_stack ensure_chords_allowed "
        "on_chord_part_return on_task_call set_chord_size"
    ),
    "celery.canvas": "_chain",
    "celery.canvas:_chain": "prepare_steps",
    "celery.canvas:chord": "run",
    "celery.concurrency.asynpool:AsynPool": "_event_process_exit",
    "celery.fixups.django:DjangoWorkerFixup": "close_database validate_models",
    "celery.local:Proxy": "_get_current_object",
    "celery.result:AsyncResult": "_get_task_meta _maybe_reraise_parent_error _maybe_set_cache",
    "celery.utils.dispatch:Signal": "_live_receivers",
    "celery.utils.functional": "_regen",
    "celery.utils.log": "_in_sighandler",
    "celery.worker.consumer.consumer:Consumer": (
        "on_connection_error_after_connected on_unknown_task update_strategies"
    ),
    "celery.worker.control:Panel": "data",
    "celery.worker.request:Request": (
        "_already_cancelled _already_revoked _announce_cancelled _announce_revoked _context"
    ),
    "celery.worker.worker:WorkController": "wait_for_soft_shutdown",
    "kombu.transport.redis:Channel": (
        "_create_client _disconnect_pools _do_restore_message _get_message_priority _q_for_pri "
        "conn_or_acquire"
    ),
    "kombu.transport.redis:QoS": "_delivered restore_by_tag restore_unacked",
    "kombu.transport.virtual:Channel": "_size",
    "kombu.transport.virtual:Transport": "_deliver",
}

#: Only instances have these, so we look for them in the source of the module that sets them.
INSTANCE_ATTRIBUTES = {
    "asgiref.sync": "main_event_loop",
    "billiard.pool": "_cache _soft_timeout _timeout",
    "celery.concurrency.asynpool": "_payload",
    "celery.concurrency.prefork": "_pool",
    "celery.worker.consumer.consumer": "on_task_request",
    "celery.app.base": "__header__ _backend_cache _decorated task_fun",
    "celery.bootsteps": "on_stopped",
    "celery.result": "_cache",
    "celery.schedules": (
        "_orig_minute _orig_hour _orig_day_of_month _orig_month_of_year _orig_day_of_week"
    ),
    "kombu.message": "_decoded_cache",
    "kombu.transport.virtual.base": "_raw",
}


def require_private_names() -> None:
    missing = [
        f"{owner.replace(':', '.')}.{name}"
        for table, exists in ((ATTRIBUTES, _has_attribute), (INSTANCE_ATTRIBUTES, _is_in_source))
        for owner, names in table.items()
        for name in names.split()
        if not exists(owner, name)
    ]
    if missing:
        installed = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
        raise ImproperlyConfigured(
            f"celery_reliable needs {', '.join(missing)}, which the installed versions lack "
            f"({installed}). Celery {KNOWN_VERSIONS} is known to work, and so is asgiref "
            f"{KNOWN_ASGIREF}. Install such versions, or upgrade celery-reliable."
        )


def _has_attribute(owner: str, name: str) -> bool:
    try:
        return hasattr(resolve_name(owner if ":" in owner else f"{owner}:"), name)
    except (ImportError, AttributeError):
        return False


def _is_in_source(module: str, name: str) -> bool:
    try:
        source = inspect.getsource(import_module(module))
    except ImportError:
        return False
    except OSError:  # installed as bytecode only, so we cannot tell
        return True
    return bool(re.search(rf"\b{name}\b", source))
