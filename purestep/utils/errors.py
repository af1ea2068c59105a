"""The error for mistakes that the user can put right."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """Bad input or settings. The command line prints the message alone and exits with 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_int(name: str, value: object, minimum: int = 1) -> None:
    is_valid = isinstance(value, int) and not isinstance(value, bool) and value >= minimum
    require(is_valid, f"{name} must be an integer of at least {minimum}, not {value!r}.")


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    require(value in choices, f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with a leading space, or nothing when no known name is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def some(items: Sequence[object], shown: int = 5) -> str:
    """The first few items, and how many more there are."""
    rest = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + rest


def listed(messages: Sequence[str], shown: int = 10) -> str:
    """The first few messages, each on an indented line of its own, and how many more there are."""
    rest = [f"... and {len(messages) - shown} more"] if len(messages) > shown else []
    return "".join(f"\n  {message}" for message in [*messages[:shown], *rest])
