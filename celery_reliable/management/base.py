"""What the commands share: one-line errors, forgiving input, and safe output."""

import argparse
import getpass
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn, TypeVar

from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.management.base import BaseCommand, CommandError, DjangoHelpFormatter
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error, ProgrammingError

from ..operations import Refused
from ..policy.durations import to_seconds
from ..policy.text import printable
from ..policy.times import parse_time
from ..reports import periods
from ..reports.words import clock
from ..scheduling.checking import explain

T = TypeVar("T")


class _Help(DjangoHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


def option_type(read: Callable[[str], T]) -> Callable[[str], T]:
    """argparse would replace the text of a ``ValueError`` with "invalid value"."""

    def checked(text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


duration, age = option_type(to_seconds), option_type(periods.age)
timestamp, past = option_type(parse_time), option_type(periods.past)


def end(text: str) -> datetime:
    moment = timestamp(text)
    if not re.search(r"(?i)\d[t\s,]+\d", text):
        raise argparse.ArgumentTypeError(f"{text!r} may mean the day's start or end: add a time")
    return moment


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def os_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


@contextmanager
def _while_read(stream: Any) -> Iterator[None]:
    """Once a reader such as `head` has gone, drop the output. The command still does its work."""
    try:
        yield
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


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

    def run_from_argv(self, argv: list[str]) -> None:
        try:
            super().run_from_argv(argv)
        finally:
            with _while_read(sys.stdout):
                sys.stdout.flush()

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

    def _write(self, text: str) -> None:
        with _while_read(self.stdout):
            self.stdout.write(text)

    def note(self, text: str) -> None:
        """Apart from the output, which a program may be reading."""
        with _while_read(self.stdout):
            self.stdout.flush()
        with _while_read(self.stderr):
            self.stderr.write(printable(text), style_func=str)

    def say(self, text: object = "") -> None:
        self._write(printable(text))

    def json(self, value: object) -> None:
        self._write(json.dumps(value, cls=DjangoJSONEncoder, indent=2))

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [[_cell(value) for value in row] for row in (headings, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            self._write("  ".join(map(str.ljust, row, widths)).rstrip())


class Report(Command):
    """Prints what one of the console's pages shows."""

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--json", action="store_true", help="print JSON")

    def handle(self, *args: Any, **options: Any) -> None:
        report = self.read(options)
        self.json(report) if options["json"] else self.show(report)

    def read(self, options: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def show(self, report: dict[str, Any]) -> None:
        raise NotImplementedError


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return clock(value)
    return "-" if value is None or value == "" else printable(value)
