from typing import Any

from django import forms

from ..ledger.pauses import MAX_REASON
from ..operations import Refused
from ..reports import names


class ReasonForm(forms.Form):
    reason = forms.CharField(
        required=False,
        max_length=MAX_REASON,
        widget=forms.TextInput({"class": "vLargeTextField"}),
        help_text="Optional. It is written to the admin's log.",
    )


class PauseForm(ReasonForm):
    kind = forms.ChoiceField(label="Pause a", widget=forms.RadioSelect, initial="task")
    name = forms.CharField(
        strip=False,
        widget=forms.TextInput({"class": "vLargeTextField", "autofocus": True}),
    )
    #: Its value is the name that was questioned, so that a tick does not cover a new slip.
    anyway = forms.CharField(required=False, strip=False)
    field_order = ("kind", "name", "reason")

    def __init__(self, *args: Any, show_data: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.match: names.Match | None = None
        kind: Any = self.fields["kind"]
        # Seeing which jobs a key's pause holds would confirm a guess at their arguments.
        kind.choices = [(each, each) for each in names.KINDS if show_data or each != "key"]
        kind.error_messages["invalid_choice"] = "Choose one of these."
        if not show_data:
            kind.help_text = "Pausing a key needs the permission view_job_data."
        keys = " A key is the whole of it, as a job's page shows it." if show_data else ""
        self.fields["name"].help_text = f"For a task, the last part of its name is enough.{keys}"
        self.fields["reason"].help_text = "Optional. Everyone who can see jobs can read it."

    @property
    def questioned(self) -> str:
        """What `anyway` must be, if the name is not known."""
        return " ".join(self.match.target) if self.match and not self.match.is_known else ""

    def clean(self) -> None:
        kind, name = self.cleaned_data.get("kind"), self.cleaned_data.get("name")
        if not (kind and name):
            return
        is_meant = self.cleaned_data.get("anyway") == f"{kind} {name.strip()}"
        try:
            self.match = names.look_up(kind, name, literally=is_meant)
        except Refused as refusal:
            self.add_error("name", str(refusal))
            return
        if not (self.match.is_known or is_meant):
            self.add_error("name", self.match.doubt)
