"""``loaddata`` goes around `Schedule.save`, so this does for it what `save` would."""

from contextlib import suppress
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models.signals import pre_save
from django.db.transaction import atomic
from django.dispatch import receiver

from ..db.clock import database_now
from .schedule import OFF, ORIGIN, Schedule

_HISTORY = ("last_fired_at", "last_occurrence", "total_run_count")


@receiver(pre_save, sender=Schedule)
def _load_fixture(instance: Schedule, raw: bool, using: str, **_: Any) -> None:
    """Take the definition from the fixture, and the later of the two histories."""
    if not raw:
        return
    rows = Schedule.objects.using(using).select_for_update()
    with atomic(using):  # inside loaddata's own transaction, which keeps the lock
        # The name first: in another database, a beat has made the same rows under other ids.
        stored = rows.filter(name=instance.name).first() or rows.filter(pk=instance.pk).first()
    now = database_now()
    history = {name: getattr(instance, name) for name in _HISTORY}
    origin = {name: getattr(instance, name) for name in ORIGIN if instance.declared}
    instance.next_fire_at = None
    if stored and (stored.name == instance.name or stored.created_at == instance.created_at):
        instance.pk = stored.pk
        instance.take_over(stored, now)
        vars(instance).update(origin)  # from which a beat sees what its code has changed since
        for name, value in history.items():
            values = (getattr(stored, name), value)
            setattr(instance, name, max((v for v in values if v is not None), default=None))
    else:
        instance.take_over(None, now)
        instance.planned_for, instance.checked = OFF, ""  # so it waits for its next occurrence
    with suppress(ValidationError):  # a beat will say what is wrong with it
        instance.plan(now)
