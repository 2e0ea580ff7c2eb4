"""A cron expression in plain words, built from the parsed values so that it cannot disagree."""

from collections.abc import Callable, Sequence

from .cron import MONTHS, WEEKDAYS, Cron, Field

_ORDINALS = ["first", "second", "third", "fourth", "fifth"]


def describe_cron(cron: Cron) -> str:
    text = _time(cron)
    days = _days(cron)
    if days:
        text += f", {days}"
    elif text[3].isdigit():
        text += " every day"
    if not cron.month.full:
        text += f", in {_join(_runs(cron.month.values, lambda month: MONTHS[month - 1]))}"
    return text[0].upper() + text[1:]


def _time(cron: Cron) -> str:
    seconds, minutes, hours = cron.second.values, cron.minute.values, cron.hour.values
    if len(seconds) == 1 and len(minutes) * len(hours) <= 6:
        tail = f":{seconds[0]:02}" if seconds[0] else ""
        return "at " + _join([f"{h:02}:{m:02}{tail}" for h in hours for m in minutes])
    parts = [] if seconds == (0,) else [_within(cron.second, "second")]
    if not parts:
        parts.append(_within(cron.minute, "minute"))
    elif not cron.minute.full:
        parts.append(f"during {_listed(minutes, 'minute')}")
    elif parts[0].startswith("at"):
        parts.append("of every minute")
    if not cron.hour.full:
        parts.append(f"during {_listed(hours, 'hour')}")
    elif parts[-1].startswith(("at minute", "during")):
        parts.append("of every hour")
    return " ".join(parts)


def _within(field: Field, unit: str) -> str:
    if field.full:
        return f"every {unit}"
    step = field.values[1] if len(field.values) > 1 else 0
    if step and 60 % step == 0 and field.values == tuple(range(0, 60, step)):
        return f"every {step} {unit}s"
    return f"at {_listed(field.values, unit)}"


def _days(cron: Cron) -> str:
    dates = [_listed(cron.day.values, "day")] if cron.day.values else []
    dates += ["the last day"] * len(cron.day.special)
    date = _join(dates) + " of the month"
    names = _runs(cron.weekday.values, WEEKDAYS.__getitem__)
    names += map(_nth_weekday, cron.weekday.special)
    if cron.day.full and cron.weekday.full:
        return ""
    if cron.day.full or cron.weekday.full:
        if not cron.both_days:
            return ""
        return f"on {_join(names) if cron.day.full else date}"
    if cron.both_days:
        return f"on {date} if it is {_join(names, 'or')}"
    return f"on {date} and also on {_join(names)}"


def _nth_weekday(special: str) -> str:
    if special.startswith("l"):
        return f"the last {WEEKDAYS[int(special[1])]} of the month"
    return f"the {_ORDINALS[int(special[2]) - 1]} {WEEKDAYS[int(special[0])]} of the month"


def _listed(values: Sequence[int], unit: str) -> str:
    return f"{unit}{'s' * (len(values) > 1)} {_join(_runs(values, str))}"


def _runs(values: Sequence[int], name: Callable[[int], str]) -> list[str]:
    runs: list[list[int]] = []
    for value in values:
        if runs and runs[-1][-1] == value - 1:
            runs[-1].append(value)
        else:
            runs.append([value])
    words: list[str] = []
    for run in runs:
        words += [f"{name(run[0])} to {name(run[-1])}"] if len(run) > 2 else map(name, run)
    return words


def _join(words: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)
