"""Sends a batch from a worker to the training process, with all its tensors in one shared buffer.

torch would share each tensor by itself, through a file descriptor, and a process may have only so many.
"""

import io
import pickle
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.core.tensor_bytes import count_spanned_elements

_ALIGNMENT_BYTES = 64  # that of torch's allocator


class _Place(NamedTuple):
    """Where a tensor lies in the buffer. It keeps its strides and alignment, on which bits may depend.

    Attributes:
        dtype: the tensor's dtype.
        offset: the position of its first element, counted in elements.
        shape: its shape.
        strides: its strides.
    """

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def tensor_in(self, buffer: Tensor) -> Tensor:
        """Returns the tensor at this place, in the memory of `buffer`."""
        # Unlike a view, it has a version of its own, so a write to it doesn't make autograd reject the rest.
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(buffer.untyped_storage(), self.offset, self.shape, self.strides)


@dataclass(frozen=True)
class SharedBatch:
    """A batch on its way from a worker.

    Attributes:
        content: a pickle of the batch, which refers to its tensors by their index in `places`.
        places: where each tensor lies in the buffer.
        buffer: uint8 [bytes], in shared memory.
    """

    content: bytes
    places: list[_Place]
    buffer: Tensor

    def size(self) -> int:
        """Returns the batch's number of bytes."""
        return len(self.content) + self.buffer.nbytes

    def pin_memory(self) -> "SharedBatch":
        """Returns the batch in pinned memory. A `DataLoader` calls this, in a thread of its own."""
        return replace(self, buffer=self.buffer.pin_memory())

    def open(self) -> Any:
        """Returns the batch as the worker built it."""
        return _Unpickler(self.content, [place.tensor_in(self.buffer) for place in self.places]).load()


class _Pickler(ForkingPickler):
    """Sets the plain tensors aside in `tensors`, and pickles their indices."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Tensor or not _is_plain(value):
            return None
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._indices[id(value)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


def share_batch(batch: Any) -> SharedBatch:
    """Copies the tensors of a `batch`, which is any object that can be pickled, into shared memory."""
    content = io.BytesIO()
    pickler = _Pickler(content)
    pickler.dump(batch)
    tensors = pickler.tensors
    places = []
    size = 0
    for tensor in tensors:
        start = size + int(tensor.storage_offset()) * tensor.itemsize % _ALIGNMENT_BYTES
        places.append(_Place(tensor.dtype, start // tensor.itemsize, tuple(tensor.shape), tensor.stride()))
        size = start + count_spanned_elements(tensor.shape, tensor.stride()) * tensor.itemsize
        size += -size % _ALIGNMENT_BYTES

    # `share_memory_` would first allocate the same amount in this process.
    storage = torch.UntypedStorage._new_shared(max(size, 1))
    buffer = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    for tensor, place in zip(tensors, places, strict=True):
        whole_span = (count_spanned_elements(tensor.shape, tensor.stride()),), (1,)
        place.tensor_in(buffer).as_strided(*whole_span).copy_(tensor.as_strided(*whole_span))
    return SharedBatch(content.getvalue(), places, buffer)


def _is_plain(tensor: Tensor) -> bool:
    """Returns whether a tensor is only its memory, without wide gaps. Others go torch's own way."""
    if tensor.layout != torch.strided or not tensor.is_cpu or tensor.is_nested or tensor.is_quantized:
        return False
    has_flags = tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return not has_flags and count_spanned_elements(tensor.shape, tensor.stride()) <= max(
        4 * tensor.numel(), 1 << 16
    )
