"""What differs between Celery's pools: where a body runs, and how it can be stopped."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from billiard.pool import SIG_SOFT_TIMEOUT
from celery.concurrency.asynpool import AsynPool
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.concurrency.solo import TaskPool as SoloPool
from celery.worker import strategy

from .protocols import App, Task

#: Seconds that a process has to end by itself, as at Celery's own hard time limit.
TERM_GRACE = 0.1
_POOL_LOOKS_EVERY = 5


def is_prefork(pool: Any) -> bool:
    return isinstance(pool, PreforkPool)


def is_solo(pool: Any) -> bool:
    return isinstance(pool, SoloPool)


def is_gevent(pool: Any) -> bool:
    module = sys.modules.get("celery.concurrency.gevent")
    return module is not None and isinstance(pool, module.TaskPool)


class _With:
    """An object with some of its attributes replaced."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        vars(self).update(replaced, original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def strategy_with(
    task: Task,
    app: App,
    consumer: Any,
    on_task_request: Callable[[Any], None],
    apply_async: Callable[..., Any],
    **options: Any,
) -> Any:
    """Celery's strategy, with these in place of the consumer's and the pool's own."""
    pool = _With(consumer.pool, apply_async=apply_async)
    ours = _With(consumer, pool=pool, on_task_request=on_task_request)
    return strategy.default(task, app, ours, **options)


def time_limits(pool: Any, soft: float | None, hard: float | None) -> tuple[Any, Any]:
    """Those that a call's pool would enforce, of its own and the worker's."""
    soft, hard = soft or pool.options.get("soft_timeout"), hard or pool.options.get("timeout")
    if is_prefork(pool):
        return soft, hard
    return None, hard if is_gevent(pool) else None


def apply_untimed(pool: Any, target: Any, args: Any, **options: Any) -> Any:
    """The pool's clock cannot be stopped while a job waits for the ledger, so we keep our own."""
    if is_gevent(pool):
        options["timeout"] = 0
    if not is_prefork(pool):
        return pool.apply_async(target, args, **options)
    try:
        result = pool.apply_async(target, args, **options)
    except Exception:  # it could not be pickled, and the pool would wait for it at shutdown
        for job in list(pool._pool._cache.values()):
            if job.correlation_id == options["correlation_id"] and not hasattr(job, "_payload"):
                job.discard()
        raise
    if result is not None:
        result._timeout = result._soft_timeout = 0  # None would mean the worker's limits
    return result


def signal_soft_limit(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, SIG_SOFT_TIMEOUT)


def ignore_soft_limit() -> Callable[[], object]:
    """In a pool process's main thread, until the returned function is called."""
    before = signal.signal(SIG_SOFT_TIMEOUT, signal.SIG_IGN)
    return lambda: signal.signal(SIG_SOFT_TIMEOUT, before)


def end_process(pid: int, *, at_once: bool) -> None:
    """With its group, if the body has made it the leader of one."""
    with suppress(ProcessLookupError, PermissionError):
        kill = os.killpg if os.getpgid(pid) == pid else os.kill
        kill(pid, signal.SIGKILL if at_once else signal.SIGTERM)


def descendants(pid: int) -> list[int]:
    """The programs that a process has started, and theirs. Only Linux tells."""
    found = []
    with suppress(OSError):  # it has ended
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                found += [child, *descendants(child)]
    return found


def is_alive(pid: int) -> bool:
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


def current_greenlet() -> Any:
    return sys.modules["gevent"].getcurrent()


def raise_in(greenlet: Any, error: Callable[[], BaseException | None]) -> None:
    """From any thread. `error` is asked at the last moment, when the greenlet cannot move on."""

    def throw() -> None:
        if not greenlet.dead and (found := error()):
            greenlet.throw(found)

    greenlet.parent.loop.run_callback_threadsafe(throw)


def greenlet_error(time_limit: float | None) -> BaseException:
    """What ends a greenlet, at its time limit or otherwise. ``except Exception`` lets both pass."""
    gevent = sys.modules["gevent"]
    error: BaseException = gevent.Timeout(time_limit) if time_limit else gevent.GreenletExit()
    return error


def skip_idle_writers(hub: Any) -> None:
    """At each turn of its loop, the pool has the kernel forget every pipe that it is not using."""
    if "remove_writer" in vars(hub):
        return
    remove_writer = hub.remove_writer

    def remove_if_added(fd: Any) -> None:
        if type(fd) is not int or fd in hub.writers:
            remove_writer(fd)

    hub.remove_writer = remove_if_added


def replace_dead_processes_at_once() -> None:
    """A dying process closes its pipes before it has ended.

    The pool may then look too soon, and would not look again for five seconds.
    """
    on_exit = AsynPool._event_process_exit
    if hasattr(on_exit, "__wrapped__"):
        return

    @wraps(on_exit)
    def look_until_gone(pool: Any, hub: Any, process: Any, wait: float = 0.002) -> None:
        on_exit(pool, hub, process)
        if process in pool._pool and wait < _POOL_LOOKS_EVERY:
            hub.call_later(wait, look_until_gone, pool, hub, process, 2 * wait)

    AsynPool._event_process_exit = look_until_gone
