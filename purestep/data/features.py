"""Image features on disk: the cache of a frozen backbone, and files that the user computed."""

import hashlib
import io
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from purestep.core.errors import UserError, require
from purestep.data.files import write_atomically
from purestep.data.progress import Progress

# Batch shape changes bits, so the chunks never depend on the batch size or the process count.
_CHUNK = 16


@dataclass(frozen=True)
class Precomputed:
    """Features instead of a backbone: per image a .npy or .npz of [R, D] or [D], named like the image."""

    folder: str

    HARMLESS = ("folder",)  # A run may change it when it resumes: digests guard the content.


def read_features(path: str) -> np.ndarray:
    """float32 [R, D]."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            with loaded:
                names = [name for name in ("features", "feat") if name in loaded] or loaded.files
                require(len(names) == 1, "it should hold one array, or one named 'features'")
                loaded = loaded[names[0]]
        features = np.atleast_2d(loaded).astype(np.float32)
    except Exception as error:  # numpy passes on whatever zipfile, zlib or its own parser raises.
        raise UserError(f"Can't read the features {path}: {error}.") from None
    require(features.ndim == 2 and features.size, f"{path} has shape {features.shape}, not [regions, width].")
    return features


class FeatureCache:
    """One file per chunk of images, named by their digests, in a folder that stands for the encoder.

    An interruption loses one chunk at most, and an edited image invalidates only its own.
    """

    def __init__(self, folder: Path, image_digests: Sequence[str]) -> None:
        self._size = len(image_digests)
        chunks = (" ".join(image_digests[start : start + _CHUNK]) for start in range(0, self._size, _CHUNK))
        self._files = [folder / f"{hashlib.sha256(chunk.encode()).hexdigest()[:32]}.npy" for chunk in chunks]

    def fill(
        self, encode: Callable[[range], np.ndarray], title: str, rank: int = 0, processes: int = 1
    ) -> None:
        """Computes this process's share of the missing chunks. `encode` gives float32 [images, R, D]."""
        own = range(rank, len(self._files), processes)
        missing = [chunk for chunk in own if not self._files[chunk].exists()]
        with Progress(title, len(own), "chunks", done=len(own) - len(missing)) as progress:
            for chunk in missing:
                features = encode(range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, self._size)))
                rows = np.empty(len(features), [("features", "<f4", features.shape[1:]), ("crc32", "<u4")])
                rows["features"], rows["crc32"] = features, [zlib.crc32(each.data) for each in features]
                content = io.BytesIO()
                np.save(content, rows)
                write_atomically(self._files[chunk], content.getbuffer())
                progress.advance()

    def __getitem__(self, index: int) -> np.ndarray:
        """float32 [R, D]."""
        file = self._files[index // _CHUNK]
        with suppress(Exception):  # numpy passes on whatever its parser raises for a damaged header.
            row = np.load(file, mmap_mode="r")[index % _CHUNK]
            features = np.array(row["features"])
            if zlib.crc32(features.data) == row["crc32"]:
                return features
        raise UserError(f"The cached features {file} are damaged or gone. Delete the file and run again.")
