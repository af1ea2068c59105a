"""Divides work among those of a run's processes that come to it, and gives each of them all results.

It is no collective, because some work is only ever reached by rank 0.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_stores: dict[int, Any] = {}  # by process id, since a forked worker can't use its parent's connection


@contextmanager
def through(store: Any) -> Iterator[None]:
    """`store` is a `torch.distributed.Store` that all processes see."""
    _stores[os.getpid()] = store
    try:
        yield
    finally:
        del _stores[os.getpid()]


def shared(name: str, count: int, compute: Callable[[int], list[str]]) -> Iterator[tuple[int, list[str]]]:
    """Each index up to `count` with its result, in any order. Equal names must stand for equal work."""
    store, waiting = _stores.get(os.getpid()), set(range(count))
    if store is None:
        yield from ((index, compute(index)) for index in range(count))
        return
    while waiting and (index := store.add(f"work/{name}/next", 1) - 1) < count:
        result = compute(index)
        store.set(f"work/{name}/{index}", json.dumps(result))
        waiting.remove(index)
        yield index, result
    for index in sorted(waiting):
        while not store.check([f"work/{name}/{index}"]):  # A `get` would block the store for other threads.
            time.sleep(0.02)
        yield index, json.loads(store.get(f"work/{name}/{index}"))
