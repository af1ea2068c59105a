"""Makes texts of objects that are the same in every process."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def strip_addresses(text: str) -> str:
    """Returns `text` without the memory addresses that a default `repr` holds, such as " at 0x7f3a"."""
    return re.sub(r" at 0x\w+", "", text)


def settings_of(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    """Returns each argument of a call, also the defaults, as a text under a name such as "adamw.eps"."""
    arguments = inspect.signature(function).bind(*args, **kwargs)
    arguments.apply_defaults()
    return {f"{function.__name__}.{name}": _plain_text(value) for name, value in arguments.arguments.items()}


def _plain_text(value: Any) -> str:
    """It is the same for 0 and 0.0, and for a list and a tuple."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_plain_text, value))})"
    return repr(value).removesuffix(".0")
