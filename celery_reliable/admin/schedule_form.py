from collections.abc import Iterable
from typing import Any
from zoneinfo import available_timezones

from celery import current_app
from django import forms
from django.conf import settings as django_settings
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.html import format_html, format_html_join

from ..db.clock import database_now
from ..models import Schedule
from ..models.schedule import DEFINITION
from ..scheduling.fires import check_call, load_tasks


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
            self.fields["timezone"].widget = SuggestingInput(available_timezones() - {"localtime"})
        for name in self.fields.keys() & {"at", "starts_at", "ends_at"}:
            self.fields[name].help_text = f"In {timezone.get_current_timezone_name()}."
            if self.initial.get(name) and not django_settings.USE_TZ:
                self.initial[name] = timezone.make_naive(
                    self.initial[name], timezone.get_default_timezone()
                )

    def _post_clean(self) -> None:
        if self.errors.keys() & {"cron", "every", "at"}:
            return  # the model would add that the timing is missing
        super()._post_clean()  # type: ignore[misc]
        try:
            if "at" in self.changed_data and not self.errors:
                self.instance.refuse_past(database_now())
            if "task" in self.fields and not self.errors.keys() & {
                "task",
                "args",
                "kwargs",
                "options",
            }:
                check_call(self.app, self.instance)
        except ValidationError as error:
            self.add_error(None, error)
