import json
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar, Self

from django.core.exceptions import ObjectDoesNotExist
from django.db import models
from django.db.models import Q
from django.db.models.functions import Least
from django.db.models.lookups import Exact, GreaterThanOrEqual

from ..db import tenants
from ..db.clock import InstantField, Now
from ..db.columns import AnyTextField, ExactCharField, IsNth, SparseIndex
from ..db.connections import alias
from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..integrations.values import load_payload, load_value
from ..policy.envelope import NO_ARGUMENTS, unpack
from ..policy.keys import digest
from ..policy.parameters import by_name, signature_of
from ..policy.rules import Rules, load_rules
from ..policy.tags import scope_digest, tag_text
from .attempt import Attempt
from .base import MAX_ID, MAX_NAME, LedgerManager, LedgerQuerySet, unindexed_id
from .choices import Hook, Kind, Outcome, Phase, Reason, State
from .delivery import Delivery, delivery_indexes, in_phase
from .follow_up import OWED, FollowUp
from .key import FormerId, Key
from .report import Progress, Report
from .step import Step
from .tag import Tag


class JobQuerySet(LedgerQuerySet["Job"]):
    def filter(self, *args: Any, **lookups: Any) -> Self:
        return super().filter(*args, **_text_as_id(lookups))

    def exclude(self, *args: Any, **lookups: Any) -> Self:
        return super().exclude(*args, **_text_as_id(lookups))

    def unsettled(self) -> Self:
        """Those that have not ended, or that still owe a follow-up."""
        owing = FollowUp.objects.filter(phase__in=OWED).values("job")
        return self.filter(Q(phase__lt=Phase.SUCCEEDED) | Q(number__in=owing))

    def tagged(self, tag: object, *more: object, any_tenant: bool = False) -> Self:
        """Those that have all of these tags, and were enqueued in the caller's tenant."""
        rows = Tag.objects.all()
        if not any_tenant:
            rows = rows.filter(scope=scope_digest(tenants.entered_or_inherited()))
        jobs = self
        for each in (tag, *more):
            jobs = jobs.filter(number__in=rows.filter(digest=digest(tag_text(each))).values("job"))
        return jobs


def _text_as_id(lookups: dict[str, Any]) -> dict[str, Any]:
    """In Django ``pk`` is a model's id, and a job's id is Celery's."""
    if isinstance(lookups.get("pk"), str):
        lookups["id"] = lookups.pop("pk")
    several = lookups.get("pk__in")
    if isinstance(several, list | tuple | set) and any(isinstance(one, str) for one in several):
        lookups["id__in"] = lookups.pop("pk__in")
    return lookups


class JobManager(LedgerManager["Job"]):
    def get_queryset(self) -> JobQuerySet:
        return JobQuerySet(self.model, using=self._db or alias())

    def unsettled(self) -> JobQuerySet:
        return self.get_queryset().unsettled()

    def tagged(self, tag: object, *more: object, any_tenant: bool = False) -> JobQuerySet:
        return self.get_queryset().tagged(tag, *more, any_tenant=any_tenant)


