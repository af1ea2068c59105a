"""Remembers which digest an image had under which file stamp, for as long as this process lives.

`FileWatch` then needn't read an image again while its stamp stays the same. It can't take the first stamps
itself: checking a large data set takes long, so a stamp that is taken afterwards may belong to other content.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from purestep.utils.hashing import hash_bytes

StampedDigest = tuple[str, str, str]  # a location, its file's stamp before it was read, and its digest

# Only their hashes are kept, at 8 bytes an image. If two threads add at once and the hashes of one are lost,
# those images are merely read again.
_known_hashes = np.empty(0, np.int64)
_postponed: list[Iterable[StampedDigest]] = []


def content_digest(content: bytes) -> str:
    """Returns the digest by which a run knows the image, or the features, whose bytes are `content`."""
    return hash_bytes(content, digits=16)


def remember_digests(digests: Iterable[StampedDigest]) -> None:
    """Notes that these `digests` have been computed under their stamps."""
    global _known_hashes
    _known_hashes = np.union1d(_known_hashes, _hash_all(digests))


def remember_digests_later(digests: Iterable[StampedDigest]) -> None:
    """Notes `digests` too, but goes through them only once they are needed, at the first checkpoint."""
    _postponed.append(digests)


def find_unknown_digests(digests: Iterable[StampedDigest]) -> list[int]:
    """Returns the indices of those `digests` that have never been noted with that location and stamp."""
    with suppress(IndexError):  # Another thread may take the last one.
        while _postponed:
            remember_digests(_postponed.pop())
    return np.flatnonzero(np.isin(_hash_all(digests), _known_hashes, invert=True)).tolist()


def _hash_all(digests: Iterable[StampedDigest]) -> np.ndarray:
    return np.fromiter(map(hash, digests), np.int64)
