"""`reliable_jobs pause` and `resume`."""

import logging
from typing import Any

from django.core.management.base import CommandError

from .. import operations
from ..db.clock import database_now
from ..ledger.pauses import remove
from ..models import Pause
from ..policy.text import printable
from ..reports import names, pauses
from ..reports.jobs import ANY_KEY
from .base import Command, os_user

logger = logging.getLogger("celery_reliable")


def add_actions(command: Command, group: Any) -> None:
    pausing = command.subcommand(group, "pause", operations.pause.__doc__ or "")
    resuming = command.subcommand(group, "resume", operations.resume.__doc__ or "")
    for parser, reason in ((pausing, "why, for whoever sees jobs"), (resuming, "why, for the log")):
        for kind, text in (
            ("task", "a task's full name, or its last part"),
            ("queue", "a queue's name"),
            ("key", ANY_KEY),
        ):
            # Appended, or a second --task would silently take the place of the first.
            parser.add_argument(f"--{kind}", action="append", default=[], help=text)
        parser.add_argument("--reason", type=str.strip, default="", help=reason)
    text = "pause exactly this name, even if nothing known matches it"
    pausing.add_argument("--force", action="store_true", help=text)


def pause(command: Command, options: dict[str, Any]) -> None:
    match = names.look_up(*_named("pause", options), literally=options["force"])
    if not (match.is_known or options["force"]):
        raise CommandError(f"{match.doubt} Nothing was paused. To pause it anyway, add --force.")
    (kind, name), reason = match.target, options["reason"]
    before = Pause.objects.filter(pk=match.target.id).first()
    paused = operations.pause(**{kind: name}, reason=reason, by=os_user())
    if before:
        command.say(pauses.already(before, reason, database_now(), show_data=True))
    else:
        command.say(f"Paused the {paused}. Calls are still accepted, and running bodies finish.")
    if reason or not before:
        _log("paused", paused, reason)
    for note in (names.not_covered(match.target), "" if match.is_known else match.doubt):
        if note:
            command.note(note)


def resume(command: Command, options: dict[str, Any]) -> None:
    paused = names.to_resume(*_named("resume", options))
    held = pauses.held_in_words(paused)
    if remove(paused.id) is None:
        raise CommandError(f"The {paused} has just been resumed by someone else.")
    command.say(f"Resumed the {paused}, which held {held}.")
    _log("resumed", paused, options["reason"])
    if others := pauses.in_words(show_data=True):
        command.note(f"Still paused: {others}.")


def _named(action: str, options: dict[str, Any]) -> tuple[str, str]:
    given = [(kind, name) for kind in names.KINDS for name in options[kind]]
    if len(given) != 1:
        raise CommandError(f"Say what to {action}: give exactly one --task, --queue or --key.")
    return given[0]


def _log(done: str, paused: Pause, reason: str) -> None:
    why = f": {pauses.without_key(reason, paused)}" if reason else ""
    what = pauses.title(paused, show_data=False)
    logger.info("%s", printable(f"{os_user() or 'A command'} {done} the {what}{why}"))
