"""Turns last hidden states into log-probabilities, a chunk at a time, so that few logits are alive at once.

Shapes: N tokens, H width, V vocabulary.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.recomputation import call_recomputed
from purestep.models.pretrained.introspection import call_forward
from purestep.models.pretrained.prompts import Inputs

LOGITS_IN_A_CHUNK = 1 << 24


class Squashing(NamedTuple):
    """What a model does to its output layer's values x: scale · x, or cap · tanh(scale · x / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, values: Tensor) -> Tensor:
        scaled = values if self.scale == 1 else values * self.scale
        return scaled if self.cap is None else (scaled / self.cap).tanh() * self.cap


def measure_squashing(model: Any, inputs: Inputs) -> Squashing:
    """Replaces the output layer's values by known ones, and raises if no `Squashing` gives the logits."""
    small, huge, ramps = 2.0**-10, 2.0**30, []

    def replace_by_ramp(module: nn.Module, args: object, output: Tensor) -> Tensor:
        ramps.append(torch.linspace(-100, 100, output.shape[-1], device=output.device))
        ramps[0][0], ramps[0][1] = small, huge
        return ramps[0].expand(output.shape).clone()

    with model.get_output_embeddings().register_forward_hook(replace_by_ramp):
        logits = call_forward(model, inputs).logits[0, -1].float()
    scale, highest = float(logits[0]) / small, float(logits[1])
    squashing = Squashing(float(f"{scale:.7g}"), highest if highest < scale * huge / 2 else None)
    torch.testing.assert_close(squashing.apply(ramps[0]), logits)
    return squashing


def pick_log_probs(
    logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """Returns ln p of the targets [N], or 0 where one is -1, and the entropies [N] or else zeros."""
    everything = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    log_probs = -F.nll_loss(everything, targets, reduction="none", ignore_index=-1)
    if not with_entropy:
        return log_probs, torch.zeros_like(log_probs)
    # Autocast would round a dot product to bf16.
    return log_probs, -everything.detach().exp().mul_(everything.detach()).sum(-1)


def compute_logits(head: nn.Module, squashing: Squashing, hidden: Tensor) -> Tensor:
    """Returns float32 [N, V] for hidden states [N, H]."""
    return squashing.apply(head(hidden).float())


class _Chunk(nn.Module):
    """Recomputation needs a module, to find the weights that its second run must use."""

    def __init__(self, head: nn.Module, squashing: Squashing) -> None:
        super().__init__()
        self.head, self.squashing = head, squashing

    def forward(self, hidden: Tensor, targets: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        return pick_log_probs(compute_logits(self.head, self.squashing, hidden), targets, *options)


def chunked_log_probs(
    model: Any, squashing: Squashing, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """Returns what `pick_log_probs` does. The backward pass computes each chunk's logits again."""
    head = model.get_output_embeddings()
    chunk, rows = _Chunk(head, squashing), max(1, LOGITS_IN_A_CHUNK // len(head.weight))
    if len(hidden) <= rows:
        return chunk(hidden, targets, temperature, with_entropy)
    pairs = zip(hidden.split(rows), targets.split(rows), strict=True)
    log_probs, entropies = zip(
        *(call_recomputed(chunk, *x, temperature, with_entropy) for x in pairs), strict=True
    )
    return torch.cat(log_probs), torch.cat(entropies).detach()
