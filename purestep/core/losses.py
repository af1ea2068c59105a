"""What a loss function returns: sums and counts, so that no mean of means is ever taken."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.core.foreach_kernels import host_can_read


class Mean(NamedTuple):
    """A sum over examples or tokens, and how many there were.

    Over several shards and processes, its value is `Σ total / Σ count`.

    Attributes:
        total: the sum, float [].
        count: what the sum is divided by, as an int or a tensor [].

    Example:
        >>> import torch, purestep
        >>> losses = torch.tensor([1.0, 2.0, 9.0])
        >>> is_token = torch.tensor([True, True, False])
        >>> purestep.Mean(losses[is_token].sum(), is_token.sum()).value()
        tensor(1.5000)
    """

    total: Tensor
    count: Tensor | int  # type: ignore[assignment]  # hides tuple.count

    def value(self) -> Tensor:
        """Returns `total / count` as float [], or 0 if nothing was counted."""
        return self.total * reciprocal(torch.as_tensor(self.count, dtype=self.total.dtype))


class Loss(NamedTuple):
    """A loss of several named terms, with further means to log.

    The step differentiates `Σ weight · total / count` over the terms, each with its global total and count.

    Attributes:
        terms: the means that add up to the loss. Each is logged under its name.
        metrics: means that are only logged, such as an accuracy.
        weights: the factor of a term, by its name. A term without an entry has weight 1.

    Example:
        >>> import torch, purestep
        >>> errors = torch.tensor([1.0, -3.0])
        >>> squared = purestep.Mean(errors.square().sum(), len(errors))
        >>> absolute = purestep.Mean(errors.abs().sum(), len(errors))
        >>> loss = purestep.Loss({"squared": squared, "absolute": absolute}, weights={"absolute": 0.1})
        >>> loss.terms["squared"].value()
        tensor(5.)
    """

    terms: Mapping[str, Mean]
    metrics: Mapping[str, Mean] = {}
    weights: Mapping[str, float] = {}


class WholeBatch(NamedTuple):
    """A loss that compares the examples of the whole batch with each other, as CLIP's does.

    Attributes:
        outputs: tensors [B, ...] with a row for each example of the shard, alone or in a tuple or a
            dictionary.
        loss: gets the outputs with the rows of all shards and processes, and returns a scalar, a `Mean` or a
            `Loss`. It may also read parameters, such as a temperature.

    Example:
        >>> import torch, purestep
        >>> def compare(embeddings):
        ...     images, texts = embeddings
        ...     return torch.nn.functional.cross_entropy(images @ texts.T, torch.arange(len(images)))
        >>> def loss_fn(model, batch):
        ...     return purestep.WholeBatch((model(batch["image"]), model(batch["text"])), compare)
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = purestep.adam(1e-3)
        >>> train_step = purestep.make_train_step(model, loss_fn, optimizer, shards=2)
        >>> batch = {"image": torch.zeros(4, 3), "text": torch.zeros(4, 3)}
        >>> state, metrics = train_step(purestep.init_state(model, optimizer), batch)
        >>> round(metrics["loss"].exp().item())  # Each image has had all 4 texts to choose from.
        4
    """

    outputs: Any
    loss: Callable[[Any], Any]


def reciprocal(count: Tensor) -> Tensor:
    """Returns `1 / count` for a scalar, or 0 if the count is 0, so that an empty term adds nothing."""
    if host_can_read(count) and count.item() > 0:  # This is several times faster than `where`.
        return count.reciprocal()
    return torch.where(count > 0, 1 / count, 0)
