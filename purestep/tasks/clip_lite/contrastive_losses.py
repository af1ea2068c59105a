"""CLIP-Lite's losses: two that contrast right pairs with wrong ones, and a prior on the vectors.

A critic T(a, b) scores a pair. It projects each side by itself, and then compares the two by a dot product
or, if it has a `tail` of further weights, by an MLP.

Shapes: B pairs, P projection width, D a vector's width. sp is the softplus.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.losses import Mean
from purestep.models.contrastive import compare, compare_all, compute_prior_losses


def jsd(left: Tensor, right: Tensor, tail: Sequence[Tensor], differs: Tensor) -> dict[str, Mean]:
    """Returns the Jensen-Shannon bound's terms: "positive" sp(-T(aᵢ, bᵢ)) and "negative" sp(T(aᵢ, bᵢ₊₁)).

    Args:
        left: [B, P], the critic's projections of the a.
        right: [B, P], its projections of the b.
        tail: the critic's remaining weights.
        differs: bool [B, B], False where two rows are of one image. Those are no negatives.
    """
    usable = differs_from_next(differs)
    positive = Mean(F.softplus(-compare(left, right, tail)).sum(), len(left))
    negative = Mean((F.softplus(compare(left, right.roll(-1, 0), tail)) * usable).sum(), usable.sum())
    return {"positive": positive, "negative": negative}


def info_nce(left: Tensor, right: Tensor, tail: Sequence[Tensor], differs: Tensor) -> dict[str, Mean]:
    """Returns the term "nce": the mean of the cross-entropies of finding bᵢ among all b, and aᵢ among all a.

    Args:
        left: [B, P], the critic's projections of the a.
        right: [B, P], its projections of the b.
        tail: the critic's remaining weights.
        differs: bool [B, B], False where two rows are of one image. Those are no negatives.
    """
    allowed = differs | torch.eye(len(left), dtype=torch.bool, device=left.device)
    logits = compare_all(left, right, tail).masked_fill(~allowed, -torch.inf)
    both_ways = logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()
    return {"nce": Mean(-both_ways.sum() / 2, len(left))}


def adversarial_prior_loss(discriminator: nn.Module, vectors: Tensor) -> Tensor:
    """Returns -ln D(u) - ln(1 - D(x)) as [B], for uniform noise u.

    Args:
        discriminator: D, which learns to tell the noise from the vectors.
        vectors: x, [B, D]. Their gradient is reversed, which draws them towards the uniform prior.
    """
    uniform = torch.rand(vectors.shape, device=vectors.device)
    with_reversed_gradient = 2 * vectors.detach() - vectors
    return compute_prior_losses(discriminator, with_reversed_gradient, uniform)


def differing_examples(examples: Tensor) -> Tensor:
    """Returns bool [B, B], True where two of the indices in `examples` [B] differ."""
    return examples[:, None] != examples


def differs_from_next(differs: Tensor) -> Tensor:
    """Returns bool [B]: whether by `differs` [B, B] each row differs from the next one, in a circle."""
    return differs.roll(-1, 1).diagonal()
