"""``loaddata`` goes around `Schedule.save`, so this does for it what `save` would."""

from contextlib import suppress
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models.signals import pre_save
from django.db.transaction import atomic
from django.dispatch import receiver

from ..db.clock import database_now
from .schedule import OFF, Schedule

_HISTORY = ("last_fired_at", "last_occurrence", "total_run_count")


@receiver(pre_save, sender=Schedule)
def _load_fixture(instance: Schedule, raw: bool, using: str, **_: Any) -> None:
    """Take the definition from the fixture, and the later of the two histories."""
    if not raw:
        return
    with atomic(using):  # inside loaddata's own transaction, which keeps the lock
        stored = Schedule.objects.using(using).select_for_update().filter(pk=instance.pk).first()
    now = database_now()
    history = {name: getattr(instance, name) for name in _HISTORY}
    instance.next_fire_at = None
    if stored and (stored.name == instance.name or stored.created_at == instance.created_at):
        instance.take_over(stored, now)
        for name, value in history.items():
            values = (getattr(stored, name), value)
            setattr(instance, name, max((v for v in values if v is not None), default=None))
    else:
        instance.take_over(None, now)
        instance.planned_for, instance.checked = OFF, ""  # so it waits for its next occurrence
    with suppress(ValidationError):  # a beat will say what is wrong with it
        instance.plan(now)
