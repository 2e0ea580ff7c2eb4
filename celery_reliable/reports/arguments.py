"""A call's arguments as people are shown them."""

from collections.abc import Mapping
from typing import Any

from ..broker.message import Message, NewerFormat
from ..calls.secrets import REPRS, masker_for
from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..ledger.rows import rules_or_safest
from ..models import Job
from ..policy.reprs import mask_repr
from ..policy.secrets import Secrets
from ..policy.text import encodable


def of_job(job: Job) -> tuple[str, str]:
    """The call as Celery shows it, with secrets masked. The body is never decoded."""
    try:
        headers = Message.load(job.message).headers
    except (ValueError, NewerFormat):
        return "(unreadable)", ""
    args, kwargs = (str(headers.get(name) or "") for name in REPRS)
    if not rules_or_safest(job).secrets:  # or the caller, with the values and the task, masked them
        args, kwargs = _masked(args, job.task), _masked(kwargs, job.task)
    return encodable(args), encodable(kwargs)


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
