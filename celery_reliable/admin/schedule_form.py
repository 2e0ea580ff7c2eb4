from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from datetime import UTC, datetime, timedelta
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.http import QueryDict
from django.utils.html import format_html, format_html_join

from ..db.clock import database_now, to_utc
from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..models import Schedule
from ..models.schedule import OFF
from ..models.schedule_definition import DEFINITION
from ..models.schedule_fields import to_json
from ..policy.keys import digest
from ..policy.times import parse_time, place, zone_names
from ..reports.schedules import zone_of
from ..scheduling.checking import check_call

_TIMES = {"at", "starts_at", "ends_at"}
_RULES = {"cron", "every", "at"}
_EDITED = ("name", "description", *DEFINITION)


def _wall_clock(parts: list[Any]) -> datetime | None:
    if parts and None in parts:
        raise ValidationError("Give both a date and a time.")
    return datetime.combine(*parts) if parts else None


class ClockField(forms.TimeField):
    """Takes what the command takes too, such as 17.45 and 5pm."""

    def to_python(self, value: Any) -> Any:
        with suppress(ValueError):
            if not (found := parse_time(f"2000-01-01 {value}")).tzinfo and str(value).strip():
                return found.time()
        return super().to_python(value)


class SuggestingInput(forms.TextInput):
    """Offers values, and accepts any other."""

    def __init__(self, suggestions: Iterable[str], **attrs: str) -> None:
        super().__init__({"class": "vTextField", "autocomplete": "off", **attrs})
        self.suggestions = sorted(suggestions)

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> Any:
        field = super().render(name, value, {**(attrs or {}), "list": f"{name}-list"}, renderer)
        options = format_html_join("", '<option value="{}">', zip(self.suggestions))
        return format_html('{}<datalist id="{}-list">{}</datalist>', field, name, options)


def _fingerprint(value: Any) -> str:
    """The same for a stored value and for what its untouched input sends back."""
    if isinstance(value, str):
        value = value.replace("\r\n", "\n").strip()
    try:
        return digest(to_json(str(value) if type(value) in (int, timedelta) else value or None))[
            :12
        ]
    except (ValueError, TypeError):  # the model's validation names the cause
        return ""


class ScheduleForm(forms.ModelForm):  # type: ignore[type-arg]
    #: When the form was opened, which is where a new row's interval counts from, and a fingerprint
    #: of each value then. So a colleague's change since is told from this person's own.
    opened = forms.CharField(widget=forms.HiddenInput, required=False)

    class Meta:
        model = Schedule
        fields = _EDITED
        widgets = {
            name: forms.Textarea({"rows": 2, "cols": 60})
            for name in ("description", "args", "kwargs", "options")
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.app = get_current_app()
        self.stored = copy(self.instance) if self.instance.pk else None
        self.now = database_now()
        #: The fields that this person changed.
        self.touched: list[str] = []
        if "task" in self.fields:  # a person who may only view has no fields
            tasks = [name for name in load_tasks(self.app) if not name.startswith("celery.")]
            self.fields["task"].widget = SuggestingInput(tasks)
        if "timezone" in self.fields:
            default = str(zone_of(Schedule()) or "")
            self.fields["timezone"].widget = SuggestingInput(
                zone_names().values(), placeholder=default
            )
        for name in self.fields.keys() & _TIMES:
            field: Any = self.fields[name]
            field.compress = _wall_clock
            field.fields = (field.fields[0], ClockField(required=False))
            field.help_text = "In the schedule's time zone."
            if time := self.initial.get(name):
                zone = zone_of(self.instance) or UTC
                self.initial[name] = time.astimezone(zone).replace(tzinfo=None, microsecond=0)
        self.current = {n: _fingerprint(self.initial.get(n)) for n in _EDITED if n in self.fields}
        self.seen = QueryDict(self.data.get("opened", ""), mutable=True)
        if not self.seen:
            self.seen.update(self.current)
        self.seen.setdefault("time", f"{self.now:%Y-%m-%dT%H:%M:%SZ}")
        self.initial["opened"] = self.seen.urlencode()
        if self.stored is None:
            self.instance.planned_for = OFF  # so that it waits for its next occurrence
            self.instance.created_at = self.now
            with suppress(ValueError):
                self.instance.created_at = min(to_utc(parse_time(str(self.seen["time"]))), self.now)

    @property
    def changed_data(self) -> list[str]:
        return self.touched

    def clean(self) -> dict[str, Any]:
        data = self.cleaned_data
        typed = {name: _fingerprint(data[name]) for name in self.current if name in data}
        # A field that was not in the form when it was opened has not been touched.
        self.touched = [name for name in typed if typed[name] != self.seen.get(name, typed[name])]
        if self.stored:
            self._merge(typed)
        # Times are placed in the zone that the form names, as the command does.
        zone = zone_of(Schedule(timezone=data.get("timezone", "")))
        moved = self.stored is None or zone != zone_of(self.stored)
        for name in filter(data.get, _TIMES):
            if name not in self.touched and not moved:
                data[name] = getattr(self.instance, name)  # to the microsecond
                continue
            self.touched += [name] * (name not in self.touched)
            try:
                data[name] = place(data[name], zone or UTC)
            except ValueError as error:
                self.add_error(name, str(error))
        super().clean()
        return data

    def _merge(self, typed: dict[str, str]) -> None:
        """Keep what others have saved since the form was opened, or show the conflict."""
        meant = set(self.touched)
        for changed, so_also in ((_RULES, _RULES), (_TIMES, {"timezone"})):
            meant |= so_also & self.seen.keys() if changed & meant else set()
        self.touched = [n for n in typed if n in meant and typed[n] != self.current[n]]
        for name in typed:
            if name not in self.touched:
                self.cleaned_data[name] = self.initial.get(name)
            elif self.current[name] != self.seen[name]:
                theirs = self.fields[name].prepare_value(self.initial.get(name))
                self.add_error(
                    name,
                    f"Someone else has changed this to {theirs or 'nothing'} meanwhile. "
                    "Save again to replace that with yours.",
                )
                self.seen[name] = self.current[name]
                self.data = self.data.copy()  # type: ignore[attr-defined]
                self.data["opened"] = self.seen.urlencode()

    def _post_clean(self) -> None:
        if self.errors.keys() & _RULES:
            return  # the model would add that the timing is missing
        super()._post_clean()  # type: ignore[misc]
        for name in self.current.keys() - self.touched if self.stored else ():
            setattr(self.instance, name, getattr(self.stored, name))
        try:
            if not self.errors:
                self.instance.clean()
                self.instance.check_change(self.stored, self.now)
            call = {"task", "args", "kwargs", "options"}
            if "task" in self.fields and not self.errors.keys() & call:
                check_call(self.app, self.instance)
        except ValidationError as error:
            self.add_error(None, error)
