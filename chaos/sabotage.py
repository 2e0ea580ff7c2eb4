"""Taking a safeguard out, to show that the checker notices."""

import os
from dataclasses import replace

SAFEGUARDS = (
    *("token", "sweeper", "retries"),
    *("concurrency", "rate", "stopping", "newest-arguments", "debounce-lock", "pause"),
    *("steps", "place", "waking", "breaker"),
)


def sabotage(**_):
    without = os.environ.get("CHAOS_WITHOUT")
    if without == "token":
        from celery_reliable.ledger import endings, recovery

        recovery.lost = recovery.end_transaction_of = lambda _: []  # which would stop it first
        end = endings.end
        endings.end = lambda each: end([replace(ending, token=None) for ending in each])
    elif without == "sweeper":
        from celery_reliable.maintenance.sweeper import Sweeper

        Sweeper.sweep = lambda self: 1
    elif without == "retries":
        from celery_reliable.execution.retrying import Retries

        Retries.further = lambda self, **_: []
    elif without in ("concurrency", "rate"):  # which then allows one too many
        from celery_reliable.policy import quotas

        in_force, is_rate = quotas.in_force, without == "rate"
        quotas.in_force = lambda given: tuple(
            quota._replace(size=quota.size + (bool(quota.period) == is_rate))
            for quota in in_force(given)
        )
    elif without == "stopping":
        from celery_reliable.ledger import recovery

        recovery.lost = recovery.must_stop_if_cut_off = lambda _: []
    elif without == "newest-arguments":
        from celery_reliable.enqueue import debouncing

        debouncing._with_arguments = lambda call, stored: stored
    elif without == "debounce-lock":
        from celery_reliable.ledger.gates.debounce import Debounce

        Debounce.wait = lambda self, job, key: None
        Debounce.on_start = classmethod(lambda cls, lease: [cls.update("held = NULL")])
    elif without == "pause":
        from celery_reliable.ledger.gates import pause

        pause.pause_of_job = lambda **_: "NULL"
    elif without == "steps":
        from celery_reliable.resuming.job import CurrentJob

        CurrentJob.step = lambda self, name, function: function()
    elif without == "place":  # which is then saved before its item is done
        from celery_reliable.resuming.loops import Loop

        def hasty(self, advance=Loop.__next__):
            item = advance(self)
            self.place.after = self.current
            return item

        Loop.__next__ = hasty
    elif without == "waking":
        from celery_reliable.ledger.gates.event import Event

        Event.look_at_all = classmethod(lambda cls, marks: {})
    elif without == "breaker":
        from celery_reliable.ledger.gates.breaker import Breaker

        Breaker.wait = lambda self, job, key: None
