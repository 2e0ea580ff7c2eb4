"""What the commands share: one-line errors, forgiving input, and safe output."""

import argparse
import json
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NoReturn

from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.management.base import BaseCommand, CommandError, DjangoHelpFormatter
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error, ProgrammingError

from ..db.clock import database_now, to_utc
from ..operations import Refused
from ..policy.durations import to_long_seconds, to_seconds
from ..policy.text import printable
from ..policy.times import parse_time
from ..reports.words import clock
from ..scheduling.checking import explain


class _Help(DjangoHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


def duration(text: str, read: Callable[[str], float] = to_seconds) -> float:
    try:
        return read(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def age(text: str) -> float:
    """A duration that picks the jobs to act on, so that a guess at its unit could delete them."""
    seconds = duration(text, to_long_seconds)
    if seconds and not any(map(str.isalpha, text)):
        raise argparse.ArgumentTypeError(f"{text!r} needs a unit, as in 30d or 12h")
    return seconds


def timestamp(text: str) -> datetime:
    """Naive if the text names no offset."""
    try:
        return parse_time(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def end(text: str) -> datetime:
    moment = timestamp(text)
    if not re.search(r"(?i)\d[t\s,]+\d", text):
        raise argparse.ArgumentTypeError(f"{text!r} may mean the day's start or end: add a time")
    return moment


def past(text: str) -> Callable[[], datetime]:
    """A time, or a duration that means so long ago."""
    if text.strip()[:4].isdecimal() and "-" in text:
        return partial(to_utc, timestamp(text))
    ago = timedelta(seconds=age(re.sub(r"(?i)ago\s*$", "", text)))
    return lambda: database_now() - ago


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


class Command(BaseCommand):
    examples = ""
    suppressed_base_arguments = {
        *("--version", "--verbosity", "--pythonpath", "--traceback", "--no-color", "--force-color"),
        "--skip-checks",
    }

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> Any:
        parser = super().create_parser(
            prog_name, subcommand, formatter_class=_Help, epilog=self.examples
        )
        return self._with_short_errors(parser)

    def subcommand(self, group: Any, name: str, text: str, *, reads: bool = False) -> Any:
        parser = self._with_short_errors(group.add_parser(name, help=text, description=text))
        if reads:
            parser.add_argument("--json", action="store_true", help="print JSON")
        return parser

    def _with_short_errors(self, parser: Any) -> Any:
        def error(message: str) -> NoReturn:
            if parser.called_from_command_line:
                parser.exit(2, f"{parser.prog}: {printable(message)} (see --help)\n")
            raise CommandError(message)

        parser.error = error
        return parser

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except (Refused, ImproperlyConfigured, CommandError) as error:
            raise CommandError(printable(error)) from error
        except ValidationError as error:
            raise CommandError(printable(explain(error))) from error
        except Error as error:
            cause = str(error).partition("\n")[0]
            unmigrated = isinstance(error, ProgrammingError) or "no such table" in cause
            hint = " Run: python manage.py migrate" if unmigrated else ""
            raise CommandError(f"The database failed: {printable(cause)}.{hint}") from error

    def say(self, text: object = "") -> None:
        self.stdout.write(printable(text))

    def json(self, value: object) -> None:
        self.stdout.write(json.dumps(value, cls=DjangoJSONEncoder, indent=2))

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [[_cell(value) for value in row] for row in (headings, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            self.stdout.write("  ".join(map(str.ljust, row, widths)).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return clock(value)
    return "-" if value is None or value == "" else printable(value)
