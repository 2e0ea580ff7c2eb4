"""``revoke()`` cancels the job."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from celery.utils.functional import maybe_list

from ..broker import sending
from ..calls.event_loops import blocking, in_event_loop
from ..db.connections import connection
from ..integrations.protocols import App
from ..ledger import interventions
from ..ledger.rows import UNFINISHED
from ..models import Job, Reason

logger = logging.getLogger("celery_reliable")


def revoke(app: App, task_ids: Any, revision: int | None = None) -> None:
    ids = [str(task_id) for task_id in maybe_list(task_ids) or ()]
    for job_id in list(
        Job.objects.filter(id__in=ids, state__in=UNFINISHED).values_list("id", flat=True)
    ):
        with suppress(interventions.Refused):
            job = interventions.cancel(job_id, Reason.REVOKED, revision)
            connection().on_commit(partial(sending.after_change, app, job), robust=True)


def revoke_from_caller(app: App, task_ids: Any) -> None:
    try:
        cancel = partial(revoke, app, task_ids)
        blocking(cancel) if in_event_loop() else cancel()
    except Exception as error:  # plain tasks are revoked this way too, and need no database
        logger.warning("Only the workers that are up will hear this revoke: %r", error)
