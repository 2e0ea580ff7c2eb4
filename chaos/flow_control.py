"""Promise 9, checked against the journal and the orders. Nothing here reads the ledger."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

LEASE = 3
#: Bodies at once for each tenant, and starts in any `PERIOD` of seconds for each vendor.
PLACES, STARTS, PERIOD = 2, 4, 1
#: Seconds after a pause has committed in which a job may still start.
PAUSE_DELAY = 1
#: Seconds after a freeze in which a body may start late, or run on without its place.
MOMENT = 1
#: A lease is not new when a freeze begins, so one of this many seconds may outlast it.
LONG_FREEZE = LEASE / 2


class Span(NamedTuple):
    start: float
    end: float


@dataclass(slots=True)
class Body:
    job_id: str
    tags: tuple[str, ...]
    start: float
    #: Its last line in the journal, so one whose process was killed ends there.
    end: float
    #: Those of its process.
    freezes: list[Span]
    #: The freeze that may have come between its claim and its first line.
    delayed_by: Span | None = None
    returned: bool = False
    #: When its worker logged that it should be stopped, and that the pool cannot do so.
    excused_at: float = math.inf

    def __str__(self):
        return f"{self.job_id} at {self.start:.3f}"

    def running(self):
        """The spans in which it ran, and had to have a place."""
        since, end = self.start, min(self.end, self.excused_at)
        for freeze in self.freezes:
            if freeze == self.delayed_by or self.start <= freeze.start <= end:
                if since < freeze.start:
                    yield Span(since, freeze.start)
                may_have_lost_place = freeze.end - freeze.start >= LONG_FREEZE
                since = max(since, freeze.end + MOMENT * may_have_lost_place)
        if since < end:
            yield Span(since, end)


class FlowControl:
    """`entries` are in the order of their times, and `orders` in that of their rows."""

    def __init__(self, entries, orders):
        self.orders = orders
        self.pauses = _spans(entries, "pause", "resume")
        self.bodies = defaultdict(list)
        self.first_starts = {}
        for body in _bodies(entries):
            self.first_starts.setdefault(body.job_id, body.start)
            for tag in body.tags:
                self.bodies[tag].append(body)

    def violations(self):
        return [
            *self._too_many_at_once("tenant-", PLACES),
            *self._too_many_starts(),
            *self._too_many_at_once("document-", 1),
            *self._wrong_debounced_runs(),
            *self._starts_while_paused(),
        ]

    def pressure(self):
        """How much each check had to check."""
        full_places = {
            key: [at for at, running in self._loads(key) if len(running) >= PLACES]
            for key in self._keys("tenant-")
        }
        full_windows = {
            key: [window[-1].start for window in self._windows(key, STARTS)]
            for key in self._keys("vendor-")
        }
        calls = [order for order in self.orders if order.kind == "debounced"]
        paused = {
            target: [span.end for span in spans if span.end - span.start > PAUSE_DELAY]
            for target, spans in self.pauses.items()
        }
        return {
            "waited for a concurrency limit": self._waited(full_places),
            "waited for a rate": self._waited(full_windows),
            "waited for a resume": self._waited(paused),
            "were merged by a debounce": len(calls) - len({order.job_id for order in calls}),
        }

    def _keys(self, prefix):
        return [tag for tag in self.bodies if tag.startswith(prefix)]

    def _loads(self, key):
        """Each time at which a body starts or resumes, with all that are running then."""
        changes = [
            change
            for body in self.bodies[key]
            for span in body.running()
            for change in ((span.start, 1, str(body)), (span.end, -1, str(body)))
        ]
        running = Counter()
        for at, step, body in sorted(changes):
            running += {body: step}
            if step > 0:
                yield at, list(running)

    def _windows(self, key, size):
        """Each `size` starts in a row that are within one period."""
        bodies = [body for body in self.bodies[key] if not body.delayed_by]
        windows = (bodies[first : first + size] for first in range(len(bodies) - size + 1))
        return [window for window in windows if window[-1].start - window[0].start < PERIOD]

    def _too_many_at_once(self, prefix, limit):
        for key in self._keys(prefix):
            for at, running in self._loads(key):
                if len(running) > limit:
                    yield f"{key} had {len(running)} bodies at {at:.3f}: {', '.join(running)}"

    def _too_many_starts(self):
        for key in self._keys("vendor-"):
            for first, *_, last in self._windows(key, STARTS + 1):
                seconds = last.start - first.start
                yield f"{key} had {STARTS + 1} starts in {seconds:.3f} s, from {first} to {last}"

    def _wrong_debounced_runs(self):
        # An order's row is written while its call has the key locked, so the last committed last.
        calls = defaultdict(list)
        for order in self.orders:
            if order.kind == "debounced":
                calls[order.key].append(order)
        for key in self._keys("document-"):
            names = {order.name for order in calls.get(key, ())}
            for body in self.bodies[key]:
                if names.isdisjoint(body.tags):
                    yield f"{key} ran with the arguments of no committed call: {body}"
        for key, (*_, last) in calls.items():
            runs = self.bodies.get(key, ())
            own = [body for body in runs if last.name in body.tags and body.start > last.at]
            if not any(body.returned for body in own):
                yield f"{key} had no whole run after its last call, {last.name}, with its arguments"
                continue
            for body in runs:
                if body.start > own[0].start and body not in own and not body.delayed_by:
                    yield f"{key} ran with older arguments after those of its last call: {body}"

    def _starts_while_paused(self):
        for target, spans in self.pauses.items():
            bodies = self.bodies.get(target, ())
            starts = [body.start for body in bodies]
            for paused, resumed in spans:
                for body in bodies[bisect_left(starts, paused) : bisect_right(starts, resumed)]:
                    due = body.delayed_by.start if body.delayed_by else body.start
                    if paused + PAUSE_DELAY < due and body.start < resumed:
                        yield f"{target} had been paused for {body.start - paused:.3f} s: {body}"

    def _waited(self, closed):
        """Counts the jobs between whose call and first start a gate of theirs was closed."""
        called = {order.job_id: order.at for order in reversed(self.orders)}
        return len(
            {
                body.job_id
                for tag, times in closed.items()
                for body in self.bodies.get(tag, ())
                if bisect_left(times, called.get(body.job_id, math.inf))
                < bisect_left(times, self.first_starts[body.job_id])
            }
        )


def _spans(entries, opening, closing):
    """By subject. An entry that changes nothing, such as a second thaw, is passed over."""
    spans, since = defaultdict(list), {}
    for entry in entries:
        if entry.event == opening:
            since.setdefault(entry.subject, entry.at)
        elif entry.event == closing and entry.subject in since:
            spans[entry.subject].append(Span(since.pop(entry.subject), entry.at))
    for subject, start in since.items():
        spans[subject].append(Span(start, math.inf))
    return spans


def _bodies(entries):
    freezes, bodies, last_lines = _spans(entries, "freeze", "thaw"), {}, {}
    unstoppable = defaultdict(list)
    for entry in entries:
        attempt = (entry.subject, entry.claim, entry.slot)
        if entry.event == "start":
            own, idle_since = freezes[entry.pid], last_lines.get(entry.slot, -math.inf)
            # A slot that was in another body when it woke had no claim waiting for it.
            just_over = (f for f in own if idle_since < f.end <= entry.at < f.end + MOMENT)
            body = Body(entry.subject, entry.tags, entry.at, entry.at, own, next(just_over, None))
            bodies[attempt] = body
        elif entry.event == "unstoppable":
            unstoppable[entry.subject, entry.pid].append(entry.at)
        elif entry.event in ("alive", "return") and attempt in bodies:
            bodies[attempt].end, bodies[attempt].returned = entry.at, entry.event == "return"
        last_lines[entry.slot] = entry.at
    for (job_id, _, slot), body in bodies.items():
        logged = unstoppable.get((job_id, slot.partition("/")[0]), ())
        # After a freeze, the error may come just before the body's first line.
        since = body.delayed_by.start if body.delayed_by else body.start
        body.excused_at = next((at for at in logged if at > since), math.inf)
    return bodies.values()
