"""The checks of `check_gpu`. They all use the device "cuda", which may be the stand-in in `tests/fake_gpu`.

A case is a function that takes a scratch folder, and yields its checks as pairs of a title and a function.
"""

from collections.abc import Callable, Iterator

Checks = Iterator[tuple[str, Callable[[], object]]]
