"""purestep's errors, the checks that raise them, and helpers for their messages."""

import difflib
import errno
from collections.abc import Iterable, Sequence

LOCK_IS_TAKEN = (errno.EACCES, errno.EAGAIN)  # what `fcntl.lockf` raises if another process has the lock


class UserError(ValueError):
    """A mistake in the input or the settings, which the user can put right.

    The message gives the cause and the fix. The command line prints it without a traceback, and exits with 2.

    Example:
        >>> import purestep
        >>> try:
        ...     raise purestep.UserError("captions.csv has no column of captions.")
        ... except ValueError as error:
        ...     print(error)
        captions.csv has no column of captions.
    """


class Stopped(BaseException):
    """The early end of a run, for a known reason. Like KeyboardInterrupt, it passes `except Exception`.

    Attributes:
        status: the exit status of the command.
    """

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def require(condition: object, message: str) -> None:
    """Raises a `UserError` with `message` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def require_int(name: str, value: object, minimum: int = 1) -> None:
    """Raises a `UserError` about the setting `name` unless `value` is an integer of at least `minimum`."""
    is_valid = isinstance(value, int) and not isinstance(value, bool) and value >= minimum
    require(is_valid, f"{name} must be an integer of at least {minimum}, not {value!r}.")


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raises a `UserError` about the setting `name` unless `value` is one of the `choices`."""
    choices = list(choices)
    require(value in choices, f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the `known` name closest to `name`, or "" if none is close.

    Example:
        >>> "There is no setting 'sede'." + did_you_mean("sede", ["SEED", "STEPS"])
        "There is no setting 'sede'. Did you mean SEED?"
    """
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def join_some(items: Sequence[object], shown: int = 5) -> str:
    """Joins the first `shown` of the `items` with commas, and says how many more there are.

    Example:
        >>> join_some(["a.jpg", "b.jpg", "c.jpg"], shown=2)
        'a.jpg, b.jpg and 1 more'
    """
    text = ", ".join(map(str, items[:shown]))
    if len(items) > shown:
        text += f" and {len(items) - shown} more"
    return text


def list_some(messages: Sequence[str], shown: int = 10) -> str:
    """Puts the first `shown` of the `messages` on new, indented lines, and says how many more there are."""
    lines = list(messages[:shown])
    if len(messages) > shown:
        lines.append(f"... and {len(messages) - shown} more")
    return "".join(f"\n  {line}" for line in lines)
