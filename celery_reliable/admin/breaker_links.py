"""How an address names a breaker.

Not by its id: that is a plain digest of its key, so it would confirm a guess at the arguments.
"""

from django.utils.crypto import salted_hmac

from ..models import BreakerState


def name(breaker_id: str) -> str:
    return salted_hmac("celery_reliable.breaker", breaker_id, algorithm="sha256").hexdigest()[:32]


def find_open(link_name: str) -> BreakerState | None:
    opened = BreakerState.objects.filter(open_until__isnull=False)
    ids = [pk for pk in opened.values_list("pk", flat=True) if name(pk) == link_name]
    return opened.filter(pk__in=ids).first()
