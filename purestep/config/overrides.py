# TEMP: delete this file and utils/watching.py once nothing imports them.
"""Tells which of a command's bindings had no effect on an evaluation or a prediction.

A bound value reaches the code through a chain of fields, such as `Stage.optimizer` and then adamw's
`learning_rate`. If one field of each such chain was never read, the value can't have mattered.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, is_dataclass
from itertools import takewhile

from purestep.config import config, gin_registry
from purestep.config.experiment import Experiment
from purestep.config.gin_syntax import COMMAND_LINE, Config, Key
from purestep.tasks.interface import Stage
from purestep.utils.watching import Attribute, Watch

# These are read while a run is opened, before the watch begins.
_READ_ON_OPENING = ((Experiment, "stages"), (Experiment, "deterministic"), (Stage, "name"))


class Overrides:
    """The bindings from the command line in a built configuration."""

    def __init__(self, built: Config | None = None) -> None:
        self.built = built
        self.given = [each for each in built.bindings if each.file == COMMAND_LINE] if built else []
        routes = config.routes(built, self.given) if built and self.given else {}
        self._chains = {
            str(key): [(stage, list(_watchable(keys))) for stage, keys in own] for key, own in routes.items()
        }
        self._watch = Watch(link for own in self._chains.values() for _, chain in own for link in chain)

    def watched(self) -> AbstractContextManager[None]:
        """All use of the experiment has to lie within this."""
        return self._watch.active()

    def idle(self, stage: str) -> list[str]:
        """The names that have had no effect on the use of that stage so far."""
        return [
            name
            for name, chains in self._chains.items()
            if all(
                owner not in (None, stage) or not all(map(self._watch.was_read, chain))
                for owner, chain in chains
            )
        ]


def _watchable(keys: Sequence[Key]) -> Iterator[Attribute]:
    """A chain's first fields, up to where code that runs on construction might pass the value on."""
    links = ((gin_registry.registered.get(key.selector), key.parameter) for key in keys if key.parameter)
    for link in takewhile(lambda link: _only_stores(*link), links):
        if link not in _READ_ON_OPENING:
            yield link  # type: ignore[misc]


def _only_stores(part: object, parameter: str) -> bool:
    """Our own dataclasses check their fields, and derive none from another. Of a user's, that is unknown."""
    if not (isinstance(part, type) and is_dataclass(part)):
        return False
    check = getattr(part, "__post_init__", None)
    is_generated = getattr(getattr(part.__init__, "__code__", None), "co_filename", "") == "<string>"
    is_known = check is None or check.__module__.startswith("purestep.")
    return is_generated and is_known and parameter in (field.name for field in fields(part))
