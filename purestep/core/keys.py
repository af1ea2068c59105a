"""Splittable random keys. A key is an int64 scalar that stays on the CPU."""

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


def chosen_seed() -> int | None:
    """Returns the seed that the program has given `torch.manual_seed`, or None if it has given none.

    torch doesn't tell. But the seed that it draws by itself has 53 bits or more, and people's have up to 32.
    """
    seed = torch.initial_seed()
    return seed if seed < 2**32 else None


def key(seed: int) -> Tensor:
    """The random key of a seed: an int64 scalar on the CPU."""
    return torch.tensor(derive_seed(seed), device="cpu")


def fold_in(rng: Tensor, *labels: int | str) -> Tensor:
    """A new key that depends on `rng` and on the labels."""
    return torch.tensor(derive_seed(int(rng), *labels), device="cpu")


def split(rng: Tensor, count: int = 2) -> tuple[Tensor, ...]:
    """`count` new keys that are independent of each other and of `rng`."""
    return tuple(fold_in(rng, "split", index) for index in range(count))


def generators_of(device: torch.device | None) -> list[torch.Generator]:
    """The global generators that code on `device` may draw from."""
    if device is None or device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


@contextmanager
def seeded(rng: Tensor, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's global generators from `rng`, and puts them back afterwards.

    Dropout takes no generator, so this is the only way to make it a function of a key.
    """
    generators = generators_of(device)
    before = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(int(rng))
    try:
        yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)


@contextmanager
def seeded_with_python_and_numpy(rng: Tensor, device: torch.device | None = None) -> Iterator[None]:
    """`seeded`, for a user's code, which may also draw from `random` and `numpy.random`."""
    with _restoring_python_and_numpy(is_outermost=False), seeded(rng, device):
        _seed_python_and_numpy(int(rng))
        yield


def restoring_generators_once() -> AbstractContextManager[None]:
    """Returns a block that puts `random` and `numpy.random` back at its end, so that its steps needn't.

    Doing so in each would take a tenth of a small model's step.
    """
    return _restoring_python_and_numpy(is_outermost=True)


@contextmanager
def _restoring_python_and_numpy(is_outermost: bool) -> Iterator[None]:
    is_needless = _IS_RESTORED_LATER.get()
    token = _IS_RESTORED_LATER.set(is_outermost)
    states: Any = None if is_needless else (random.getstate(), np.random.get_state())
    try:
        yield
    finally:
        _IS_RESTORED_LATER.reset(token)
        if states:
            random.setstate(states[0])
            np.random.set_state(states[1])


def reseed(seed: int) -> None:
    """Seeds the CPU's three generators anew. It is cheap, and meant for use inside the scope above."""
    torch.default_generator.manual_seed(seed)
    _seed_python_and_numpy(seed)


def host_generator_states() -> object:
    """Returns a value that changes whenever one of the CPU's three generators is drawn from."""
    numpy_state: Any = np.random.get_state()
    torch_state = torch.default_generator.get_state().numpy()
    return torch_state.tobytes(), random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _seed_python_and_numpy(seed: int) -> None:
    # All three are Mersenne Twisters, which would repeat each other's numbers from one seed.
    random.seed(derive_seed(seed, "python"))
    np.random.seed(divmod(derive_seed(seed, "numpy"), 2**32))