class Job(Delivery):
    """One call of a task. Raw inserts rely on the `db_default` of each column."""

    #: What other tables refer to. It never changes, and follows the order of the calls.
    number = models.BigAutoField(primary_key=True)
    #: Celery's id. A later call may take it, and this job then gets another.
    id = ExactCharField(max_length=MAX_ID, unique=True)
    task = ExactCharField(max_length=MAX_NAME)
    message = models.BinaryField()
    #: Goes up when the message changes, so that older copies on the broker claim nothing.
    #: It starts at random if an earlier job may have had this id.
    revision = models.IntegerField(db_default=0)
    stored_rules = AnyTextField()
    #: The sum of the `Kind` of its keys, so that a job without any never looks for them.
    kinds = models.SmallIntegerField(db_default=0)

    state = models.CharField(max_length=9, choices=State, db_default=State.PENDING.value)
    attempts = models.IntegerField(db_default=0)
    crashes = models.IntegerField(db_default=0)
    #: How often a whole worker went silent while it had a claim on the job.
    deaths = models.SmallIntegerField(db_default=0)
    #: Its latest claim was made before a slot was free for it.
    ahead = models.BooleanField(db_default=False)
    #: Until it ends: it has a `Place` in each of its limits.
    has_places = models.BooleanField(db_default=False)
    worker = ExactCharField(max_length=MAX_NAME, db_default="")

    enqueued_at = InstantField(db_default=Now())
    due_at = InstantField(db_default=Now())
    expires_at = InstantField(null=True)
    finished_at = InstantField(null=True)

    reason = models.CharField(max_length=16, choices=Reason, db_default="")
    error = AnyTextField(db_default="")
    #: The return value, or the exception with which it gave up.
    stored_result = models.BinaryField(null=True)

    #: The ids of the task that started it, and of the first in that line. Unset in a first.
    parent_id = ExactCharField(max_length=MAX_ID, null=True)
    root_id = ExactCharField(max_length=MAX_ID, null=True)
    #: To find a canvas: `root_id`, or in a job that has none, the id of its group.
    family = ExactCharField(max_length=MAX_ID, null=True)
    schedule = models.ForeignKey(
        "Schedule", models.DO_NOTHING, "jobs", null=True, db_constraint=False, db_index=False
    )
    schedule_id: int | None
    scheduled_for = InstantField(null=True)

    #: The database's time when the ledger read this row.
    now: datetime
    follow_up: FollowUp
    former: FormerId
    report: Report
    keys: "models.Manager[Key]"
    steps: "models.Manager[Step]"
    tag_rows: "models.Manager[Tag]"

    objects: ClassVar[JobManager] = JobManager()

    class Meta(Delivery.Meta):
        default_permissions = ("view", "delete")
        permissions = (
            ("view_job_data", "Can view arguments, results and errors"),
            ("retry_job", "Can retry job"),
            ("run_job", "Can run job now"),
            ("cancel_job", "Can cancel job"),
            ("stop_job", "Can stop a job's running body"),
        )
        indexes = (
            *delivery_indexes("reliable_job"),
            SparseIndex(fields=["expires_at"], name="reliable_job_by_expiry"),
            SparseIndex(fields=["schedule", "phase"], name="reliable_job_by_schedule"),
            # Operators' lists.
            models.Index(fields=["enqueued_at"], name="reliable_job_by_time"),
            models.Index(fields=["queue", "enqueued_at"], name="reliable_job_by_queue"),
            models.Index(fields=["task", "enqueued_at"], name="reliable_job_by_task"),
            SparseIndex(fields=["family", "number"], name="reliable_job_by_family"),
        )
        # PostgreSQL parses these anew for every write, so each is as short as it can be.
        constraints = (
            models.CheckConstraint(
                name="reliable_job_phase",
                condition=IsNth("state", "phase", words=[phase.state.value for phase in Phase]),
            ),
            models.CheckConstraint(
                name="reliable_job_finished",
                condition=Exact(
                    Q(finished_at__isnull=False),
                    Q(phase__gte=Phase.SUCCEEDED.value) | in_phase(Phase.STOPPING),
                ),
            ),
            models.CheckConstraint(
                name="reliable_job_claimed",
                condition=~in_phase(Phase.RUNNING, Phase.STOPPING)
                | Q(token__isnull=False, started_at__isnull=False),
            ),
            models.CheckConstraint(
                name="reliable_job_wakes",
                condition=Q(wake_at__isnull=False) | in_phase(Phase.HELD),
            ),
            models.CheckConstraint(
                name="reliable_job_counts",
                condition=GreaterThanOrEqual(Least("attempts", "crashes", "sends"), 0),
            ),
        )

    def __str__(self) -> str:
        return f"{self.task}[{self.id}]"

    def validate_constraints(self, exclude: Any = None) -> None:
        """Left to the database: Django cannot put an object's values into them."""

    @property
    def rules(self) -> Rules:
        return load_rules(self.stored_rules)

    @property
    def status(self) -> str:
        """The state as people are shown it."""
        return self.state.replace("_", " ")

    @property
    def arguments(self) -> dict[str, Any]:
        """By name. Empty once a job that had a secret has succeeded."""
        app, (envelope, body) = get_current_app(), unpack(self.message)
        if body == NO_ARGUMENTS and self.rules.secrets:
            return {}
        accept = ["json", *app.conf.accept_content]
        args, kwargs, _ = load_payload(json.loads(envelope), body, accept)
        task = app.tasks.get(self.task) or load_tasks(app).get(self.task)
        options = getattr(task, "reliable", None)
        return by_name(
            options.signature if options else task and signature_of(task.run), args, kwargs
        )

    @property
    def result(self) -> Any:
        """What its body returned. None until it has succeeded, and if the value was not kept."""
        has_value = self.state == State.SUCCEEDED and self.reason != Reason.REPLACED
        return load_value(get_current_app(), self.stored_result) if has_value else None

    @property
    def progress(self) -> Progress | None:
        """For many jobs, use ``select_related("report")``."""
        with suppress(ObjectDoesNotExist):
            return self.report.progress
        return None

    @property
    def tags(self) -> list[str]:
        """For many jobs, use ``prefetch_related("tag_rows")``."""
        return sorted(tag.text for tag in self.tag_rows.all())

    @property
    def owed(self) -> FollowUp | None:
        """Its follow-up, unless that is done."""
        with suppress(ObjectDoesNotExist):
            return self.follow_up if self.follow_up.is_owed else None
        return None

    def remember(self, follow_up: FollowUp | None) -> None:
        """Assigning it would ask the project's routers, which have no say in the ledger."""
        if follow_up:
            follow_up.job_id = self.number
        Job.follow_up.related.set_cached_value(self, follow_up)  # type: ignore[attr-defined]

    @property
    def hook(self) -> str:
        """A value of `Hook`: what became of its give-up hook."""
        with suppress(ObjectDoesNotExist):
            return self.follow_up.hook
        return Hook.NONE.value

    @property
    def former_id(self) -> str | None:
        """The id that it was called with, if another job has taken that."""
        with suppress(ObjectDoesNotExist):
            return self.former.task_id if "~" in self.id else None
        return None

    @property
    def parent(self) -> "Job | None":
        """None also if its parent is a plain task, or has been purged."""
        return self._last_before(self.parent_id) if self.parent_id else None

    @property
    def root(self) -> "Job | None":
        if not self.root_id:
            return self
        root, earlier = None, self._last_before(self.root_id)
        while earlier:  # a root's replacement has its id
            replaced = Job.objects.filter(former__task_id=self.root_id)
            root, earlier = earlier, replaced.filter(former__replacement=earlier.number).first()
        return root

    def _last_before(self, task_id: str) -> "Job | None":
        """Of the jobs that have had an id, the last that was stored before this one."""
        numbers = [
            *Job.objects.filter(id=task_id).values_list("number", flat=True),
            *FormerId.objects.filter(task_id=task_id).values_list("job", flat=True),
        ]
        last = max((number for number in numbers if number < self.number), default=None)
        return Job.objects.filter(number=last).first() if last else None

    def key(self, kind: Kind) -> Key | None:
        keys = Key.objects.filter(job=self.number, kind=kind) if self.kinds & kind else ()
        return min(keys, key=lambda key: key.id, default=None)

    @property
    def idempotency_key(self) -> str:
        return str(self.key(Kind.IDEMPOTENCY) or "")

    @property
    def ordering_key(self) -> str:
        return str(self.key(Kind.ORDERING) or "")

    @property
    def breaker_key(self) -> str:
        return str(self.key(Kind.BREAKER) or "")

    @property
    def debounce_key(self) -> str:
        return str(self.key(Kind.DEBOUNCE) or "")

    @property
    def limit_keys(self) -> list[str]:
        keys = Key.objects.filter(job=self.number) if self.kinds & Kind.LIMITS else ()
        return sorted({key.text for key in keys if key.kind in (Kind.CONCURRENCY, Kind.RATE)})

    @property
    def history(self) -> list[Attempt]:
        """Every attempt, oldest first."""
        history = list(Attempt.objects.filter(job=self.number).order_by(unindexed_id()))
        running = self.phase in (Phase.RUNNING, Phase.STOPPING)
        if self.started_at and (running or self.state == State.SUCCEEDED):
            history.append(
                Attempt(
                    job_id=self.number,
                    number=self.attempts,
                    worker=self.worker,
                    started_at=self.started_at,
                    finished_at=None if running else self.finished_at,
                    outcome=Outcome.RUNNING if running else Outcome.SUCCEEDED,
                )
            )
        return history
