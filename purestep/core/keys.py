"""Derives random keys from seeds, and seeds the global generators from keys.

A key is an int64 scalar that stays on the CPU.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

_IS_RESTORED_LATER = ContextVar("is_restored_later", default=False)


def derive_seed(*labels: int | str) -> int:
    """Hashes the labels to 63 bits, so that neighbouring seeds and steps share nothing."""
    text = repr([label if isinstance(label, str) else int(label) for label in labels])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def get_manual_seed() -> int | None:
    """Returns the seed that the program has given `torch.manual_seed`, or None if it has given none.

    torch doesn't tell. But the seed that it draws by itself has 53 bits or more, and people's have up to 32.
    """
    seed = torch.initial_seed()
    return seed if seed < 2**32 else None


def key(seed: int) -> Tensor:
    """Returns the random key of a seed, as int64 [] on the CPU.

    Args:
        seed: any integer. It is hashed, so neighbouring seeds give unrelated keys.

    Example:
        >>> import purestep
        >>> bool(purestep.key(0) == purestep.key(0)), bool(purestep.key(0) == purestep.key(1))
        (True, False)
    """
    return torch.tensor(derive_seed(seed), device="cpu")


def fold_in(rng: Tensor, *labels: int | str) -> Tensor:
    """Returns a new key, int64 [], that depends on a key and on labels.

    Args:
        rng: a key, int64 [].
        labels: integers or texts that tell this use of the key from others, such as a name and a step.

    Example:
        >>> import purestep
        >>> rng = purestep.key(0)
        >>> bool(purestep.fold_in(rng, "noise", 1) == purestep.fold_in(rng, "noise", 2))
        False
    """
    return torch.tensor(derive_seed(int(rng), *labels), device="cpu")


def split(rng: Tensor, count: int = 2) -> tuple[Tensor, ...]:
    """Returns new keys, each int64 [], that are independent of each other and of `rng`.

    Args:
        rng: a key, int64 [].
        count: the number of new keys.

    Example:
        >>> import purestep
        >>> noise_rng, mask_rng = purestep.split(purestep.key(0))
        >>> bool(noise_rng == mask_rng)
        False
    """
    return tuple(fold_in(rng, "split", index) for index in range(count))


def list_generators(device: torch.device | None) -> list[torch.Generator]:
    """Returns torch's global generators that code on `device` may draw from."""
    if device is None or device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


@contextmanager
def seeded(rng: Tensor, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's global generators from a key for the length of a block, and puts them back afterwards.

    Dropout takes no generator, so this is the only way to make it a function of a key.

    Args:
        rng: a key, int64 [].
        device: a CUDA device whose generator is seeded too. The CPU's always is.

    Example:
        >>> import torch, purestep
        >>> with purestep.seeded(purestep.key(0)):
        ...     first = torch.rand(3)
        >>> with purestep.seeded(purestep.key(0)):
        ...     second = torch.rand(3)
        >>> torch.equal(first, second)
        True
    """
    generators = list_generators(device)
    earlier_states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(int(rng))
    try:
        yield
    finally:
        for generator, state in zip(generators, earlier_states, strict=True):
            generator.set_state(state)


@contextmanager
def seed_all_generators(rng: Tensor, device: torch.device | None = None) -> Iterator[None]:
    """Works like `seeded(rng, device)`, and also seeds `random` and `numpy.random` for a user's code."""
    with _restore_python_and_numpy(covers_inner_blocks=False), seeded(rng, device):
        _seed_python_and_numpy(int(rng))
        yield


def restore_generators_once() -> AbstractContextManager[None]:
    """Returns a block that puts `random` and `numpy.random` back at its end, so that its steps needn't.

    Doing so in each step would take a tenth of a small model's step.
    """
    return _restore_python_and_numpy(covers_inner_blocks=True)


@contextmanager
def _restore_python_and_numpy(covers_inner_blocks: bool) -> Iterator[None]:
    is_restored_later = _IS_RESTORED_LATER.get()
    token = _IS_RESTORED_LATER.set(covers_inner_blocks)
    states: Any = None if is_restored_later else (random.getstate(), np.random.get_state())
    try:
        yield
    finally:
        _IS_RESTORED_LATER.reset(token)
        if states:
            python_state, numpy_state = states
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def reseed(seed: int) -> None:
    """Gives the CPU's three generators a new `seed` cheaply. Call it within `seed_all_generators`."""
    torch.default_generator.manual_seed(seed)
    _seed_python_and_numpy(seed)


def host_generator_states() -> object:
    """Returns a value that changes with each draw from torch's CPU generator, `random` or NumPy's."""
    numpy_state: Any = np.random.get_state()
    torch_state = torch.default_generator.get_state().numpy()
    return torch_state.tobytes(), random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _seed_python_and_numpy(seed: int) -> None:
    # All three are Mersenne Twisters, which would repeat each other's numbers from one seed.
    random.seed(derive_seed(seed, "python"))
    np.random.seed(divmod(derive_seed(seed, "numpy"), 2**32))
