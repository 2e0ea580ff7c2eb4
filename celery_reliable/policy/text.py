"""Text that every database stores and every terminal shows as it is."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType

MAX_ERROR = 2_000
MAX_TRACEBACK = 16_000


def encodable(text: str) -> str:
    """Escape halves of surrogate pairs, which no database or page can hold."""
    return text.encode(errors="backslashreplace").decode()


def storable(text: str, limit: int) -> str:
    """Escape what databases refuse, and cut the middle out to fit `limit` characters."""
    text = encodable(text.replace("\0", "\\x00"))
    if len(text) <= limit:
        return text
    mark = " [... cut ...] "
    half = (limit - len(mark)) // 2
    return text[:half] + mark + text[-half:]


def printable(text: object) -> str:
    """One line in which control characters are spelled out."""
    if (line := str(text)).isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def own_frames(error: BaseException) -> TracebackType | None:
    """Its traceback from the first frame that is neither Celery's nor ours."""
    frames = error.__traceback__
    while frames and frames.tb_next and _is_plumbing(frames):
        frames = frames.tb_next
    return frames


def _is_plumbing(frames: TracebackType) -> bool:
    module = str(frames.tb_frame.f_globals.get("__name__"))
    return module.startswith(("celery.", "celery_reliable."))


@dataclass(frozen=True)
class Failure:
    """What went wrong in an attempt, ready to store."""

    error: str
    traceback: str = ""
    #: The exception in a form from which a result backend can be told later.
    exception: bytes | None = None

    @classmethod
    def of(cls, error: BaseException, cut: Callable[[str], str]) -> "Failure":
        """`cut` takes secrets out, before a shortening could leave half of one."""
        try:
            summary = f"{type(error).__name__}: {cut(str(error))}".removesuffix(": ")
        except Exception:  # its __str__ is user code
            summary = type(error).__name__
        trace = "".join(traceback.format_exception(type(error), error, own_frames(error)))
        return cls(storable(summary, MAX_ERROR), storable(cut(trace), MAX_TRACEBACK))
