"""Turns values into texts that a run can store and compare: the same in every process, without secrets."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from purestep.utils.hashing import hash_bytes

_STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_HIDDEN_TEXT = re.compile(r"'sha256:[0-9a-f]{12}'")


def strip_addresses(text: str) -> str:
    """Returns `text` without the memory addresses that a default `repr` holds, such as " at 0x7f3a"."""
    return re.sub(r" at 0x\w+", "", text)


def settings_of(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    """Returns the text of each argument of `function(*args, **kwargs)`, also of the defaults.

    Example:
        >>> def sgd(learning_rate, momentum=0.0): ...
        >>> settings_of(sgd, [0.1], {})
        {'sgd.learning_rate': '0.1', 'sgd.momentum': '0'}
    """
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return {f"{function.__name__}.{name}": _format_value(value) for name, value in call.arguments.items()}


def _format_value(value: Any) -> str:
    """Returns a `repr` that is the same for 0 and 0.0, and for a list and a tuple."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_format_value, value))})"
    return repr(value).removesuffix(".0")


def hide_text(source: str) -> str:
    """Returns `source`, such as a value's `repr`, with a digest in place of each quoted text.

    A text may be a secret, such as a service's key. Equal texts get equal digests, so values can still be
    compared. A digest or an empty text stays as it is.

    Example:
        >>> has_hidden_text(hide_text("Judge(key='secret', retries=3)"))
        True
    """

    def hide(match: re.Match[str]) -> str:
        literal = match[0]
        if literal in ("''", '""') or _HIDDEN_TEXT.fullmatch(literal):
            return literal
        return f"'sha256:{hash_bytes(literal.encode(errors='replace'), digits=12)}'"

    return _STRING_LITERAL.sub(hide, source)


def has_hidden_text(source: str) -> bool:
    """Returns whether `hide_text` has put a digest into `source`."""
    return bool(_HIDDEN_TEXT.search(source))


def find_quoted_texts(source: str) -> list[str]:
    """Returns each quoted text in `source`, with its quotes."""
    return _STRING_LITERAL.findall(source)
