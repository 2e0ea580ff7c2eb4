"""A call's arguments as people are shown them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from django.db.models import BinaryField
from django.db.models.functions import Substr

from ..broker.message import Message, NewerFormat
from ..calls.secrets import REPRS, is_among, masker_for, parameters_of, written
from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..models import Job
from ..policy.envelope import headers_in
from ..policy.reprs import mask_repr, split_repr
from ..policy.secrets import Secrets
from ..policy.text import encodable, storable
from .values import MOST_BYTES, Values, payload_of

#: A list reads so much of each message. Its headers come first.
_START = 16_384
#: Of a longer argument, the middle is cut out.
_MOST_CHARACTERS = 20_000

#: An argument's name, which is empty where arguments cannot be told apart, and its text.
Named = list[tuple[str, str]]


def of_job(job: Job) -> tuple[str, str]:
    """The call as Celery shows it, with secrets masked. The body is never decoded."""
    try:
        return _reprs(job, Message.load(job.message).headers)
    except (ValueError, NewerFormat):
        return "(unreadable)", ""


def _reprs(job: Job, headers: Mapping[str, object]) -> tuple[str, str]:
    # Its caller has masked them too, but may not have known the task's `secret_args`.
    args, kwargs = (_masked(str(headers.get(name) or ""), job.task) for name in REPRS)
    return encodable(args), encodable(kwargs)


def by_name(job: Job) -> Named:
    """Whole, where Celery's text has only their start."""
    with suppress(Exception):  # any message that cannot be read, or not safely
        if (whole := _whole(job)) is not None:
            return whole
    return _split(job.task, *of_job(job))


def _whole(job: Job) -> Named | None:
    """None if its caller gave a text of its own for them, which may be meant to hide them."""
    secrets, message = Values(job).secrets, Message.load(job.message)
    if secrets is None or len(message.body) > MOST_BYTES:
        return None
    app, (args, kwargs, _) = _app(), payload_of(message)
    masker = masker_for(app)
    masked = masker.call(job.task, args, kwargs)
    cut = Secrets(secrets.values | masker.found).cut
    for header, clear, hidden in zip(REPRS, (args, kwargs), masked, strict=True):
        celerys = (written(app, header, clear), cut(written(app, header, hidden)))
        if not is_among(str(message.headers.get(header)), *celerys):
            return None
    values = [*((None, value) for value in masked[0]), *masked[1].items()]
    texts = [(name and cut(name), storable(cut(repr(v)), _MOST_CHARACTERS)) for name, v in values]
    return _named(job.task, texts)


def _split(task_name: str, args: str, kwargs: str) -> Named:
    parts = [(text, split_repr(text)) for text in (args, kwargs)]
    return [
        pair
        for text, items in parts
        for pair in ([("", text)] if items is None else _named(task_name, items))
    ]


def _named(task_name: str, texts: Sequence[tuple[str | None, str]]) -> Named:
    """Those with no name are positional, and come first."""
    known = parameters_of(_app(), task_name)

    def name_at(index: int) -> str:
        past = index - len(known.positional)
        return known.positional[index] if past < 0 else f"{known.rest or 'args'}[{past}]"

    return [(encodable(name or name_at(n)), text) for n, (name, text) in enumerate(texts)]


def in_lines(jobs: Sequence[Job]) -> dict[int, str]:
    """By number. For a list, so from Celery's text alone."""
    rows = Job.objects.filter(number__in=[job.number for job in jobs])
    start = Substr("message", 1, _START, output_field=BinaryField())
    starts = dict(rows.values_list("number", start))
    found = {}
    for job in jobs:
        named = _split(job.task, *_reprs(job, headers_in(starts.get(job.number) or b"")))
        found[job.number] = ", ".join(f"{name}={text}" if name else text for name, text in named)
    return found


def of_schedule(task_name: str, args: Any, kwargs: Any, options: Any) -> tuple[str, str, str]:
    """A schedule's args, kwargs and options, with secrets masked."""
    masker = masker_for(_app())
    texts = [repr(part) for part in masker.call(task_name, args or [], kwargs or {})]
    if isinstance(options, Mapping):
        options = dict(options)
        for index, name in enumerate(REPRS):
            if options.get(name) is not None:
                texts[index] = options[name] = _masked(str(options[name]), task_name)
    rest = repr(masker.value(options or {}))
    cut = Secrets(masker.found).cut
    return cut(texts[0]), cut(texts[1]), cut(rest)


def _masked(text: str, task_name: str) -> str:
    return mask_repr(text, masker_for(_app()), task_name)


def _app() -> Any:
    app = get_current_app()
    load_tasks(app)
    return app
