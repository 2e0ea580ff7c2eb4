"""What makes two failures the same kind: the error's class, and the place that raised it."""

import re

MAX_CLASS, MAX_PLACE = 80, 200
#: As the class of an error whose text does not start with one.
OTHER = "(other)"

_CLASS = re.compile(r"_?[A-Z](?=\w*[a-z])\w{1,78}|[a-z]{0,8}error|timeout", re.ASCII)
_BARE = re.compile(r"[A-Za-z]+|Http\d{3}")
# An exception group indents its frames behind bars.
_FRAME = re.compile(r'^[ |]+File "([^"\n]+)", line (\d+), in (\S+)$', re.MULTILINE)
_LIBRARY = re.compile(r"/(site-packages|dist-packages|lib/python\d[\w.]*|celery_reliable)/|^<")


def class_of(error: str) -> str | None:
    """The class that a stored error starts with. Other text may quote an argument."""
    head, colon, _ = error.partition(": ")
    return head if _CLASS.fullmatch(head) and (colon or _BARE.fullmatch(head)) else None


def place_of(traceback: str) -> str:
    """The project's last line in it: a library's would be the same for unrelated calls."""
    frames = [(path.replace("\\", "/"), *rest) for path, *rest in _FRAME.findall(traceback)]
    if not frames:
        return ""
    path, line, function = ([f for f in frames if not _LIBRARY.search(f[0])] or frames)[-1]
    # Not the whole path, which may change with each deploy.
    return f"{'/'.join(path.split('/')[-2:])}:{line} in {function}"[-MAX_PLACE:]


def kind_of(outcome: str, error: str, traceback: str) -> tuple[str | None, str]:
    """An attempt's class and place. No class if it did not fail, as with a bare `self.retry()`."""
    if outcome not in ("failed", "crashed") or error.startswith("Retry: "):
        return None, ""
    return class_of(error) or OTHER, place_of(traceback)
