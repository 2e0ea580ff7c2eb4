"""Whether this process's worker has been told to stop."""

from celery.platforms import EX_FAILURE
from celery.utils import log
from celery.worker import state


def is_shutting_down() -> bool:
    """A soft shutdown waits inside its signal handler, and sets its flag only afterwards."""
    return bool(log._in_sighandler) or _is_set(state.should_stop) or is_cold_shutdown()


def is_cold_shutdown() -> bool:
    """Any other is warm. The remote command sets no flag at all."""
    return _is_set(state.should_terminate)


def mark_cold_shutdown() -> None:
    """Under gevent, the signal's handler may run in a body that it cancels, and die with it.

    Celery 5.5 has not set its flag by then, so the worker would go on.
    """
    if log._in_sighandler and not is_cold_shutdown():
        state.should_terminate = EX_FAILURE


def _is_set(flag: object) -> bool:
    return flag is not None and flag is not False  # it is an exit status, which may be 0
