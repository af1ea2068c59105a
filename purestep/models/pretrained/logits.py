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
    """What a model does to its output layer's values x to get its logits.

    Attributes:
        scale: without a cap, the logits are scale · x.
        cap: with one, they are cap · tanh(scale · x / cap).
    """

    scale: float = 1.0
    cap: float | None = None

    def apply(self, values: Tensor) -> Tensor:
        """Returns the logits for the output layer's `values`, both float32 [..., V]."""
        scaled = values if self.scale == 1 else values * self.scale
        return scaled if self.cap is None else (scaled / self.cap).tanh() * self.cap


def measure_squashing(model: Any, inputs: Inputs) -> Squashing:
    """Returns the `model`'s squashing, from a call on these `inputs` with known values in its output layer.

    Raises:
        AssertionError: if no `Squashing` gives the model's logits.
    """
    small = 2.0**-10  # A cap leaves it as it is, so it shows the scale.
    huge = 2.0**30  # It shows the cap.
    ramps = []

    def replace_by_ramp(module: nn.Module, args: object, output: Tensor) -> Tensor:
        ramps.append(torch.linspace(-100, 100, output.shape[-1], device=output.device))
        ramps[0][0], ramps[0][1] = small, huge
        return ramps[0].expand(output.shape).clone()

    with model.get_output_embeddings().register_forward_hook(replace_by_ramp):
        logits = call_forward(model, inputs).logits[0, -1].float()
    scale = float(logits[0]) / small
    highest = float(logits[1])
    squashing = Squashing(float(f"{scale:.7g}"), highest if highest < scale * huge / 2 else None)
    torch.testing.assert_close(squashing.apply(ramps[0]), logits)
    return squashing


def pick_log_probs(
    logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """Returns ln p of each target and the entropy at its position, both float32 [N].

    Args:
        logits: float32 [N, V].
        targets: int64 [N]. Where a target is -1, its ln p is 0.
        temperature: divides the logits.
        with_entropy: whether to compute the entropies, which have no gradient. Otherwise they are 0.
    """
    all_log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    log_probs = -F.nll_loss(all_log_probs, targets, reduction="none", ignore_index=-1)
    if not with_entropy:
        return log_probs, torch.zeros_like(log_probs)
    # Autocast would round a dot product to bf16.
    return log_probs, -all_log_probs.detach().exp().mul_(all_log_probs.detach()).sum(-1)


def compute_logits(head: nn.Module, squashing: Squashing, hidden: Tensor) -> Tensor:
    """Returns float32 [N, V]: the output layer `head` and then `squashing`, on `hidden` states [N, H]."""
    return squashing.apply(head(hidden).float())


class _Chunk(nn.Module):
    """The work on one chunk. Recomputation needs a module, to find the weights for its second run."""

    def __init__(self, head: nn.Module, squashing: Squashing) -> None:
        super().__init__()
        self.head = head
        self.squashing = squashing

    def forward(self, hidden: Tensor, targets: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        """Returns `pick_log_probs` with these `options`, for `hidden` [N, H] and `targets`, int64 [N]."""
        return pick_log_probs(compute_logits(self.head, self.squashing, hidden), targets, *options)


def pick_log_probs_in_chunks(
    model: Any, squashing: Squashing, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """Returns what `pick_log_probs` does, from hidden states. The backward pass recomputes each chunk.

    Args:
        model: gives the output layer.
        squashing: what the model does to that layer's values.
        hidden: that layer's inputs, float [N, H].
        targets: int64 [N]. Where a target is -1, its ln p is 0.
        temperature: divides the logits.
        with_entropy: whether to compute the entropies.
    """
    head = model.get_output_embeddings()
    chunk = _Chunk(head, squashing)
    rows = max(1, LOGITS_IN_A_CHUNK // len(head.weight))
    if len(hidden) <= rows:
        return chunk(hidden, targets, temperature, with_entropy)
    results = [
        call_recomputed(chunk, chunk_hidden, chunk_targets, temperature, with_entropy)
        for chunk_hidden, chunk_targets in zip(hidden.split(rows), targets.split(rows), strict=True)
    ]
    log_probs, entropies = zip(*results, strict=True)
    return torch.cat(log_probs), torch.cat(entropies).detach()
