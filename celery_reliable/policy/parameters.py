"""Reading a function's parameters."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

signature_of: Callable[[Callable[..., object]], inspect.Signature]
if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations stay text, because they may name what is imported only for type checkers.
    signature_of = partial(inspect.signature, annotation_format=Format.STRING)
else:
    signature_of = inspect.signature


def by_name(signature: inspect.Signature | None, args: Any, kwargs: Any) -> dict[str, Any]:
    """With defaults. An argument that has no parameter goes by its position, as text."""
    if signature:
        with suppress(TypeError):  # the call no longer fits its task
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            return call.arguments
    names = list(signature.parameters) if signature else []
    names += map(str, range(len(names), len(args)))
    return dict(zip(names, args, strict=False)) | dict(kwargs)
