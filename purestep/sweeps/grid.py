"""Expands `--vary` into a grid: each combination's bindings, and the name of its run folder."""

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from purestep.config.expansion_limits import OverLimit
from purestep.config.gin_syntax import Config, Key, render
from purestep.utils.errors import UserError, require
from purestep.utils.hashing import hash_text

MAX_MEMBERS = 10_000
_LONGEST_NAME = 160  # in characters, well within any file system's limit


class Combination(NamedTuple):
    """One value of each varied setting.

    Attributes:
        name: the name of its run folder. It depends on these values alone, so a wider grid keeps it.
        bindings: a gin binding for each value.
    """

    name: str
    bindings: list[str]


def expand_grid(varied: Sequence[str], fixed: Sequence[str] = ()) -> list[Combination]:
    """Returns every combination of the varied values. The last setting changes fastest.

    Args:
        varied: the texts of `--vary`, each of which binds one name to a list.
        fixed: the bindings that all members share, none of which may be varied too.

    Example:
        >>> from purestep.sweeps.grid import expand_grid
        >>> [combination.name for combination in expand_grid(["SEED=[0, 1]", "STEPS=[5]"])]
        ['SEED=0,STEPS=5', 'SEED=1,STEPS=5']
    """
    require(varied, "Give at least one --vary, such as --vary='SEED=[0, 1, 2]'.")
    axes: dict[Key, Sequence[Any]] = {}
    fixed_values = Config().with_bindings(fixed).values()
    for key, values in map(_parse_axis, varied):
        require(key not in axes, f"--vary names {key} twice. List all of its values in one.")
        require(key not in fixed_values, f"{key} is given by both --vary and --gin_bindings. Remove one.")
        axes[key] = values
    size = math.prod(map(len, axes.values()))
    require(
        size <= MAX_MEMBERS,
        f"The grid has {size:,} members, which is above the limit of {MAX_MEMBERS:,}. Vary fewer values.",
    )
    for key, values in axes.items():
        for index, value in enumerate(values):
            if value in values[:index]:
                raise UserError(f"--vary lists the value {render(value)} of {key} twice.")

    grid = []
    for values in product(*axes.values()):
        value_by_key = dict(zip(axes, values, strict=True))
        bindings = [f"{key}={render(value)}" for key, value in value_by_key.items()]
        grid.append(Combination(_make_folder_name(value_by_key), bindings))
    return grid


def _parse_axis(text: str) -> tuple[Key, Sequence[Any]]:
    problem = f"--vary={text!r} must bind one name to a list, such as 'SEED=[0, 1, 2]', with text in quotes."
    try:
        parsed = Config().with_bindings([text])
    except OverLimit:
        raise
    except UserError:
        raise UserError(problem) from None
    require(len(parsed.bindings) == 1, problem)
    binding = parsed.bindings[0]
    require(isinstance(binding.value, list | tuple) and binding.value, problem)
    return binding.key, binding.value


def _make_folder_name(values: dict[Key, Any]) -> str:
    """Returns a name such as `SEED=0,xe.adamw.learning_rate=0.001`.

    A name that had to be cut, or to have characters replaced, ends in a digest.
    """
    pairs = [f"{str(key).replace('/', '.')}={_format_value(value)}" for key, value in values.items()]
    exact = ",".join(sorted(pairs))
    safe = re.sub(r"[^\w.,=+-]+", "_", exact, flags=re.ASCII)[:_LONGEST_NAME]
    return exact if safe == exact else f"{safe.rstrip('_')}-{hash_text(exact, digits=8)}"


def _format_value(value: Any) -> str:
    """Returns the value as gin writes it, but a plain word without its quotes."""
    is_word = isinstance(value, str) and value.isidentifier() and value not in ("None", "True", "False")
    return value if is_word else render(value)
