"""Promise 10 and the inbox, checked against the journal and the run's own tables.

A body's lines have its order's name as their subject, and as tags a step, item or payload.
"""

from collections import Counter, defaultdict

#: The ids of the rows that each loop goes over.
ITEMS = range(10, 90, 10)
#: Seconds that a job sleeps, and by which the database's clock may drift from the journal's.
NAP, DRIFT = 0.3, 0.01


class Resuming:
    """`entries` are in the order of their times, and the others in that of their rows."""

    def __init__(self, entries, orders, step_effects=(), sendings=()):
        self.lines = defaultdict(lambda: defaultdict(list))
        self.starts, self.jobs = {}, defaultdict(set)
        self.names = defaultdict(list)
        for order in orders:
            self.names[order.kind].append(order.name)
        inbox = set(self.names["inbox"])
        for entry in entries:
            if entry.event == "start":
                self.starts.setdefault(entry.claim, entry.at)
                for tag in inbox.intersection(entry.tags):
                    self.jobs[tag].add(entry.subject)
            elif entry.event not in ("accepted", "alive"):  # which are most of a long run's lines
                self.lines[entry.event][entry.subject].append(entry)
        self.step_effects = Counter(effect.name for effect in step_effects)
        self.sendings = defaultdict(list)
        for sending in sendings:
            self.sendings[sending.name].append(sending)

    def violations(self):
        return [
            *self._repeated_steps(),
            *self._wrong_step_effects(),
            *self._missed_items(),
            *self._short_sleeps(),
            *self._wrong_events(),
        ]

    def inbox_violations(self):
        counts = {name: len(self.jobs.get(name, ())) for name in self.names["inbox"]}
        return [f"{name} gave {count} jobs" for name, count in counts.items() if count != 1]

    def pressure(self):
        """How much each check had to check."""
        waits = [
            (self.lines["wait"][name][0].at, self.sendings[name])
            for name in self.names["waiting"]
            if self.lines["wait"][name] and self.sendings[name]
        ]
        return {
            "passed over a recorded step": self._in_several_attempts("stepped"),
            "resumed a loop": self._in_several_attempts("item"),
            "had their event before the wait": sum(sent[0].at < at for at, sent in waits),
            "had it during the wait": sum(sent[0].at >= at for at, sent in waits),
            "had it more than once": sum(len(sent) > 1 for _, sent in waits),
            "came from the inbox": len(self.names["inbox"]),
        }

    def _in_several_attempts(self, event):
        return sum(len({e.claim for e in lines}) > 1 for lines in self.lines[event].values())

    def _repeated_steps(self):
        for name, lines in self.lines["stepped"].items():
            first = {}
            for line in lines:
                step, value = line.tags
                if value != first.setdefault(step, line).tags[1]:
                    yield f"{name} got another value from its step {step} at {line.at:.3f}"
            # Until step() has returned, it may not be recorded. And an attempt that had begun
            # by then may have been frozen just before the function.
            for line in self.lines["ran"][name]:
                (step,) = line.tags
                if step in first and self.starts[line.claim] > first[step].at:
                    yield f"{name} ran its recorded step {step} again at {line.at:.3f}"

    def _wrong_step_effects(self):
        for name in {*self.names["stepped"], *self.step_effects}:
            if (count := self.step_effects[name]) != 1:
                yield f"{name} committed its atomic step {count} times"

    def _missed_items(self):
        for name in self.names["stepped"]:
            if missed := set(ITEMS) - {int(line.tags[0]) for line in self.lines["item"][name]}:
                yield f"{name} missed the items {sorted(missed)}"

    def _short_sleeps(self):
        for name, (asleep, *_) in self.lines["sleep"].items():
            awake = self.lines["wait"][name]  # which is what follows the sleep
            if awake and (seconds := awake[0].at - asleep.at) < NAP - DRIFT:
                yield f"{name} slept for only {seconds:.3f} s"

    def _wrong_events(self):
        for name in self.names["waiting"]:
            got = {line.tags[0] for line in self.lines["received"][name]}
            first = {sending.payload for sending in self.sendings[name][:1]}
            if first and not got:
                yield f"{name} missed its event"
            elif got != first:
                yield f"{name} got {sorted(got)}, but its first committed event had {list(first)}"
