"""Notes which attributes of some classes are read."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

Attribute = tuple[type, str]

_counts = ContextVar("reads_count", default=True)
_ALL_AT_ONCE = ("__dict__", "__reduce_ex__")


@contextmanager
def unwatched() -> Iterator[None]:
    """For reads that can't change a result."""
    token = _counts.set(False)
    try:
        yield
    finally:
        _counts.reset(token)


class Watch:
    def __init__(self, attributes: Iterable[Attribute]) -> None:
        self._places = {attribute: place for place, attribute in enumerate(dict.fromkeys(attributes))}
        # Forked data workers share this memory, so their reads count too.
        self._was_read = mmap.mmap(-1, len(self._places)) if self._places else bytearray()

    def was_read(self, attribute: Attribute) -> bool:
        return bool(self._was_read[self._places[attribute]])

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner in {owner for owner, _ in self._places}:
                stack.enter_context(self._watching(owner))
            yield

    @contextmanager
    def _watching(self, owner: Any) -> Iterator[None]:
        places = {name: place for (each, name), place in self._places.items() if each is owner}
        own = vars(owner).get("__getattribute__")

        def noting(instance: Any, name: str) -> Any:
            if (name in places or name in _ALL_AT_ONCE) and _counts.get():
                for place in [places[name]] if name in places else places.values():
                    self._was_read[place] = 1
            return own(instance, name) if own else super(owner, instance).__getattribute__(name)

        owner.__getattribute__ = noting
        try:
            yield
        finally:
            if own:
                owner.__getattribute__ = own
            else:
                del owner.__getattribute__
