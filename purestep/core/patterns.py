"""Matches shell-style patterns, such as `backbone.*` or `*.bias`, against the names of parameters."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from purestep.utils.errors import UserError, join_some, require

# One number for all parameters, or (pattern, number) pairs of which the first match counts.
PerPattern = float | Sequence[tuple[str, float]]

# A pattern that starts like this may match nothing, so that one file serves several models.
_OPTIONAL = "maybe:"


def list_patterns(patterns: Sequence[str]) -> Sequence[str]:
    """Returns the patterns as a sequence. A user may give a single one without brackets."""
    return [patterns] if isinstance(patterns, str) else patterns


def match_names(pattern: str, names: Collection[str], purpose: str) -> list[str]:
    """Returns the names that match a pattern.

    Args:
        pattern: a shell-style pattern. With the prefix "maybe:", it needn't match anything.
        names: the names to choose from.
        purpose: what an error calls the pattern, such as "frozen".

    Raises:
        UserError: if no name matches, because that is nearly always a typing mistake.

    Example:
        >>> match_names("*.bias", ["head.weight", "head.bias"], "frozen")
        ['head.bias']
    """
    matches = [name for name in names if fnmatchcase(name, pattern.removeprefix(_OPTIONAL))]
    if not matches and not pattern.startswith(_OPTIONAL):
        raise UserError(
            f"The {purpose} pattern {pattern!r} matches no parameter that it could apply to. "
            f"Those are: {outline_names(names)}."
        )
    return matches


def match_any(patterns: Sequence[str], names: Collection[str], purpose: str) -> list[str]:
    """Returns the sorted `names` that match any of the `patterns`. `purpose` is as for `match_names`."""
    matches: set[str] = set()
    for pattern in list_patterns(patterns):
        matches.update(match_names(pattern, names, purpose))
    return sorted(matches)


def outline_names(names: Iterable[str]) -> str:
    """Returns the first few of the names for a message, each shortened to two parts, as in `body.0.*`."""
    short_names = []
    for name in names:
        parts = name.split(".", 2)
        short_names.append(f"{parts[0]}.{parts[1]}.*" if len(parts) == 3 else name)
    return join_some(list(dict.fromkeys(short_names)), 12)


def parse_rules(setting: PerPattern, purpose: str) -> list[tuple[str, float]]:
    """Returns a `setting` as (pattern, number) pairs. An error calls the setting by its `purpose`."""
    rules = setting if isinstance(setting, list | tuple) else [("*", setting)]
    for rule in rules:
        is_pair = isinstance(rule, list | tuple) and len(rule) == 2 and isinstance(rule[0], str)
        require(
            is_pair and isinstance(rule[1], int | float) and rule[1] >= 0,
            f"{purpose} must be a number from 0 up, or a list of (pattern, number) pairs, not {setting!r}.",
        )
    return [(pattern, float(value)) for pattern, value in rules]  # type: ignore[arg-type]


def assign_values(
    rules: Iterable[tuple[str, float]], names: Collection[str], purpose: str
) -> dict[str, float]:
    """Returns for each name the value of the first rule that matches it.

    Args:
        rules: (pattern, number) pairs.
        names: the parameters' names.
        purpose: what an error calls the rules, such as "learning_rate".

    Raises:
        UserError: if a rule has no effect, or a name is left without a value.
    """
    values: dict[str, float] = {}
    for pattern, value in rules:
        new_names = [name for name in match_names(pattern, names, purpose) if name not in values]
        require(
            new_names or pattern == "*" or pattern.startswith(_OPTIONAL),
            f"The {purpose} pattern {pattern!r} has no effect: earlier patterns take all that it matches.",
        )
        values.update(dict.fromkeys(new_names, value))
    unmatched = [name for name in names if name not in values]
    require(
        not unmatched, f"No {purpose} pattern matches {join_some(unmatched)}. End the list with ('*', VALUE)."
    )
    return values
