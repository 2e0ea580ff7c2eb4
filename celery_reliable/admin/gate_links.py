"""How an address names a breaker, a pause or another gate.

Not by its id: that is a plain digest of its key, so it would confirm a guess at the arguments.
"""

from django.core import signing
from django.utils.crypto import salted_hmac

from ..models import BreakerState, Key, Pause

#: Signed, or counting up would show which jobs share a hidden key.
_SALT = "celery_reliable.key"


def name(gate_id: str) -> str:
    """Of a breaker or a pause."""
    return salted_hmac("celery_reliable.breaker", gate_id, algorithm="sha256").hexdigest()[:32]


def find_open(link_name: str) -> BreakerState | None:
    opened = BreakerState.objects.filter(open_until__isnull=False)
    ids = [pk for pk in opened.values_list("pk", flat=True) if name(pk) == link_name]
    return opened.filter(pk__in=ids).first()


def find_pause(link_name: str) -> Pause | None:
    ids = [pk for pk in Pause.objects.values_list("pk", flat=True) if name(pk) == link_name]
    return Pause.objects.filter(pk__in=ids).first()


def key_name(key_id: int) -> str:
    """Other gates are too many to try each, so one job's `Key` at the gate stands for it."""
    return signing.Signer(salt=_SALT, sep=".").sign(str(key_id))


def find_key(link_name: str) -> Key | None:
    try:
        key_id = signing.Signer(salt=_SALT, sep=".").unsign(link_name)
    except signing.BadSignature:
        return None
    return Key.objects.filter(pk=key_id).first()
