"""The promises, checked against the orders, the effects and the journal."""

from collections import Counter, defaultdict

from celery_reliable.models import Job, Phase, Reason

from . import journal
from .flow_control import FlowControl
from .models import Effect, Order, Sending, StepEffect
from .resuming import Resuming

_WITHOUT_EFFECT = (
    *("plain", "brief", "failing", "limited", "metered", "debounced"),
    *("stepped", "waiting"),
)


def check(occurrences):
    """Returns each promise's violations, and how many calls put each check to the test.

    `occurrences` are the effects that schedules owe.
    """
    jobs = {job.id: job for job in Job.objects.defer("message", "stored_result", "stored_rules")}
    orders, effects = list(Order.objects.order_by("pk")), list(Effect.objects.order_by("pk"))
    notes = defaultdict(lambda: defaultdict(list))
    entries = journal.read()
    for entry in entries:
        notes[entry.event][entry.subject].append(entry.claim)
    flow_control = FlowControl(entries, orders)
    resuming = Resuming(entries, orders, StepEffect.objects.all(), Sending.objects.order_by("pk"))
    made = Counter(effect.name for effect in effects)
    unsettled = set(Job.objects.unsettled().values_list("id", flat=True))
    fires = {job_id for job_id, job in jobs.items() if job.schedule_id}

    owed, led_to = set(occurrences), set()
    for order in orders:
        if order.kind in ("chain", "mailing", "batches"):
            led_to.update(f"{order.name}/{step}" for step in range(3))
        elif order.kind == "chord":
            led_to.update(f"{order.name}/{step}" for step in (0, 1, 2, "all"))
        elif order.kind not in _WITHOUT_EFFECT:
            owed.add(order.key if order.kind == "keyed" else order.name)
    owed |= led_to
    # Such an order names only one of its jobs.
    ordered_for = {order.job_id for order in orders} | {e.job_id for e in effects if e.name in owed}
    failing = {order.job_id for order in orders if order.kind == "failing"}
    # Such a job may have crashed before its first line. Promise 9 checks the run in its place.
    superseded = {
        order.job_id
        for order in orders
        if order.kind == "debounced"
        and getattr(jobs.get(order.job_id), "reason", "") == Reason.DUPLICATE
    }

    winners = defaultdict(
        list, {job_id: list(found) for job_id, found in notes["accepted"].items()}
    )
    for effect in effects:
        winners[effect.job_id].append(effect.claim)

    holders, lines, line_of = defaultdict(set), defaultdict(list), {}
    for order in orders:
        if order.kind == "keyed":
            holders[order.key].add(order.job_id)
        elif order.kind in ("ordered", "inbox"):
            lines[order.key].append(order.name)
            line_of[order.name] = order.key
    happened = defaultdict(list)
    for effect in effects:
        happened[line_of.get(effect.name)].append(effect.name)

    promises = {
        "1. A job exists if and only if its transaction committed": [
            *(f"no job for {o.name}" for o in orders if o.job_id and o.job_id not in jobs),
            *(
                f"nobody ordered {j}"
                for j in (jobs.keys() | notes["start"].keys()) - ordered_for - fires
            ),
        ],
        "2. Every job ends, and only the failing ones give up": [
            f"{job.task} {job.id} is {job.state}, {Phase(job.phase).name}: {job.error}"
            for job in jobs.values()
            if job.phase != (Phase.GAVE_UP if job.id in failing else Phase.SUCCEEDED)
            or job.id in unsettled
        ],
        "3. Only a job's latest claim can finish it": [
            f"{job_id} was finished by the claims {found}, of {notes['start'][job_id]}"
            for job_id, found in winners.items()
            # A job keeps the token of its latest claim, unless that has passed to a follow-up.
            if len({*found, getattr(jobs.get(job_id), "token", None)} - {None}) > 1
        ],
        "4. A succeeded body ran, and atomic effects happened once": [
            *(
                f"{j.id} never ran"
                for j in jobs.values()
                if j.state == "succeeded" and not notes["start"][j.id] and j.id not in superseded
            ),
            *(
                f"{name} happened {made[name]} times"
                for name in owed | made.keys()
                if made[name] != (name in owed) and (made[name] or name not in led_to)
            ),
        ],
        "5. Every give-up ran its hook": [
            f"no hook for {j.id}"
            for j in jobs.values()
            if j.state == "gave_up" and j.id not in notes["hook"]
        ],
        "6. One key gives one job": [
            f"{key} gave {ids}" for key, ids in holders.items() if len(ids) > 1
        ],
        "7. One occurrence gives one job": [
            *(f"{name} fired {made[name]} times" for name in occurrences if made[name] != 1),
            *[f"{len(fires)} jobs for {len(occurrences)} occurrences"]
            * (len(fires) != len(occurrences)),
        ],
        "8. No call vanishes": [f"{name} never happened" for name in led_to if not made[name]],
        "9. A limit holds": flow_control.violations(),
        "10. Finished work is kept": resuming.violations(),
        "An inbox row gave one job": resuming.inbox_violations(),
        "Ordered jobs kept their order": [
            key for key, names in lines.items() if happened[key] != names
        ],
    }
    return promises, flow_control.pressure() | resuming.pressure()
