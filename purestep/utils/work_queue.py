"""Divides work among those of a run's processes that come to it, and gives all results to all of them.

A collective operation wouldn't do, because some work is only ever reached by rank 0.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_stores: dict[int, Any] = {}  # by process id, since a forked worker can't use its parent's connection


@contextmanager
def use_store(store: Any) -> Iterator[None]:
    """Lets `divide_work` use `store`, a `torch.distributed.Store` that all processes see, in the block."""
    _stores[os.getpid()] = store
    try:
        yield
    finally:
        del _stores[os.getpid()]


def divide_work(
    name: str, count: int, compute: Callable[[int], list[str]]
) -> Iterator[tuple[int, list[str]]]:
    """Yields the index and the result of each piece of work, in any order, whichever process has done it.

    Outside `use_store`, this process does all of the work.

    Args:
        name: what the processes know the work by. Equal names must stand for equal work.
        count: the number of pieces.
        compute: does the piece with an index. If it raises, the other processes go on waiting.

    Example:
        >>> dict(divide_work("squares", 3, lambda index: [str(index**2)]))
        {0: ['0'], 1: ['1'], 2: ['4']}
    """
    store = _stores.get(os.getpid())
    if store is None:
        for index in range(count):
            yield index, compute(index)
        return
    left_to_others = set(range(count))
    while left_to_others:
        index = store.add(f"work/{name}/next", 1) - 1
        if index >= count:
            break
        result = compute(index)
        store.set(f"work/{name}/{index}", json.dumps(result))
        left_to_others.remove(index)
        yield index, result
    for index in sorted(left_to_others):
        while not store.check([f"work/{name}/{index}"]):  # A `get` would block the store for other threads.
            time.sleep(0.02)
        yield index, json.loads(store.get(f"work/{name}/{index}"))
