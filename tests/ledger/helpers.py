"""What a worker and a sweeper do, one step at a time."""

from celery.result import AsyncResult

from celery_reliable.broker.after_commit import after_success
from celery_reliable.db.connections import shared
from celery_reliable.integrations.state import get_current_app
from celery_reliable.ledger import attempts, claims
from celery_reliable.ledger.attempts import AttemptResult, Success
from celery_reliable.ledger.claims import ClaimRequest
from celery_reliable.ledger.limits import starts
from celery_reliable.maintenance import duties
from celery_reliable.models import Job, Outcome, Phase
from celery_reliable.policy.text import Failure
from tests.project.shop.journal import notes
from tests.site import job


def order():
    return [run["name"] for run in notes("start")]


def sent():
    ids = Job.objects.filter(phase=Phase.SENT).order_by("number").values_list("id", flat=True)
    return [AsyncResult(job_id) for job_id in ids]


def claim(result):
    row = job(result)
    return claims.claim([ClaimRequest(row.id, row.revision, row.id[-12:], "w", 10, row.kinds)])[0]


def finish(result, *, tell=False):
    """Run a job, and do what follows at once. With `tell`, record when its body began."""
    running = claim(result)
    assert attempts.succeed([Success(running)])
    if tell:
        starts.record([starts.Start(running.number, running.token, 0)])
    with shared():
        after_success(get_current_app(), [running])


def fail(result, wait):
    failed = AttemptResult(Outcome.FAILED, Failure("no"), wait)
    assert attempts.record(result.id, claim(result).token, failed)


def sweep():
    for _ in range(100):
        if not duties.do_due(duties.Sweep(), duties.read_due_work()):
            return
    raise AssertionError("the sweeper never comes to rest")
