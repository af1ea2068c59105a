"""Runs a frozen encoder once over a data set, and keeps its features in the cache.

Backbones, the encoders of captions and pretrained models' vision towers all use the one `FeatureCache`.
"""

import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from purestep.core.memory import explain_lack_of_memory
from purestep.tasks.interface import Setup
from purestep.utils.cache import entry_path, hold
from purestep.utils.errors import UserError
from purestep.utils.hashing import crc32, hash_bytes, hash_text
from purestep.utils.progress import Progress
from purestep.utils.writing import replace_atomically

# A chunk's file starts with the offset of each record and of the file's end. A record follows its checksum.
_OFFSET = struct.Struct("<Q")
_START_AND_STOP = struct.Struct("<QQ")
_CHECKSUM = struct.Struct("<I")
_LAYOUT = "chunks of records"  # It is in each folder's key, so that no file of another layout is ever read.
_SHAPE = struct.Struct("<II")  # R and D, before the values of an array's record


@dataclass(frozen=True)
class FeatureCache:
    """The stored outputs of one encoder.

    They are stored in *chunks*, each a file that is named by the inputs that were encoded together. So an
    interruption loses one chunk at most, and an edited example invalidates only its own. A chunk holds one or
    more *records* of bytes, each of which has a checksum, and can be read by itself.

    Attributes:
        folder: the cache's entry for the encoder.

    Example:
        >>> import tempfile
        >>> from pathlib import Path
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     cache = FeatureCache(Path(folder))
        ...     chunk = cache.chunk_path("digest1 digest2")
        ...     cache.write(chunk, [b"first", b"second"])
        ...     cache.read(chunk, 1)
        b'second'
    """

    folder: Path

    @staticmethod
    def for_encoder(setup: Setup, identity: Sequence[bytes]) -> "FeatureCache":
        """Returns an encoder's cache, which pruning spares until this process ends.

        Args:
            setup: gives the cache's folder, and the hardware and libraries, on which the bits depend too.
            identity: all else that the encoder's outputs depend on, such as its weights and preprocessing.
                A replay must find the same features, or make them again.
        """
        key = (_LAYOUT, sorted(setup.environment.items()), [hash_bytes(part) for part in identity])
        return FeatureCache(hold(entry_path(setup.cache_dir, "features", key)))

    def chunk_path(self, inputs: str) -> Path:
        """Returns the file for the chunk whose `inputs` a text describes, as by their digests."""
        name = hash_text(inputs, digits=32)
        return self.folder / name[:2] / f"{name}.features"

    def write(self, chunk: Path, records: Sequence[bytes]) -> None:
        """Writes `records`, none of them empty, to the file `chunk`."""
        sizes = [_CHECKSUM.size + len(record) for record in records]
        offsets = accumulate(sizes, initial=_OFFSET.size * (len(records) + 1))
        with replace_atomically(chunk) as partial, partial.open("wb") as file:
            file.writelines(map(_OFFSET.pack, offsets))
            for record in records:
                file.write(_CHECKSUM.pack(crc32(record)))
                file.write(record)

    def try_read(self, chunk: Path, index: int = 0) -> bytes | None:
        """Returns the record at `index` in the file `chunk`, or None if it is corrupt or gone."""
        try:
            with chunk.open("rb") as file:
                file.seek(_OFFSET.size * index)
                start, stop = _START_AND_STOP.unpack(file.read(_START_AND_STOP.size))
                if not start + _CHECKSUM.size < stop <= os.fstat(file.fileno()).st_size:
                    return None
                file.seek(start)
                (checksum,) = _CHECKSUM.unpack(file.read(_CHECKSUM.size))
                record = file.read(stop - start - _CHECKSUM.size)
        except (OSError, struct.error):
            return None
        return record if crc32(record) == checksum else None

    def read(self, chunk: Path, index: int = 0) -> bytes:
        """Returns the record at `index` in the file `chunk`. One that is corrupt or gone is a `UserError`."""
        record = self.try_read(chunk, index)
        if record is None:
            raise UserError(
                f"The cached features {chunk} are corrupt or gone. Delete the file and run again."
            )
        return record


