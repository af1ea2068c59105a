"""CLIP-Lite's networks: the two encoders, the critics that compare their vectors, and the priors.

A critic says how well two vectors, such as an image's and a text's, belong together. Every critic's value is
`compare(critic.left(a), critic.right(b), critic.tail())`, so each side is projected once for many pairs.

Shapes: B pairs, M and N vectors to compare, T tokens, D a vector's width, P projection width.
A `visible` mask is False for padding.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.adapters import weight_with_lora
from purestep.models.backbones import ImageEncoder
from purestep.models.classifier import PooledImage, pool_features
from purestep.models.linear import Linear, linear


class Projection(nn.Module):
    """LayerNorm(MLP(x) + S(x)), from `inputs` to `width`. The linear shortcut S starts near the identity."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(), Linear(width, width)
        )
        self.shortcut = Linear(inputs, width)
        self.norm = nn.LayerNorm(width)
        with torch.no_grad():
            self.shortcut.weight.uniform_(-0.01, 0.01).fill_diagonal_(1)

    def forward(self, x: Tensor) -> Tensor:
        """Returns float [B, P] for `x`, float [B, D]."""
        return self.norm(self.mlp(x) + self.shortcut(x))


class CosineCritic(nn.Module):
    """The critic e^τ · cos(P₁(a), P₂(b)), with two `Projection`s and a learned τ.

    Args:
        left_width: the width of a.
        right_width: the width of b.
        width: P.
    """

    def __init__(self, left_width: int, right_width: int, width: int) -> None:
        super().__init__()
        self.first = Projection(left_width, width)
        self.second = Projection(right_width, width)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def left(self, a: Tensor) -> Tensor:
        """Returns the left side, float32 [B, P] of length e^τ, for `a`, float [B, D]."""
        return F.normalize(self.first(a).float()) * self.log_scale.exp()

    def right(self, b: Tensor) -> Tensor:
        """Returns the right side, float32 [B, P] of length 1, for `b`, float [B, D]."""
        return F.normalize(self.second(b).float())

    def tail(self) -> list[Tensor]:
        """Returns no weights, since this critic joins its sides by a dot product."""
        return []


class _TailLinear(Linear):
    """A layer that only holds weights. `compare` applies them, also to sides that were computed earlier."""

    is_called = False  # So no bottleneck adapter can follow it.


class MlpCritic(nn.Module):
    """A critic that is a ReLU MLP on [a; b]. Its first layer is in two halves, so each side runs only once.

    Args:
        left_width: the width of a.
        right_width: the width of b.
        width: P, the width of the hidden layers.
    """

    def __init__(self, left_width: int, right_width: int, width: int) -> None:
        super().__init__()
        self.left = Linear(left_width, width)
        self.right = Linear(right_width, width, bias=False)
        self.hidden = _TailLinear(width, width)
        self.output = _TailLinear(width, 1)

    def tail(self) -> list[Tensor]:
        """Returns the weight and the bias of each of the two layers that follow the sum of the sides."""
        return [
            weight_with_lora(self.hidden),
            self.hidden.bias,
            weight_with_lora(self.output),
            self.output.bias,
        ]


CRITICS = {"cosine": CosineCritic, "mlp": MlpCritic}


def compare(left: Tensor, right: Tensor, tail: Sequence[Tensor]) -> Tensor:
    """Returns a critic's value for each pair of sides, float32 [...].

    Args:
        left: float [..., P].
        right: float [..., P], which broadcasts against `left`.
        tail: the critic's `tail()`.
    """
    if not tail:
        return (left * right).sum(-1)
    hidden_weight, hidden_bias, output_weight, output_bias = tail
    hidden = linear((left + right).relu(), hidden_weight, hidden_bias).relu()
    return linear(hidden, output_weight, output_bias)[..., 0].float()


def compare_all(left: Tensor, right: Tensor, tail: Sequence[Tensor]) -> Tensor:
    """Returns `compare` with this `tail`, float32 [M, N], for each `left` [M, P] and `right` [N, P]."""
    return compare(left[:, None], right, tail) if tail else linear(left, right).float()


def make_prior_discriminator(width: int) -> nn.Module:
    """Returns an MLP that gives the logit [B, 1] that a vector [B, `width`] was drawn from the prior."""
    return nn.Sequential(Linear(width, 1000), nn.ReLU(), Linear(1000, 200), nn.ReLU(), Linear(200, 1))


def compute_prior_losses(discriminator: nn.Module, vectors: Tensor, uniform: Tensor) -> Tensor:
    """Returns the discriminator's loss for each row, -ln p(uniform) - ln(1 - p(vector)), as float32 [B].

    Args:
        discriminator: gives the logit of p, the probability that its input was drawn from the prior.
        vectors: an encoder's outputs, float [B, D].
        uniform: draws from the prior, float [B, D].
    """
    on_prior = F.softplus(-discriminator(uniform).float())
    on_vectors = F.softplus(discriminator(vectors).float())
    return (on_prior + on_vectors)[:, 0]


def encode_sentences(network: Any, tokens: Tensor, visible: Tensor) -> Tensor:
    """Returns each sentence's vector, float [B, D]: the pooler's output, or without one the tokens' mean.

    Args:
        network: a text encoder of transformers.
        tokens: int64 [B, T].
        visible: [B, T].
    """
    outputs = network(input_ids=tokens, attention_mask=visible)
    if getattr(network, "pooler", None):
        return outputs.pooler_output
    return pool_features(outputs.last_hidden_state, visible)


class ContrastiveModel(PooledImage):
    """An image encoder and a text encoder, with the critics and the priors that train them.

    Args:
        backbone: as for `PooledImage`.
        from_backbone: as for `PooledImage`.
        text: the text encoder. With None, the model reads sentence vectors that were computed beforehand.
        critics: by the name of what each compares, such as "cross" for an image with a text.
        priors: the discriminators, by name.
    """

    def __init__(
        self,
        backbone: ImageEncoder | None,
        from_backbone: bool,
        text: nn.Module | None,
        critics: dict[str, nn.Module],
        priors: dict[str, nn.Module],
    ) -> None:
        super().__init__(backbone, from_backbone)
        self.text = text
        self.critics: Any = nn.ModuleDict(critics)
        self.priors = nn.ModuleDict(priors)

    def text_vector(self, texts: dict[str, Tensor]) -> Tensor:
        """Returns each text's vector, float [B, D].

        Args:
            texts: has "tokens" and "visible", both [B, T], or without a text encoder the "vectors".
        """
        return texts["vectors"] if self.text is None else encode_sentences(self.text, **texts)
