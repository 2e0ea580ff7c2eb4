"""Finding the secrets in a call's values by their names, and making a copy that has none."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from itertools import islice
from pickle import PicklingError
from types import FunctionType, ModuleType
from typing import Any
from uuid import UUID

from .inline_secrets import MASK, secret_spans, without
from .secret_names import LABELS, SIGNATURE, VALUES, looks_secret
from .skimming import MIN_ITEMS, Skimmer

#: What lies beyond these limits is not read, and so counts as secret.
MAX_DEPTH = 60
MAX_VALUES = 500_000
MAX_CHARACTERS = 16 * 2**20

_SCALARS = (int, float, Decimal, UUID, date, time)
_NEVER_SECRET = (bool, type(None), timedelta, Enum, type, FunctionType, ModuleType)
_COLLECTIONS = (list, tuple, set, frozenset)
_OF_SIGNATURE = {*SIGNATURE, "options", "subtask_type", "immutable"}
_IDS = {"task_id", "reply_to", "group_id", "group_index", "root_id", "parent_id"}
_BYTES = (bytes, bytearray, memoryview)


@dataclass(frozen=True)
class Parameters:
    """What masking needs to know of a task."""

    positional: Sequence[str] = ()
    #: The names of its ``*args`` and ``**kwargs``.
    rest: str = ""
    more: str = ""
    #: Its ``secret_args`` and ``public_args``.
    secret: Collection[str] = ()
    public: Collection[str] = ()
    #: How many of `positional` have no default.
    required: int = 0

    def name_at(self, index: int) -> str:
        return self.positional[index] if index < len(self.positional) else self.rest

    def declares(self, name: Any) -> bool:
        return name in self.secret or (self.more in self.secret and name not in self.positional)

    @cached_property
    def has_secret_names(self) -> bool:
        return bool(self.secret) or any(map(looks_secret, (*self.positional, self.rest)))

    def lacks_any(self, count: int, kwargs: Collection[str]) -> bool:
        return any(name not in kwargs for name in self.positional[count : self.required])


class Verbatim:
    """Stands in a masked copy for an object, of which only the text is wanted."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


