"""A list of strings that forked workers can share."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np


class PackedStrings:
    """A list of strings in two buffers.

    Reading an ordinary list changes its strings' reference counts, and so makes each worker copy them.

    Example:
        >>> names = PackedStrings(["a.jpg", "b.jpg"])
        >>> len(names), names[1]
        (2, 'b.jpg')
    """

    def __init__(self, items: Iterable[str] = ()) -> None:
        self._bytes = bytearray()
        self._starts = array("q", [0])
        for item in items:
            self.append(item)

    def append(self, item: str) -> None:
        """Adds `item` at the end."""
        self._bytes += item.encode(errors="surrogatepass")
        self._starts.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:
        return self._bytes[self._starts[index] : self._starts[index + 1]].decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns views of the strings' bytes, uint8, and of where each string starts, int64."""
        return np.frombuffer(self._bytes, np.uint8), np.frombuffer(self._starts, np.int64)

    @staticmethod
    def from_arrays(content: np.ndarray, starts: np.ndarray) -> "PackedStrings":
        """Returns the strings for which `to_arrays` has given `content` and `starts`."""
        strings = PackedStrings()
        strings._bytes = bytearray(content.data)
        strings._starts = array("q", starts.tobytes())
        return strings
