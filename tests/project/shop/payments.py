"""Tasks that are given secrets, and are careless with them."""

import json
from urllib.parse import quote

from celery import shared_task

from celery_reliable import Breaker, reliable_task

from .journal import note, notes
from .tasks import die


def careless_hook(task, job):
    note("hook", job.id, card=job.arguments["card"])
    raise RuntimeError(f"cannot refund {job.arguments['card']}")


def payment(label, decorator=reliable_task, **options):
    def pay(self, card, script="ok", config=None):
        steps = script.split()
        step = steps[min(len(notes("pay", self.request.id)), len(steps) - 1)]
        note("pay", self.request.id, card=card, config=config)
        if step == "fail":
            try:
                raise KeyError(card)
            except KeyError as error:
                text = f"declined /pay?c={quote(str(card))} {json.dumps({'c': card})}"
                raise ValueError(text) from error
        if step == "long":
            raise ValueError("x" * 972 + card + "x" * 5000)
        if step == "pop":
            raise ValueError(f"refused {config.pop('api_key')}")
        if step == "new_card":
            new = card[::-1]
            raise self.retry(args=(new, "ok"), exc=ValueError(f"try {new}"), countdown=0)
        if step == "conflict":
            for other in ("ok", "ok ok"):
                pay_once.apply_async((card[::-1], other), idempotency_key=card[::-1])
        if step == "die_later":  # once its success is recorded
            from celery_reliable.follow_ups.running import FollowUpRun

            FollowUpRun.succeeded = lambda *_, **__: die()
        if step == "replace":
            return self.replace(self.app.signature(config))
        return {"card": card} if step == "echo" else "paid"

    if decorator is reliable_task:
        options = {"backoff": [0], "secret_args": ("card",)} | options
    return decorator(name=f"shop.{label}", bind=True, **options)(pay)


pay = payment("pay")
pay_or_refund = payment("pay_or_refund", on_give_up=careless_hook)
pay_once = payment(
    "pay_once", idempotency_key="{card}:{script}", ordering_key="{card}", breaker=Breaker("{card}")
)
pay_in_public = payment("pay_in_public", public_args="config")
pay_plainly = payment("pay_plainly", shared_task)


@reliable_task(name="shop.link_to", bind=True, idempotency_key="{key}")
def link_to(self, key, how):
    """Its key is only taken for a secret."""
    return self.replace(link_again.s(key)) if how == "replace" else f"https://cdn/{key}"


@reliable_task(name="shop.link_again")
def link_again(key):
    return f"https://cdn/{key}"
