"""Shell-style patterns over parameter names, such as `backbone.*` or `*.bias`."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from purestep.utils.errors import UserError, require, some

# One number for all parameters, or (pattern, number) pairs of which the first match counts.
PerPattern = float | Sequence[tuple[str, float]]


# A pattern that starts like this may match nothing, so that one file serves several models.
_OPTIONAL = "maybe:"


def matching(pattern: str, names: Collection[str], purpose: str) -> list[str]:
    """The names that match. None is an error, because it is nearly always a typing mistake."""
    found = [name for name in names if fnmatchcase(name, pattern.removeprefix(_OPTIONAL))]
    if not found and not pattern.startswith(_OPTIONAL):
        raise UserError(
            f"The {purpose} pattern {pattern!r} matches no parameter that it could apply to. "
            f"Those are: {outline(names)}."
        )
    return found


def match_any(patterns: Sequence[str], names: Collection[str], purpose: str) -> list[str]:
    """Returns the sorted names that match any of the patterns."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return sorted({name for pattern in patterns for name in matching(pattern, names, purpose)})


def outline(names: Iterable[str]) -> str:
    """The first few of the names, each cut to two parts."""
    parts = (name.split(".", 2) for name in names)
    return some(list(dict.fromkeys(".".join([*each[:2], "*"][: len(each)]) for each in parts)), 12)


def as_rules(setting: PerPattern, purpose: str) -> list[tuple[str, float]]:
    rules = setting if isinstance(setting, list | tuple) else [("*", setting)]
    for rule in rules:
        is_pair = isinstance(rule, list | tuple) and len(rule) == 2 and isinstance(rule[0], str)
        require(
            is_pair and isinstance(rule[1], int | float) and rule[1] >= 0,
            f"{purpose} must be a number from 0 up, or a list of (pattern, number) pairs, not {setting!r}.",
        )
    return [(pattern, float(value)) for pattern, value in rules]  # type: ignore[arg-type]


def assign(rules: Iterable[tuple[str, float]], names: Collection[str], purpose: str) -> dict[str, float]:
    """Gives each name the value of the first rule that matches it."""
    values: dict[str, float] = {}
    for pattern, value in rules:
        new = [name for name in matching(pattern, names, purpose) if name not in values]
        require(
            new or pattern == "*" or pattern.startswith(_OPTIONAL),
            f"The {purpose} pattern {pattern!r} has no effect: earlier patterns take all that it matches.",
        )
        values.update(dict.fromkeys(new, value))
    left = [name for name in names if name not in values]
    require(not left, f"No {purpose} pattern matches {some(left)}. End the list with ('*', VALUE).")
    return values
