"""Runs a frozen encoder once over a data set, with the work shared among the processes."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from purestep.core.memory import explaining_lack_of_memory
from purestep.data.images.features import FeatureCache
from purestep.tasks.interface import Setup
from purestep.utils.cache import entry_path, hold


def features_folder(setup: Setup, identity: Sequence[bytes]) -> Path:
    """Returns the cache's entry for the encoder that `identity` stands for, and holds it."""
    # Whatever changes the bits is in the key, so that a replay finds the same features or remakes them.
    parts = [hashlib.sha256(part).hexdigest() for part in identity]
    return hold(entry_path(setup.cache_dir, "features", (sorted(setup.environment.items()), parts)))


def filled_cache(
    setup: Setup,
    identity: Sequence[bytes],
    digests: Sequence[str],
    encode: Callable[[range], Tensor],
    title: str,
) -> FeatureCache:
    """`identity` stands for the encoder, and `digests` for the examples. `encode` gives [examples, R, D]."""
    cache = FeatureCache(features_folder(setup, identity), digests, setup.stage.cache_batch_size)

    @torch.inference_mode()
    def encoded(indices: range) -> np.ndarray:
        what = f"the features of {len(indices)} examples at once"
        with explaining_lack_of_memory(what, "Lower Stage.cache_batch_size."):
            return encode(indices).contiguous().cpu().numpy()

    cache.fill(encoded, f"{title} features", setup.reduce.rank, setup.reduce.processes)
    setup.barrier()
    cache.fill(encoded, f"{title} features")  # Machines may not share their cache folder.
    return cache


def serialized(module: nn.Module) -> bytes:
    return safetensors.torch.save({name: x.contiguous().clone() for name, x in module.state_dict().items()})