def fill_cache(
    setup: Setup,
    owners: Sequence[int],
    chunk_of: Callable[[int], Path | None],
    encode: Callable[[int], None],
    title: str,
    unit: str,
) -> None:
    """Does those pieces of work whose chunks are missing, divided among the run's processes.

    All processes must call it.

    Args:
        setup: gives the processes.
        owners: a number for each piece of work. Modulo the number of processes, it is the rank that does it.
        chunk_of: gives the file that a piece makes, from its index, or None if it needs none.
        encode: does the piece with an index, and writes its chunk.
        title: what the progress bar calls the data, such as "train".
        unit: what it calls the pieces.
    """

    def is_missing(index: int) -> bool:
        chunk = chunk_of(index)
        return chunk is not None and not chunk.exists()

    def encode_missing(indices: Sequence[int]) -> None:
        missing = list(filter(is_missing, indices))
        with Progress(f"{title} features", len(indices), unit, done=len(indices) - len(missing)) as progress:
            for index in missing:
                encode(index)
                progress.advance()

    rank, processes = setup.reduce.rank, setup.reduce.processes
    encode_missing([index for index, owner in enumerate(owners) if owner % processes == rank])
    setup.barrier()
    if processes > 1:
        encode_missing(range(len(owners)))  # Machines may not share their cache folder.


@dataclass(frozen=True)
class CachedArrays:
    """Each example's features by its index, float32 [R, D] and read-only. They stay on disk until asked for.

    Attributes:
        cache: the encoder's cache.
        chunks: the files, in the order of their examples.
        chunk_size: the number of examples in each but the last.
    """

    cache: FeatureCache
    chunks: Sequence[Path]
    chunk_size: int

    def __getitem__(self, index: int) -> np.ndarray:
        record = self.cache.read(self.chunks[index // self.chunk_size], index % self.chunk_size)
        return np.frombuffer(record, "<f4", offset=_SHAPE.size).reshape(_SHAPE.unpack_from(record))


def cache_features(
    setup: Setup,
    identity: Sequence[bytes],
    digests: Sequence[str],
    encode: Callable[[range], Tensor],
    title: str,
) -> CachedArrays:
    """Encodes what the cache lacks, `Stage.cache_batch_size` at a time, and returns the features.

    A batch's shape and content change the bits. So a batch is always the same run of examples, however many
    processes there are, and is one chunk.

    Args:
        setup: the stage's setup.
        identity: as for `FeatureCache.for_encoder`.
        digests: a digest of each example's input.
        encode: gives the features of a range of examples, float32 [examples, R, D].
        title: what the progress bar calls the data, such as "train".
    """
    cache = FeatureCache.for_encoder(setup, identity)
    size = setup.stage.cache_batch_size
    batches = [range(start, min(start + size, len(digests))) for start in range(0, len(digests), size)]
    chunks = [cache.chunk_path(" ".join(digests[batch.start : batch.stop])) for batch in batches]

    @torch.inference_mode()
    def encode_batch(index: int) -> None:
        what = f"the features of {len(batches[index])} examples at once"
        with explain_lack_of_memory(what, "Lower Stage.cache_batch_size."):
            features = encode(batches[index]).contiguous().cpu().numpy().astype("<f4", copy=False)
        cache.write(chunks[index], [_SHAPE.pack(*array.shape) + array.tobytes() for array in features])

    fill_cache(setup, range(len(chunks)), chunks.__getitem__, encode_batch, title, "chunks")
    return CachedArrays(cache, chunks, size)


def serialize_weights(module: nn.Module) -> bytes:
    """Returns the state of `module` as a safetensors file. It is part of an encoder's `identity`."""
    tensors = {name: tensor.contiguous().clone() for name, tensor in module.state_dict().items()}
    return safetensors.torch.save(tensors)
