"""Promises 1 to 8, and order."""

from collections import defaultdict

_WITH_EFFECT = ("atomic", "adelay", "ordered", "inbox", "slow", "tracked", "fragile", "doomed")
#: The effects of the further jobs that an order leads to.
_LEADS_TO = {
    **dict.fromkeys(("chain", "mailing", "batches", "replacing"), (0, 1, 2)),
    "chord": (0, 1, 2, "all"),
    "awaited": ("child",),
}


class Promises:
    def __init__(self, record):
        self.record, self.jobs, self.made = record, record.jobs, record.made
        self.starts, self.cancelled = record.lines("start"), record.lines("cancel")
        self.fires = {job.id for job in self.jobs.values() if job.schedule_id}
        self.led_to = {
            f"{order.name}/{step}"
            for order in record.of_kind(*_LEADS_TO)
            for step in _LEADS_TO[order.kind]
        }
        self.owed = {
            *record.occurrences,
            *self.led_to,
            *(order.key for order in record.of_kind("keyed")),
            *(o.name for o in record.of_kind(*_WITH_EFFECT) if o.job_id not in self.cancelled),
        }

    def violations(self):
        checks = {
            "1. A job exists if and only if its transaction committed": self._existence,
            "2. Every job ends, and in the state that it should": self._endings,
            "3. Only a job's latest claim can finish it": self._claims,
            "4. A succeeded body ran, and atomic effects happened once": self._runs,
            "5. Every give-up ran its hook": self._hooks,
            "6. One key gives one job": self._keys,
            "7. One occurrence gives one job": self._occurrences,
            "8. No call vanishes": self._further_calls,
        }
        return {promise: list(check()) for promise, check in checks.items()}

    def out_of_order(self):
        lines, line_of, happened = defaultdict(list), {}, defaultdict(list)
        for order in self.record.of_kind("ordered", "inbox"):
            lines[order.key].append(order.name)
            line_of[order.name] = order.key
        for effect in self.record.effects:
            happened[line_of.get(effect.name)].append(effect.name)
        return [key for key, names in lines.items() if happened[key] != names]

    def _existence(self):
        for order in self.record.orders:
            if order.job_id and order.job_id not in self.jobs:
                yield f"no job for {order.name}"
        ordered = {order.job_id for order in self.record.orders} | self.fires
        # An order that leads to several jobs names only one of them.
        ordered.update(effect.job_id for effect in self.record.effects if effect.name in self.owed)
        known = {
            job.called_as if job.reason == "replaced" else job.id for job in self.jobs.values()
        }
        for job_id in (known | self.starts.keys()) - ordered:
            yield f"nobody ordered {job_id}"

    def _endings(self):
        states = dict.fromkeys(self.cancelled, "cancelled")
        states.update((order.job_id, "gave_up") for order in self.record.of_kind("failing"))
        may_expire = {order.job_id for order in self.record.of_kind("expiring", "stale")}
        for job in self.jobs.values():
            expired = job.id in may_expire and job.reason == "expired"
            if job.id in self.record.unsettled:
                yield f"{job.task} {job.id} is {job.state}, with work left: {job.error}"
            elif job.state != states.get(job.id, "succeeded") and not expired:
                yield f"{job.task} {job.id} is {job.state} ({job.reason}): {job.error}"

    def _claims(self):
        winners = defaultdict(set)
        for job_id, lines in self.record.lines("accepted").items():
            winners[job_id].update(line.claim for line in lines)
        for effect in self.record.effects:
            winners[effect.job_id].add(effect.claim)
        for job_id, found in winners.items():
            # A job keeps the token of its latest claim, unless that has passed to a follow-up.
            if len({*found, getattr(self.jobs.get(job_id), "token", None)} - {None}) > 1:
                claims = [line.claim for line in self.starts.get(job_id, ())]
                yield f"{job_id} was finished by the claims {sorted(found)}, of {claims}"

    def _runs(self):
        debounced = {order.job_id for order in self.record.of_kind("debounced")}
        for job in self.jobs.values():
            # It may have crashed before its first line. Promise 9 checks the run in its place.
            superseded = job.id in debounced and job.reason == "duplicate"
            if job.state == "succeeded" and job.called_as not in self.starts and not superseded:
                yield f"{job.id} never ran"
        for name in self.owed | self.made.keys():
            count = self.made[name]
            if count != (name in self.owed) and (count or name not in self.led_to):
                yield f"{name} happened {count} times"

    def _hooks(self):
        gave_up = {job.id for job in self.jobs.values() if job.state == "gave_up"}
        gave_up.update(order.job_id for order in self.record.of_kind("fragile"))  # and were retried
        return (f"no hook for {job_id}" for job_id in gave_up - self.record.lines("hook").keys())

    def _keys(self):
        holders = defaultdict(set)
        for order in self.record.of_kind("keyed"):
            holders[order.key].add(order.job_id)
        return (f"{key} gave {ids}" for key, ids in holders.items() if len(ids) > 1)

    def _occurrences(self):
        for name in self.record.occurrences:
            if self.made[name] != 1:
                yield f"{name} fired {self.made[name]} times"
        if len(self.fires) != len(self.record.occurrences):
            yield f"{len(self.fires)} jobs for {len(self.record.occurrences)} occurrences"

    def _further_calls(self):
        return (f"{name} never happened" for name in self.led_to if not self.made[name])
