from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from celery import current_app
from django import forms
from django.core.exceptions import ValidationError
from django.utils.html import format_html, format_html_join

from ..db.clock import database_now
from ..models import Schedule
from ..models.schedule import DEFINITION
from ..policy.timing import place, zone_names
from ..reports.schedules import zone_of
from ..scheduling.fires import check_call, load_tasks

_TIMES = {"at", "starts_at", "ends_at"}


def _wall_clock(parts: list[Any]) -> datetime | None:
    if parts and None in parts:
        raise ValidationError("Give both a date and a time.")
    return datetime.combine(*parts) if parts else None


class SuggestingInput(forms.TextInput):
    """Offers values, and accepts any other."""

    def __init__(self, suggestions: Iterable[str]) -> None:
        super().__init__({"class": "vTextField", "autocomplete": "off"})
        self.suggestions = sorted(suggestions)

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> Any:
        field = super().render(name, value, {**(attrs or {}), "list": f"{name}-list"}, renderer)
        options = format_html_join("", '<option value="{}">', zip(self.suggestions))
        return format_html('{}<datalist id="{}-list">{}</datalist>', field, name, options)


class ScheduleForm(forms.ModelForm):  # type: ignore[type-arg]
    class Meta:
        model = Schedule
        fields = ("name", *DEFINITION)
        widgets = {
            name: forms.Textarea({"rows": 2, "cols": 60}) for name in ("args", "kwargs", "options")
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.app = current_app._get_current_object()
        if "task" in self.fields:  # a person who may only view has no fields
            tasks = [name for name in load_tasks(self.app) if not name.startswith("celery.")]
            self.fields["task"].widget = SuggestingInput(tasks)
        if "timezone" in self.fields:
            self.fields["timezone"].widget = SuggestingInput(zone_names().values())
        for name in self.fields.keys() & _TIMES:
            field = self.fields[name]
            field.compress = _wall_clock  # type: ignore[attr-defined]
            field.help_text = "In the schedule's time zone."
            if time := self.initial.get(name):
                zone = zone_of(self.instance) or UTC
                self.initial[name] = time.astimezone(zone).replace(tzinfo=None, microsecond=0)

    def clean(self) -> dict[str, Any]:
        """Place the times in the zone that the form names, as the command does."""
        data = self.cleaned_data
        named = Schedule(timezone=data.get("timezone", ""))
        for name in filter(data.get, _TIMES):
            if data[name] == self.initial.get(name) and zone_of(named) == zone_of(self.instance):
                data[name] = getattr(self.instance, name)  # untouched, to the microsecond
                continue
            try:
                data[name] = place(data[name], zone_of(named) or UTC)
            except ValueError as error:
                self.add_error(name, str(error))
        super().clean()
        return data

    def _post_clean(self) -> None:
        if self.errors.keys() & {"cron", "every", "at"}:
            return  # the model would add that the timing is missing
        saved_at = self.instance.at
        super()._post_clean()  # type: ignore[misc]
        try:
            if (self.instance.pk is None or self.instance.at != saved_at) and not self.errors:
                self.instance.require_a_fire(database_now())
            if "task" in self.fields and not self.errors.keys() & {
                "task",
                "args",
                "kwargs",
                "options",
            }:
                check_call(self.app, self.instance)
        except ValidationError as error:
            self.add_error(None, error)
