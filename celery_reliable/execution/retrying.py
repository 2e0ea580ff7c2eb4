"""``self.retry()``."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from celery.exceptions import MaxRetriesExceededError, Reject, Retry

from ..broker.message import SCHEDULED_FOR
from ..calls.collector import Collector
from ..calls.errors import describe, final
from ..db.retries import retry_while_down
from ..enqueue.calls import Call, moment, new_id
from ..exceptions import GiveUp
from ..integrations.protocols import Task
from ..ledger.attempts import AttemptResult
from ..ledger.claims import Claim
from ..ledger.rows import key_of
from ..models import Key, Kind, Outcome, Reason
from ..policy.envelope import compact
from ..policy.keys import digest
from .verdicts import steers


def call_retry(task: Task, celery_retry: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Celery's own ``retry``, whose limit is final."""
    cause = options["exc"]
    if cause is not None and steers(task, cause):
        raise cause
    try:
        return celery_retry(**options)
    except Reject as error:  # how Celery reports that the new arguments cannot be sent
        if isinstance(error.reason, Exception):
            raise final(error.reason) from None
        raise
    except Exception as error:
        if isinstance(error, MaxRetriesExceededError) and error is not cause:
            error.args = (f"Can't retry {task.name}",)  # Celery's text ignores argsrepr
        if error is cause or isinstance(error, MaxRetriesExceededError):
            final(error, Reason.EXHAUSTED)
        raise


class _Asked(NamedTuple):
    call: Call
    options: dict[str, Any]

    @property
    def has_new_arguments(self) -> bool:
        return _has_new_arguments(self.options)


def _has_new_arguments(options: dict[str, Any]) -> bool:
    return options["args"] is not None or options["kwargs"] is not None


def key_under(claim: Claim, kind: Kind) -> Key | None:
    return retry_while_down(partial(key_of, claim.number, kind)) if claim.kinds & kind else None


class Retries:
    """What an attempt has asked of ``self.retry()``.

    It is only noted, because in an `AtomicTask` a write made now would roll back. The job itself
    makes one of the retries, and each further one becomes a job of its own.
    """

    def __init__(self, task: Task, claim: Claim, earlier: int) -> None:
        self.task, self.claim = task, claim
        #: Retries that a message had behind it when its job was made.
        self.earlier = earlier
        self.asked: list[_Asked] = []
        self.number = 0

    def ask(self, celery_retry: Callable[..., Any], options: dict[str, Any]) -> Any:
        task, claim, request = self.task, self.claim, self.task.request
        if options["countdown"] is None and not (options["eta"] or task.reliable.celery_delay):
            options["countdown"] = claim.rules.backoff.wait_after(claim.attempts)
        headers = options["headers"] = {**(options.get("headers") or request.headers or {})}
        headers["retries"], self.number = self.earlier, request.retries + 1
        if request.scheduled_for:
            headers[SCHEDULED_FOR] = request.scheduled_for.isoformat()
        with Collector() as collected:
            collected.with_keys = _has_new_arguments(options)
            if not collected.with_keys:  # keep the text that stands for them: it may hide secrets
                options = {name: request.get(name) for name in ("argsrepr", "kwargsrepr")} | options
            retry = call_retry(
                task, celery_retry, options | {"producer": collected, "throw": False}
            )
            if not collected:  # an override has put the call off, until a commit that may not come
                call = retry.sig
                task.apply_async_without_overrides(call.args, call.kwargs, **call.options)
                collected.made_up_for = True
        if collected:
            self._note(_Asked(collected[0], options))
        if options["throw"]:
            raise retry
        return retry

    def _note(self, asked: _Asked) -> None:
        if not asked.has_new_arguments:  # the same call again, however often it is asked for
            self.asked = [asked, *(other for other in self.asked if other.has_new_arguments)]
            return
        job = asked.call.job
        # The job keeps its own key's lock, so it would run beside the other key's jobs.
        for kind, key in ((Kind.ORDERING, job.ordering_key), (Kind.DEBOUNCE, job.debounce_key)):
            if not self.asked and key is not None and self._has_other_key(kind, key):
                raise GiveUp(
                    f"self.retry() cannot move a job to the {kind.label.lower()} key "
                    f"{job.shown(key)!r}. Use self.replace(), or enqueue a new job."
                )
        self.asked.append(asked)

    def _has_other_key(self, kind: Kind, text: str) -> bool:
        key = key_under(self.claim, kind)
        return key is not None and key.digest != digest(text)

    def as_error(self) -> Retry:
        return Retry(exc=self.asked[0].options["exc"])

    def own_retry(self, error: Retry) -> AttemptResult:
        """The job's own retry."""
        wait = self.asked[0].call.job.due
        if isinstance(wait, datetime):
            wait = max(wait.timestamp() - time.time(), 0)
        failure = describe(error.exc or error)
        options = self.task.reliable
        moves = (self.claim.rules.breaker or options.limits) and self.asked[0].has_new_arguments
        new_call = self.asked[0].call.job if moves else None
        return AttemptResult(
            Outcome.FAILED, failure, wait or 0, Reason.EXHAUSTED, True, self._revised(), new_call
        )

    def _revised(self) -> dict[str, Any]:
        """What its retry changes in the job's row."""
        asked, claim = self.asked[0], self.claim
        job, rules = asked.call.job, claim.rules
        revised = {"message": compact(job.message), "queue": job.queue, "priority": job.priority}
        # Celery's limit may allow more attempts than the backoff.
        beyond = rules.celery_retries or claim.attempts >= rules.backoff.attempts
        rules = replace(rules, secrets=job.rules.secrets, place=job.rules.place)
        revised["stored_rules"] = replace(rules, celery_retries=beyond, requeued=False).stored
        if "expires" in asked.options:
            expires = asked.call.message.headers["expires"]
            revised["expires_at"] = expires and moment(self.task.app, expires)
        return revised

    def further(self, *, job_retries: bool) -> list[Call]:
        """The retries that the job does not make itself, as calls of their own."""
        others = self.asked[1:] if job_retries else self.asked
        return [self._as_own_job(asked) for asked in others if asked.has_new_arguments]

    def _as_own_job(self, asked: _Asked) -> Call:
        """It keeps the links. The job's key, and its place in a chain or chord, are the job's."""
        call, cause = asked.call, asked.options["exc"]
        message = call.message.with_id(new_id(), retries=self.number, group=None, group_index=None)
        args, kwargs, canvas = message.payload([message.content_type])
        if canvas.get("chain") or canvas.get("chord"):
            message = message.with_payload(args, kwargs, canvas | {"chain": None, "chord": None})
        fresh = {"id": message.headers["id"], "message": message.dump(), "revision": 0}
        job = replace(call.job, **fresh, idempotency_key=None, arguments_digest=None)
        job.debounce_key = None
        job.rules = replace(job.rules, is_retry=True)
        job.error = describe(cause or Retry()).error
        return Call(job, message, call.result, [])
