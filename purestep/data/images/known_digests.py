"""Remembers which digest an image had under which stamp, for as long as this process lives.

Checking a large data set takes long, so a stamp that is taken afterwards may belong to other content.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

Reading = tuple[str, str, str]  # a location, its file's stamp before it was read, and its digest

# Only the readings' hashes are kept, at 8 bytes an image. If two threads add at once and one's are lost,
# those images are merely read again.
_hashes = np.empty(0, np.int64)
_waiting: list[Iterable[Reading]] = []


def remember_readings(readings: Iterable[Reading]) -> None:
    global _hashes
    _hashes = np.union1d(_hashes, _hashed(readings))


def remember_readings_later(readings: Iterable[Reading]) -> None:
    """Like `remember_readings`, but goes through them only once they are needed, at the first checkpoint."""
    _waiting.append(readings)


def unconfirmed_readings(readings: Iterable[Reading]) -> list[int]:
    """Returns the indices of those that have never been remembered."""
    with suppress(IndexError):  # Another thread may take the last one.
        while _waiting:
            remember_readings(_waiting.pop())
    return np.flatnonzero(np.isin(_hashed(readings), _hashes, invert=True)).tolist()


def _hashed(readings: Iterable[Reading]) -> np.ndarray:
    return np.fromiter(map(hash, readings), np.int64)