class Masker:
    """Makes masked copies, and notes what it has hidden. A value with no secret is not copied."""

    def __init__(self, parameters_of: Callable[[str], Parameters] = lambda _: Parameters()) -> None:
        self.parameters_of = parameters_of
        #: The text of each hidden value.
        self.found: set[str] = set()
        #: The keys of the dicts among them.
        self.keys: set[str] = set()
        self.hid_any = False
        self._values_left, self._characters_left = MAX_VALUES, MAX_CHARACTERS
        self._hiding = False
        self._around: set[int] = set()
        self._skimmer = Skimmer()

    def call(self, task: str, args: Any, kwargs: Any, *, shift: int = 0) -> tuple[Any, Any]:
        """With `shift`, that many arguments may yet be put in front."""
        if not (isinstance(args, list | tuple) and isinstance(kwargs, Mapping)):
            return self.hide(args), self.hide(kwargs)
        known, given = self.parameters_of(task), args[:MAX_VALUES]
        if not (kwargs or known.has_secret_names) and all(type(value) is int for value in given):
            return args, kwargs  # the most common call
        names = [known.name_at(index) for index in range(len(given) + shift)]
        if shift and known.lacks_any(len(given), kwargs):  # so they will be
            names, shift = names[shift:], 0
        label = _label(dict(zip(names, given, strict=False)) | dict(kwargs))

        def argument(name: str, value: Any, *, secret: bool) -> Any:
            if secret:
                return self.hide(value)
            return value if name in known.public else self._field(name, value, label)

        def is_secret(name: str) -> bool:
            return name in known.secret or (name not in known.public and looks_secret(name))

        masked = [
            argument(name, value, secret=name in known.secret or (shift > 0 and is_secret(later)))
            for name, later, value in zip(names, names[shift:], given, strict=False)
        ]
        named = {
            name: argument(name, value, secret=name not in known.public and known.declares(name))
            for name, value in kwargs.items()
        }
        return _like(args, masked), kwargs if _same(kwargs.values(), named.values()) else named

    def hide(self, value: Any) -> Any:
        """Mask a whole value. None, a flag and an empty value say nothing, and stay."""
        if value is None or type(value) is bool or (type(value) in (str, bytes) and not value):
            return value
        if type(value) in (list, tuple, dict) and not value:
            return value
        before, self._hiding, self.hid_any = self._hiding, True, True
        self.value(value)
        self._hiding = before
        return MASK

    def value(self, value: Any) -> Any:
        self._values_left -= 1
        if self._values_left < 0 or len(self._around) > MAX_DEPTH:
            return self._unread()
        try:
            return self._read(value)
        except Exception:  # user code, in a class of its own
            return self._unread()

    def _read(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, _NEVER_SECRET):
            return value
        if isinstance(value, _SCALARS):
            if self._hiding:
                with suppress(ValueError):  # too many digits to write
                    self.found.add(str(value))
            return value
        if isinstance(value, _BYTES):
            try:
                text = bytes(value).decode(errors="surrogateescape" if self._hiding else "strict")
            except UnicodeError:  # in binary data, any name would be there by chance
                return value
            masked = self._text(text)
            return value if masked is text else masked.encode(errors="surrogateescape")
        is_long = type(value) in (list, tuple, dict) and len(value) >= MIN_ITEMS
        if is_long and not self._hiding and self._skimmer.has_no_secret(value):
            return value
        if id(value) in self._around:
            return Verbatim("...")
        self._around.add(id(value))
        try:
            if isinstance(value, Mapping):
                return self._mapping(value)
            if isinstance(value, _COLLECTIONS) and not hasattr(value, "_fields"):
                return self._collection(value)
            return self._object(value)
        finally:
            self._around.discard(id(value))

    def _unread(self) -> str:
        self.hid_any = True
        return MASK

    def _field(self, name: Any, value: Any, label: tuple[str, str] | None) -> Any:
        if label and name in VALUES:
            name = label[1]
        elif label and name == label[0]:
            return self.value(value)
        if _is_secret_name(name):
            return self.hide(value)
        return value if not self._hiding and _is_two_field_names(value) else self.value(value)

    def _mapping(self, value: Mapping[Any, Any]) -> Any:
        # A canvas is a dict, but has a length and items of its own.
        items = dict.items(value) if isinstance(value, dict) else value.items()
        fields = dict(islice(items, max(self._values_left, 0) + 1))
        is_signature = isinstance(fields.get("task"), str) and fields.keys() >= SIGNATURE
        call = self._signature(fields) if is_signature else {}
        if call and not self._hiding and _has_only_ids_besides(fields):  # each step of a long chain
            return value if _same([fields[name] for name in call], call.values()) else fields | call
        label = _label(fields)
        masked, changed = {}, False
        for name, item in fields.items():
            new = call[name] if name in call else self._field(name, item, label)
            if self._hiding:
                self._note_key(str(name))
            new_name = self._text(name) if type(name) is str and not self._hiding else name
            masked[new_name] = new
            changed = changed or new is not item or new_name is not name
        return masked if changed else value

    def _note_key(self, name: str) -> None:
        """Most keys inside a secret only name its parts, but a card's number may be one."""
        self.keys.add(name)
        if sum(map(str.isdigit, name)) >= 4:
            self.found.add(name)

    def _signature(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Its masked args and kwargs. It may yet be given the result of the step before it."""
        shift, options = 0 if fields.get("immutable") else 1, fields.get("options")
        call = self.call(fields["task"], fields["args"] or (), fields["kwargs"] or {}, shift=shift)
        own = options if isinstance(options, Mapping) else {}
        return {
            name: MASK if own.get(f"{name}repr") is not None else masked or fields[name]
            for name, masked in zip(("args", "kwargs"), call, strict=True)
        }

    def _collection(self, value: Any) -> Any:
        is_pair = len(value) == 2 and isinstance(value, list | tuple)
        masked: list[Any] = []
        before: Any = None
        for item in islice(value, max(self._values_left, 0) + 1):
            # ("Authorization", value), or a command's ["--password", value]
            is_name = is_pair or (type(before) is str and before.startswith("--"))
            named = is_name and _is_secret_name(before) and _is_one_word(before)
            masked.append(self.hide(item) if named else self.value(item))
            before = item
        return _like(value, masked)

    def _object(self, value: Any) -> Any:
        """Its own text may leave fields out, so one that has a secret is shown by class alone."""
        try:  # what pickle would store of it, and not all that it refers to
            state = value._asdict() if hasattr(type(value), "_asdict") else value.__reduce_ex__(4)
        except (TypeError, PicklingError):
            return value
        state = state[1:3] if isinstance(state, tuple) else state
        if self.value(state) is state:
            return value
        return Verbatim(f"<{type(value).__name__} {MASK}>")

    def _text(self, text: str) -> str:
        if self._hiding:
            self.found.add(text)
        if not _may_name_a_secret(text):
            return text
        self._characters_left -= len(text)
        if self._characters_left < 0:
            return self._unread()
        if text.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                parsed = json.loads(text)
                masked = self.value(parsed)
                return text if masked is parsed else json.dumps(masked, ensure_ascii=False)
        if not (spans := secret_spans(text)):
            return text
        self.hid_any = True
        self.found.update(text[start:end] for start, end in spans)
        return without(text, spans)


def _is_secret_name(name: Any) -> bool:
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    return isinstance(name, str) and looks_secret(name)


def _is_one_word(name: Any) -> bool:
    text = name.decode("latin-1") if isinstance(name, bytes) else name
    return bool(text.replace("-", "").replace("_", "").isalnum())


def _is_two_field_names(value: Any) -> bool:
    """As in ``update_fields=["token", "updated_at"]``, which is no name with its value."""
    is_pair = type(value) is list and len(value) == 2
    return is_pair and all(type(n) is str and re.fullmatch("[a-z_]{1,30}", n) for n in value)


def _has_only_ids_besides(signature: dict[str, Any]) -> bool:
    """Whether all but its arguments is Celery's, and would be in its message's headers anyway."""
    options = signature.get("options")
    is_usual = signature.keys() == _OF_SIGNATURE and signature["subtask_type"] is None
    if not (is_usual and type(options) is dict and options.keys() <= _IDS):
        return False
    return all(map(_is_plain, (signature["task"], signature["immutable"], *options.values())))


def _is_plain(value: Any) -> bool:
    if type(value) is str:
        return not _may_name_a_secret(value)
    return value is None or type(value) in (int, bool)


def _may_name_a_secret(text: str) -> bool:
    return ":" in text or "=" in text or "[" in text or "--" in text


def _label(fields: dict[Any, Any]) -> tuple[str, str] | None:
    """The field that names the field ``value``, and the name that it gives."""
    if fields.keys().isdisjoint(VALUES):
        return None
    return next(((n, fields[n]) for n in LABELS if isinstance(fields.get(n), str)), None)


def _same(old: Collection[Any], new: Collection[Any]) -> bool:
    return len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))


def _like(original: Any, items: list[Any]) -> Any:
    if _same(original, items):
        return original
    return tuple(items) if isinstance(original, tuple) else items
