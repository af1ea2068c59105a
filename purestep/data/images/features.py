"""The cache of a frozen encoder's features."""

import hashlib
import io
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from purestep.utils.errors import UserError
from purestep.utils.progress import Progress
from purestep.utils.writing import write_atomically


class FeatureCache:
    """One file per chunk of examples, named by their digests, in a folder that stands for the encoder.

    An interruption loses one chunk at most, and an edited example invalidates only its own. Batch shape
    changes bits, so `chunk_size` must not depend on the process count.
    """

    def __init__(self, folder: Path, digests: Sequence[str], chunk_size: int) -> None:
        self._size, self._chunk_size = len(digests), chunk_size
        self._row_type: np.dtype | None = None
        chunks = (" ".join(digests[start : start + chunk_size]) for start in range(0, self._size, chunk_size))
        self._files = [folder / f"{hashlib.sha256(chunk.encode()).hexdigest()[:32]}.npy" for chunk in chunks]

    def fill(
        self, encode: Callable[[range], np.ndarray], title: str, rank: int = 0, processes: int = 1
    ) -> None:
        """Computes this process's part of the missing chunks. `encode` gives float32 [examples, R, D]."""
        local = range(rank, len(self._files), processes)
        missing = [chunk for chunk in local if not self._files[chunk].exists()]
        with Progress(title, len(local), "chunks", done=len(local) - len(missing)) as progress:
            for chunk in missing:
                start = chunk * self._chunk_size
                features = encode(range(start, min(start + self._chunk_size, self._size)))
                rows = np.empty(len(features), [("features", "<f4", features.shape[1:]), ("crc32", "<u4")])
                rows["features"], rows["crc32"] = features, [zlib.crc32(each.data) for each in features]
                content = io.BytesIO()
                np.save(content, rows)
                write_atomically(self._files[chunk], content.getbuffer())
                progress.advance()

    def __getitem__(self, index: int) -> np.ndarray:
        """float32 [R, D]."""
        file = self._files[index // self._chunk_size]
        with suppress(Exception):  # numpy passes on whatever its parser raises for a corrupt header.
            row = self._row(file, index % self._chunk_size)
            features = np.array(row["features"])
            if zlib.crc32(features.data) == row["crc32"]:
                return features
        raise UserError(f"The cached features {file} are corrupt or gone. Delete the file and run again.")

    def _row(self, file: Path, index: int) -> np.void:
        """Parsing a header takes far longer than reading a row, so only the first file's is parsed."""
        if self._row_type is None:
            self._row_type = np.load(file, mmap_mode="r").dtype
        with file.open("rb", buffering=0) as stream:
            header_size = 10 + int.from_bytes(stream.read(10)[8:], "little")
            stream.seek(header_size + index * self._row_type.itemsize)
            return np.frombuffer(stream.read(self._row_type.itemsize), self._row_type)[0]
