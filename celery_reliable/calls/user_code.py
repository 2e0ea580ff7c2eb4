"""Guards around bodies and hooks, which may fork or leave a transaction open."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from django.db import Error, connections
from django.db.transaction import TransactionManagementError

from ..conf import settings
from ..db.connections import is_shared

T = TypeVar("T")
logger = logging.getLogger("celery_reliable")


def guarded(code: Callable[[], T]) -> T:
    """Run user code. A block that it leaves open ends as it would have in a ``with``."""
    pid, connection = os.getpid(), connections[settings().database]
    depth = len(connection.atomic_blocks)
    try:
        value = code()
    except BaseException as error:
        if os.getpid() != pid:
            _end_fork(error)
        _roll_back(connection, depth)
        raise
    if os.getpid() != pid:
        _end_fork(SystemExit())
    _commit(connection, depth)
    return value


def _end_fork(error: BaseException) -> NoReturn:
    """A child shares its parent's claim and sockets, so it must not unwind through our code."""
    status = error.code if isinstance(error, SystemExit) else 1
    try:
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(status, int | None):
            print(status, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status if isinstance(status, int) else int(status is not None))


def _commit(connection: Any, depth: int) -> None:
    if not (blocks := connection.atomic_blocks[depth:]):
        return
    if connection.needs_rollback:
        _roll_back(connection, depth)
        raise TransactionManagementError("The task left a failed transaction.atomic() open")
    logger.warning("A task left transaction.atomic() open, so it ends now, with the task")
    with ExitStack() as stack:
        for block in blocks:
            stack.push(block)


def _roll_back(connection: Any, depth: int) -> None:
    for block in reversed(connection.atomic_blocks[depth:]):
        logger.error("A task left transaction.atomic() open, so it is rolled back")
        with suppress(Error):
            block.__exit__(Error, None, None)


def leave_earlier_tasks_blocks() -> None:
    if not is_shared():
        _roll_back(connections[settings().database], 0)


@contextmanager
def autocommitting() -> Iterator[None]:
    """With ``AUTOCOMMIT`` off, ``atomic()`` is only a savepoint and would commit nothing."""
    connection = connections[settings().database]
    if is_shared() or connection.in_atomic_block or connection.get_autocommit():
        yield
        return
    connection.commit()
    connection.set_autocommit(True)
    try:
        yield
    finally:
        if connection.connection:
            with suppress(Error):
                connection.set_autocommit(False)
