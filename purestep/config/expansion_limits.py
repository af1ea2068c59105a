"""Refuses a configuration that would grow past any sensible size once its macros and references are followed.

It needs no registry and imports no module, so a stored configuration is checked as soon as it is read.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from purestep.utils.errors import UserError

MAX_DEPTH = 64  # gin takes several of Python's 1,000 stack frames for each level.
MAX_LINKS = 100_000
MAX_VALUES = 20_000_000

Name = tuple[str, str, str]  # A binding's scope, selector and parameter. A macro has only a selector.


class OverLimit(UserError):
    """A configuration is larger than one of the stated limits."""


@dataclass(frozen=True)
class Link:
    """A macro or a reference in a value.

    Attributes:
        name: its name as it is written, with any scope.
        is_macro: whether it is a macro, or else a reference.
        depth: the number of lists, tuples and dictionaries around it.
    """

    name: str
    is_macro: bool
    depth: int


@dataclass(frozen=True)
class ValueSize:
    """The size of one binding's value as it is written.

    Attributes:
        label: names the binding in a message.
        values: the number of values in it. Each character of a text counts as one.
        depth: how deeply it is nested.
        links: the macros and references in it.
    """

    label: str
    values: int
    depth: int
    links: tuple[Link, ...]


def make_depth_error(label: str) -> OverLimit:
    """Returns the error for a value that is nested too deeply. `label` names the value."""
    return OverLimit(
        f"{label} is nested more deeply than the limit of {MAX_DEPTH} levels. Each list, tuple, dictionary, "
        "macro, reference and scope on the way to a value is one."
    )


def require_small_expansion(sizes: Mapping[Name, ValueSize]) -> None:
    """Follows the links in the `sizes` of all bindings, and raises as soon as a limit is passed."""
    expansion = _Expansion(sizes)
    for name in sizes:
        expansion.follow([name], name[0], depth=0)


class _Expansion:
    """Counts the links and values that following the bindings comes upon."""

    def __init__(self, sizes: Mapping[Name, ValueSize]) -> None:
        self._sizes = sizes
        self._links = 0
        self._values = 0
        self._parameters: dict[tuple[str, str], list[Name]] = defaultdict(list)  # by scope and part
        for scope, selector, parameter in sizes:
            if parameter:
                self._parameters[scope, selector.rpartition(".")[2]].append((scope, selector, parameter))

    def follow(self, path: list[Name], scope: str, depth: int) -> None:
        """Counts the last binding of `path`, which is read in `scope` at `depth`, and all it leads to."""
        size = self._sizes[path[-1]]
        label = self._sizes[path[0]].label
        self._values += size.values
        if depth + size.depth > MAX_DEPTH:
            raise make_depth_error(label)
        if self._values > MAX_VALUES:
            raise _make_size_error(label, f"{MAX_VALUES:,} values")
        for link in size.links:
            targets = list(self._find_targets(link, scope))
            self._links += max(len(targets), 1)  # A call without arguments takes time too.
            if self._links > MAX_LINKS:
                raise _make_size_error(label, f"{MAX_LINKS:,} uses of bindings")
            for target, target_scope in targets:
                if target not in path:
                    self.follow([*path, target], target_scope, depth + link.depth + 1)
                # A cycle through a reference may only seem one: two modules' parts can have the same name.
                elif not any(parameter for _, _, parameter in path[path.index(target) :]):
                    raise UserError(f"{self._sizes[target].label} refers to itself.")

    def _find_targets(self, link: Link, scope: str) -> Iterator[tuple[Name, str]]:
        """Yields each binding that gin reads for a link in `scope`, with the scope in which it reads it."""
        if link.is_macro:
            if ("", link.name, "") in self._sizes:
                yield ("", link.name, ""), link.name  # gin evaluates a macro in a scope named after it.
            return
        written_scope, _, selector = link.name.rpartition("/")
        scope = written_scope or scope
        parts = scope.split("/")
        innermost = {}
        for length in range(len(parts) + 1):
            for name in self._parameters.get(("/".join(parts[:length]), selector.rpartition(".")[2]), ()):
                innermost[name[1:]] = name
        for name in innermost.values():
            yield name, scope


def _make_size_error(label: str, limit: str) -> OverLimit:
    return OverLimit(
        f"{label} takes the configuration past the limit of {limit}, with all macros and references "
        "written out. Look for ones that each use the next several times."
    )
