"""Telling quickly that a large value has no secret.

Every call's arguments are searched, and reading them one by one takes ten times as long as
serialising them. This takes a whole level of nesting at a time, and leaves any doubt to `masking`.
"""

import re
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

from .inline_secrets import may_have_secrets
from .secret_names import LABELS, SIGNATURE, VALUES, any_looks_secret

#: A shorter list or dict is read sooner than it is skimmed.
MIN_ITEMS = 16
_MAX_LEVELS = 20
#: Of items and characters. A value may contain itself.
_BUDGET = 2**25
_COST_OF_ITEM = 8

_SCALARS = {int, float, bool, type(None), Decimal, UUID, date, datetime, time}
#: A text that may be JSON, or a command's option.
_HAS_PARTS = re.compile(r"\n(?:--|[^\S\n]*+[{\[])")


class Skimmer:
    def __init__(self) -> None:
        self._left = _BUDGET

    def has_no_secret(self, value: Any) -> bool:
        level = [value]
        for _ in range(_MAX_LEVELS):
            kinds = set(map(type, level))
            if kinds <= _SCALARS:
                return True
            if not kinds - _SCALARS <= {str, dict, list, tuple}:
                return False
            texts, dicts, lists = (
                [] if kinds.isdisjoint(wanted) else [item for item in level if type(item) in wanted]
                for wanted in ({str}, {dict}, {list, tuple})
            )
            self._left -= sum(map(len, texts)) + _COST_OF_ITEM * sum(map(len, dicts + lists))
            if self._left < 0 or _is_doubtful(texts, dicts, lists):
                return False
            level = list(chain.from_iterable(chain(map(dict.values, dicts), lists)))
        return False


def _is_doubtful(texts: list[str], dicts: list[dict[Any, Any]], lists: list[Any]) -> bool:
    keys = set(chain.from_iterable(dicts))
    if keys >= SIGNATURE or not set(map(type, keys)) - _SCALARS <= {str}:
        return True
    names = [*keys, *(pair[0] for pair in lists if len(pair) == 2)]
    if not keys.isdisjoint(VALUES):
        names += [each.get(label) for label in keys.intersection(LABELS) for each in dicts]
    if any_looks_secret({name for name in names if type(name) is str}):
        return True
    text = "\n".join(["", *texts, *(key for key in keys if type(key) is str)])
    return bool(_HAS_PARTS.search(text)) or may_have_secrets(text)
