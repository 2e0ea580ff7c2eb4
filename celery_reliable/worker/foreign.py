"""Messages whose jobs this worker's ledger does not have."""

import logging
from typing import Any

from ..db.naming import ledger_name
from ..db.retries import retry_while_down
from ..models import Job
from ..policy.text import printable

logger = logging.getLogger("celery_reliable")


def report_if_foreign(job_id: str, mark: dict[str, Any]) -> None:
    """For a message that has claimed nothing. Most are only copies, of which nothing is said."""
    if retry_while_down(lambda: Job.objects.filter(id=job_id).exists(), patience=0):
        return
    ours, theirs = ledger_name(), mark.get("ledger")
    if theirs in (ours, None):
        line = (
            "The message of job %r is dropped, because the ledger %s has no such job. Either the "
            "job was deleted, or another environment shares this broker."
        )
        logger.warning(line, job_id, ours)
    else:
        line = (
            "The message of job %r is dropped, because it comes from the ledger %s and this "
            "worker's is %s. Most likely two environments, such as staging and production, share "
            "a broker. Give each its own. The other ledger will send the job again."
        )
        logger.error(line, job_id, printable(theirs), ours)
