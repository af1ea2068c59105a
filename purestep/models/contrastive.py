"""CLIP-Lite's critics and priors. Shapes: B pairs, M and N rows to compare, P projection width."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.adapters import weight_with_lora
from purestep.models.backbones import ImageEncoder
from purestep.models.classifier import PooledImage, pooled
from purestep.models.linear import Linear, linear


class Projection(nn.Module):
    """LN(MLP(x) + S(x)), where the linear shortcut S starts near the identity."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(), Linear(width, width)
        )
        self.shortcut, self.norm = Linear(inputs, width), nn.LayerNorm(width)
        with torch.no_grad():
            self.shortcut.weight.uniform_(-0.01, 0.01).fill_diagonal_(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.mlp(x) + self.shortcut(x))


class CosineCritic(nn.Module):
    """T(a, b) = e^τ · cos(P₁(a), P₂(b)). Every critic is `compare(left(a), right(b), tail())`."""

    def __init__(self, left_width: int, right_width: int, width: int) -> None:
        super().__init__()
        self.first, self.second = Projection(left_width, width), Projection(right_width, width)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def left(self, a: Tensor) -> Tensor:
        return F.normalize(self.first(a).float()) * self.log_scale.exp()

    def right(self, b: Tensor) -> Tensor:
        return F.normalize(self.second(b).float())

    def tail(self) -> list[Tensor]:
        return []


class _TailLinear(Linear):
    """`compare` applies its weights, also to projections that were computed earlier."""

    is_called = False  # So no bottleneck adapter can follow it.


class MlpCritic(nn.Module):
    """A ReLU MLP on [a; b]. Its first layer is kept in two halves, so that each side runs only once."""

    def __init__(self, left_width: int, right_width: int, width: int) -> None:
        super().__init__()
        self.left, self.right = Linear(left_width, width), Linear(right_width, width, bias=False)
        self.hidden, self.output = _TailLinear(width, width), _TailLinear(width, 1)

    def tail(self) -> list[Tensor]:
        return [x for layer in (self.hidden, self.output) for x in (weight_with_lora(layer), layer.bias)]


CRITICS = {"cosine": CosineCritic, "mlp": MlpCritic}


def compare(left: Tensor, right: Tensor, tail: Sequence[Tensor]) -> Tensor:
    """The critic's value for rows [..., P] that broadcast against each other, as float32 [...]."""
    if not tail:
        return (left * right).sum(-1)
    return linear(linear((left + right).relu(), *tail[:2]).relu(), *tail[2:])[..., 0].float()


def compare_all(left: Tensor, right: Tensor, tail: Sequence[Tensor]) -> Tensor:
    """[M, P] and [N, P] to [M, N]."""
    return compare(left[:, None], right, tail) if tail else linear(left, right).float()


def prior_discriminator(width: int) -> nn.Module:
    """Gives the logit that a vector was drawn from the prior."""
    return nn.Sequential(Linear(width, 1000), nn.ReLU(), Linear(1000, 200), nn.ReLU(), Linear(200, 1))


def prior_losses(discriminator: nn.Module, x: Tensor, uniform: Tensor) -> Tensor:
    """-ln D(u) - ln(1 - D(x)) for each row of the two [B, D], as float32 [B]."""
    return (F.softplus(-discriminator(uniform).float()) + F.softplus(discriminator(x).float()))[:, 0]


def sentence_vector(network: Any, tokens: Tensor, visible: Tensor) -> Tensor:
    """[B, H] for tokens [B, T]: the pooler's output if the encoder has one, else the mean of the tokens."""
    outputs = network(input_ids=tokens, attention_mask=visible)
    return (
        outputs.pooler_output
        if getattr(network, "pooler", None)
        else pooled(outputs.last_hidden_state, visible)
    )


class ContrastiveModel(PooledImage):
    """Without a `text` encoder it reads sentence vectors that were computed beforehand."""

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
        """Reads `tokens` and `visible` [B, T], or `vectors` [B, H]."""
        return texts["vectors"] if self.text is None else sentence_vector(self.text, **texts)
