"""Reading an inbox row, which may hold anything. No error here quotes its arguments."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from .nesting import MAX_DEPTH, require_shallow

MAX_TEXT = 255
#: Enough of a name to tell that it is too long.
TEXT_BYTES = 4 * MAX_TEXT + 1
_KINDS = {list: "array", dict: "object", str: "string", bool: "boolean"}


def read_text(column: str, stored: bytes | None) -> str:
    """A task's name or a tenant, without padding. Empty if there is none. Raises ``ValueError``."""
    text = (stored or b"").decode(errors="surrogateescape").strip()
    if len(text) > MAX_TEXT or len(stored or b"") >= TEXT_BYTES:
        raise ValueError(f"The row's {column} is over {MAX_TEXT} characters long")
    if not text.isprintable():
        raise ValueError(f"The row's {column} has a character that cannot be printed: {text!r}")
    return text


def read_arguments(args: bytes | None, kwargs: bytes | None) -> tuple[list[Any], dict[str, Any]]:
    """Raises ``ValueError``."""
    found = _read("args", args, list), _read("kwargs", kwargs, dict)
    require_shallow("the row", *found)
    return found


def _read(column: str, stored: bytes | None, kind: type) -> Any:
    try:
        text = (stored or b"").decode().strip() or "null"
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except UnicodeError:
        why = "is not UTF-8 text"
    except RecursionError:
        why = f"is nested more than {MAX_DEPTH} deep"
    except json.JSONDecodeError as error:
        why = f"is not JSON: {error}"
    except ValueError:
        why = "has a number that is not finite, or is too long"
    else:
        if isinstance(value, kind) or value is None:
            return value or kind()
        why = f"is a JSON {_KINDS.get(type(value), 'number')}, and must be an {_KINDS[kind]}"
    raise ValueError(f"The row's {column} {why}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


@dataclass
class LeftBehind:
    """Rows that are left for later, and the later rows that must not overtake them.

    A row's keys are not known until its call is built, and tasks may share an ordering key.
    """

    tasks: set[str] = field(default_factory=set)
    any_ordered: bool = False

    def add(self, name: str, *, is_ordered: bool) -> None:
        self.tasks.add(name)
        self.any_ordered |= is_ordered

    def holds(self, name: str, *, is_ordered: bool) -> bool:
        """A row that it holds is left behind too."""
        if held := name in self.tasks or (is_ordered and self.any_ordered):
            self.add(name, is_ordered=is_ordered)
        return held
