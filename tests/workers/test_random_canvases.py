"""Seeded random canvases give what they give when every task in them is plain."""

import itertools
import random
from collections import Counter

import pytest
from celery import chain, chord, group
from celery.result import GroupResult

from celery_reliable.models import Job
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.habits import plain_node, reliable_node
from tests.project.shop.journal import notes
from tests.site import started

SEEDS = 28


class Builder:
    """One seed gives one shape, whichever of its tasks are reliable."""

    def __init__(self, seed, variant):
        self.shape, self.kinds = random.Random(seed), random.Random(-seed)
        self.share = {"plain": 0, "mixed": 0.5, "reliable": 1}[variant]
        self.names = (f"{seed} {variant}/{n}" for n in itertools.count())
        self.replacing, self.in_sight = 0, False

    def step(self, suffix="", **kwargs):
        # Every mix has a reliable task in sight, or reusing it would be up to Celery.
        first = self.share and not (self.replacing or self.in_sight)
        self.in_sight = self.in_sight or first
        task = reliable_node if first or self.kinds.random() < self.share else plain_node
        return task.s(name=next(self.names) + suffix, **kwargs)

    def single(self, depth):
        luck = self.shape.random()
        if luck < 0.15 and depth:
            self.replacing += 1
            replacement = self.canvas(depth - 1)
            self.replacing -= 1
            return self.step(becomes=replacement)
        if luck < 0.3 and depth:
            return self.step().set(link=[self.canvas(depth - 1) for _ in range(1 + (luck < 0.2))])
        if luck < 0.36:  # off to the side, since Celery's versions fail a canvas differently
            failing = self.step(fails=True).set(link_error=self.step("errback"))
            return self.step().set(link=failing)
        return self.step()

    def canvas(self, depth):
        kind = self.shape.choice(["single", "chain", "chain", "group", "chord"]) if depth else None
        if kind in ("single", None):
            return self.single(depth)
        parts = [self.canvas(depth - 1) for _ in range(self.shape.randint(2, 3))]
        if kind == "chord":
            return chord(parts[1:], parts[0])
        return chain(parts) if kind == "chain" else group(parts)


def settle(site):
    """The worker has one slot, so once a marker finds nothing behind it, nothing more will run."""
    markers = (f"marker {random.random()}" for _ in itertools.count())

    def idle():
        before = len(notes("ran"))
        tasks.plain.delay(marker := next(markers))
        started(marker, timeout=120)
        busy = site.depth() or Job.objects.unsettled().exists()
        return not busy and len(notes("ran")) == before

    for _ in range(2):
        wait_for(idle, 150)


def value(result):
    if isinstance(result, GroupResult):
        return [value(member) for member in result.results]
    return result.result if result.successful() else result.state


@pytest.mark.timeout(400)
def test_random_canvases_run_as_on_plain_celery(site, results):
    site.worker("-P", "solo", CELERY_RESULT_CHORD_JOIN_TIMEOUT=0.2, CELERY_RELIABLE_LEASE=15)
    sent = {}
    for seed in range(SEEDS):
        # Plain Celery gets a new canvas each time, as its own reuse of ids would mix results up.
        sent[seed, "plain"] = [Builder(seed, "plain").canvas(2).delay(n) for n in (1, 2)]
        for variant in ("mixed", "reliable"):
            canvas = Builder(seed, variant).canvas(2)
            sent[seed, variant] = [canvas.delay(n) for n in (1, 2)]
    settle(site)
    ran = {key: Counter() for key in sent}
    for note in notes("ran"):
        seed, variant, step = note["name"].replace("/", " ").split()
        ran[int(seed), variant][step, str(note["args"])] += 1
    outcome = {key: (ran[key], [value(result) for result in sent[key]]) for key in sent}
    # Celery itself cannot run a few shapes to their end.
    sound = [seed for seed in range(SEEDS) if "PENDING" not in str(outcome[seed, "plain"][1])]
    assert len(sound) > SEEDS * 0.8
    for seed, variant in itertools.product(sound, ("mixed", "reliable")):
        assert outcome[seed, variant] == outcome[seed, "plain"], (seed, variant)
