"""The members of a sweep: their bindings, and the names of their folders."""

import hashlib
import math
import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from purestep.config.expansion import OverLimit
from purestep.config.gin_syntax import Config, Key, render
from purestep.utils.errors import UserError, require

MAX_MEMBERS = 10_000
_LONGEST_NAME = 160  # in characters, well within any file system's limit


class Member(NamedTuple):
    name: str
    bindings: list[str]


def grid(varied: Sequence[str], fixed: Sequence[str] = ()) -> list[Member]:
    """Every combination of the `varied` values, of which the last changes fastest.

    A name depends on the member's own values alone, so that it stays the same in a wider grid.
    """
    require(varied, "Give at least one --vary, such as --vary='SEED=[0, 1, 2]'.")
    axes: dict[Key, Sequence[Any]] = {}
    bound = Config().overridden(fixed).values()
    for key, values in map(_axis, varied):
        require(key not in axes, f"--vary names {key} twice. List all of its values in one.")
        require(key not in bound, f"{key} is given by both --vary and --gin_bindings. Remove one.")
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
    members = (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
    return [Member(_name(own), [f"{key}={render(value)}" for key, value in own.items()]) for own in members]


def _axis(text: str) -> tuple[Key, Sequence[Any]]:
    problem = f"--vary={text!r} must bind one name to a list, such as 'SEED=[0, 1, 2]', with text in quotes."
    try:
        parsed = Config().overridden([text])
    except OverLimit:
        raise
    except UserError:
        raise UserError(problem) from None
    require(len(parsed.bindings) == 1, problem)
    key, values, *_ = parsed.bindings[0]
    require(isinstance(values, list | tuple) and values, problem)
    return key, values


def _name(values: dict[Key, Any]) -> str:
    """Such as `SEED=0,xe.adamw.learning_rate=0.001`. Where that doesn't say it all, a digest follows."""
    exact = ",".join(sorted(f"{str(key).replace('/', '.')}={_plain(x)}" for key, x in values.items()))
    safe = re.sub(r"[^\w.,=+-]+", "_", exact, flags=re.ASCII)[:_LONGEST_NAME]
    return exact if safe == exact else f"{safe.rstrip('_')}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"


def _plain(value: Any) -> str:
    is_word = isinstance(value, str) and value.isidentifier() and value not in ("None", "True", "False")
    return value if is_word else render(value)
