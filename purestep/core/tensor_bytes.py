"""Reads a tensor as the memory that it takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from purestep.core.fsdp.pieces import is_split
from purestep.core.lazy_tensors import materialize
from purestep.utils.errors import require

_NUMPY_DTYPES = (torch.float32, torch.int64, torch.float64, torch.uint8)


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """Returns the bits of a tensor of any dtype, as uint8 [bytes]. A contiguous CPU tensor isn't copied."""
    if type(tensor) is not Tensor:
        require(
            not is_split(tensor), "This tensor lies in pieces on several processes, so none has its bits."
        )
        tensor = materialize(tensor)
    if tensor.dtype in _NUMPY_DTYPES and tensor.is_cpu and tensor.is_contiguous():
        return tensor.detach().numpy().reshape(-1).view(np.uint8)  # NumPy's views take less time to make.
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    # Empty and one-element tensors count as contiguous with any stride, which view() refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def count_spanned_elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns how many elements a tensor of this `shape` and these `strides` spans, including its gaps."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
