"""A job among its relatives: the steps of its canvas, and the jobs that their bodies enqueued."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.db.models import QuerySet

from ..broker.message import Message
from ..calls.canvas import steps
from ..calls.groups import groups_of
from ..ledger.rows import rules_or_safest
from ..models import Job, State
from ..policy.text import storable
from .values import payload_of, with_value
from .words import counted

#: Relatives that are read on each side of the job, and steps that are listed ahead of one.
AROUND, _AHEAD = 100, 20
#: Each message of a chain has all that follows it, so those of long chains are not read.
_MOST_BYTES = 30_000

Row = dict[str, Any]


@dataclass(eq=False)
class _Node:
    job: Job
    #: The id by which its children and its canvas know it.
    id: str
    #: The group that it ends a member of, or is the callback of.
    group: str | None = None
    #: All that it is in, outermost first.
    groups: list[str] = field(default_factory=list)
    #: The tasks and ids of what follows it in its chain, and of what follows its chord.
    ahead: list[list[tuple[str, str]]] = field(default_factory=list)
    after_chord: list[list[tuple[str, str]]] = field(default_factory=list)
    children: list["_Node"] = field(default_factory=list)


def tree(job: Job) -> Row:
    """Its "rows" from the top down, or none if it stands alone. "is_cut" if there are more."""
    jobs, is_cut = _relatives(job)
    nodes = [_node(each, job) for each in sorted(jobs, key=lambda each: each.number)]
    rows = list(_Layout(nodes).rows())
    for row in rows:
        row["is_this"] = row["id"] == job.id
    return {"rows": rows if len(rows) > 1 else [], "is_cut": is_cut}


def _relatives(job: Job) -> tuple[list[Job], bool]:
    rows = with_value(Job.objects.defer("stored_result"), "message", _MOST_BYTES)
    found, cut = {}, []

    def take(some: QuerySet[Job]) -> None:
        read = list(some[: AROUND + 1])
        found.update({each.number: each for each in read[:AROUND]})
        cut.append(len(read) > AROUND)

    def take_around(family: str, number: int) -> None:
        take(rows.filter(family=family, number__lt=number).order_by("-number"))
        take(rows.filter(family=family, number__gte=number).order_by("number"))

    root, own = job.root, job.root_id or job.former_id or job.id
    if root and root.family and not root.parent_id:  # its group was applied by no task
        take_around(root.family, root.number)
        others = {each.former_id or each.id for each in found.values()} - {own}
        take(rows.filter(family__in=others))
    take_around(own, job.number)
    take(rows.filter(number__in=[each.number for each in (job, root) if each]))
    return list(found.values()), any(cut)


def _node(job: Any, shown: Job) -> _Node:
    node = _Node(job, ("~" in job.id and job.former_id) or job.id)
    with suppress(Exception):  # any message that cannot be read, or not safely
        message = Message.load(shown.message if job.number == shown.number else job.small)
        node.groups = groups_of(message.headers, {})
        node.group = next(iter(node.groups), None)
        canvas = payload_of(message)[2]
        node.groups = groups_of(message.headers, canvas)
        chain = canvas.get("chain") or []
        chord = canvas.get("chord") or (chain and chain[0]["options"].get("chord"))
        node.ahead, node.after_chord = _stages(chain[::-1]), _stages([chord] if chord else [])
    if job.family and not job.parent_id and job.family not in node.groups:
        node.groups.insert(0, job.family)  # it has dropped its canvas
    return node


def _stages(signatures: list[Any]) -> list[list[tuple[str, str]]]:
    """The calls that start together, one stage after another."""
    stages = []
    for each in signatures[:_AHEAD]:
        kind, parts = each.get("subtask_type"), each["kwargs"]
        if kind == "chain":
            stages += _stages(parts["tasks"])
            continue
        calls = steps(parts["header"] if kind == "chord" else each)
        stages.append([(str(call["task"]), call["options"].get("task_id")) for call in calls])
        stages += _stages([parts["body"]]) if kind == "chord" else []
        stages += _stages((each["options"].get("chain") or [])[::-1])
    return [stage for stage in stages if stage]


class _Layout:
    """A chain runs down at one depth. A group's members, and what a body enqueued, are indented."""

    def __init__(self, nodes: list[_Node]) -> None:
        self.nodes, self.ids = nodes, {node.id for node in nodes}
        self.tops: list[_Node] = []
        #: By group: the jobs that start when it has ended.
        self.callbacks = defaultdict[str | None, list[_Node]](list)
        self.opened: set[str] = set()
        latest: dict[str | None, _Node] = {}
        for node in nodes:
            parent = latest.get(node.job.parent_id)
            if parent and _is_callback(node, parent):
                self.callbacks[parent.group].append(node)
            else:
                (parent.children if parent else self.tops).append(node)
            latest[node.id] = node

    def rows(self) -> Iterator[Row]:
        # Not by recursion, as a chain is as deep as it is long.
        stack = self._siblings(self.tops, 0, follows=False)[::-1]
        while stack:
            if isinstance(item := stack.pop(), dict):
                yield item
            else:
                stack += self._branch(*item)[::-1]
            if not stack and self.callbacks:  # the jobs that began its chord have been purged
                stack = self._siblings(self.callbacks.popitem()[1], 0, follows=True)[::-1]

    def _by_group(self, nodes: list[_Node]) -> dict[object, list[_Node]]:
        """A member's later steps, and a chord's callback, have its group's id too."""
        found = defaultdict[object, list[_Node]](list)
        for node in nodes:
            found[next((it for it in node.groups if it not in self.opened), id(node))].append(node)
        return found

    def _siblings(self, nodes: list[_Node], depth: int, *, follows: bool) -> list[Any]:
        """Rows, and the arguments of the branches between them."""
        items: list[Any] = []
        for group, members in self._by_group(nodes).items():
            if not isinstance(group, str):
                items.append((members[0], depth, follows))
                continue
            self.opened.add(group)
            callbacks = self.callbacks.pop(group, [])
            within = [each for each in self.nodes if group in each.groups]
            own = (each.after_chord for each in within if each.groups[-1] == group)
            after = next(filter(None, own), [])
            if not (after or callbacks or members[1:]):  # as Celery wraps an errback
                items += self._siblings(members, depth, follows=follows)
                continue
            items.append(_row("chord" if after or callbacks else "group", depth, follows=follows))
            items += self._siblings(members, depth + 1, follows=False)
            items += self._siblings(callbacks, depth, follows=True)
            items += [] if callbacks else self._unsent(after, depth, within)
        return items

    def _branch(self, node: _Node, depth: int, follows: bool) -> list[Any]:
        job = node.job
        own = _row(job.task, depth, follows=follows) | {"id": job.id, "status": job.status}
        after = [child for child in node.children if _starts(node.ahead, child)]
        if not node.ahead and job.state == State.SUCCEEDED and rules_or_safest(job).canvas:
            # It may have dropped its canvas.
            likely = [child for child in node.children if rules_or_safest(child.job).canvas]
            after = likely if len(self._by_group(likely)) == 1 else []
        called = [child for child in node.children if child not in after]
        items = [own, *self._siblings(called, depth + 1, follows=False)]
        if after:
            return items + self._siblings(after, depth, follows=True)
        return [*items, *self._unsent(node.ahead, depth, [node])]

    def _unsent(self, stages: list[Any], depth: int, before: list[_Node]) -> Iterator[Row]:
        """Up to the first stage that has a job, as that has a row of its own."""
        is_over = all(node.job.state == State.SUCCEEDED for node in before)
        for stage in stages[:_AHEAD]:
            if any(its_id in self.ids for _, its_id in stage):
                return
            name = storable(", ".join(dict.fromkeys(task for task, _ in stage)), 200)
            name += f" ({counted(len(stage), 'call')})" * (len(stage) > 1)
            yield _row(name, depth, follows=True) | {"status": "no job" if is_over else "not sent"}


def _is_callback(node: _Node, parent: _Node) -> bool:
    if parent.group is None or parent.ahead:
        return False
    return node.group == parent.group or _starts(parent.after_chord, node)


def _starts(stages: list[list[tuple[str, str]]], node: _Node) -> bool:
    return bool(stages) and any(its_id == node.id for _, its_id in stages[0])


def _row(name: str, depth: int, *, follows: bool) -> Row:
    return {"name": name, "depth": depth, "follows": follows, "id": None, "status": None}
