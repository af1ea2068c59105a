"""Turns last hidden states into log-probabilities, a chunk at a time, so that few logits are alive at once.

Shapes: N tokens, H width, V vocabulary, C candidates for a token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.foreach_kernels import host_can_read
from purestep.core.piecewise import can_differentiate_early
from purestep.core.recomputation import call_recomputed
from purestep.models.pretrained.introspection import call_forward
from purestep.models.pretrained.prompts import Inputs
from purestep.models.sampling import Sampling

LOGITS_IN_A_CHUNK = 1 << 24
# For 32 MiB or more, glibc asks the system for fresh pages each time.
_LOGITS_IN_A_CHUNK_ON_A_CPU = 8_000_000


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
    logits: Tensor, targets: Tensor, candidates: Tensor | None, sampling: Sampling, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """Returns ln p of each target and the entropy at its position, both float32 [N].

    Args:
        logits: float32 [N, V].
        targets: int64 [N]. Where a target is -1, its ln p is 0.
        candidates: int64 [N, C], the tokens from which each target was drawn. None finds them anew.
        sampling: turns the logits into the distribution p.
        with_entropy: whether to compute the entropies, which have no gradient. Otherwise they are 0.
    """
    if candidates is None:
        candidates = sampling.find_candidates(logits)
    if candidates is not None:  # Rounding may leave out a token that the sampler has just allowed.
        candidates = torch.cat([candidates, targets[:, None]], 1)
    all_log_probs = sampling.adjust(logits, candidates).log_softmax(-1)
    log_probs = -F.nll_loss(all_log_probs, targets, reduction="none", ignore_index=-1)
    if not with_entropy:
        return log_probs, torch.zeros_like(log_probs)
    # Autocast would round a dot product to bf16.
    return log_probs, -all_log_probs.detach().softmax(-1).mul_(all_log_probs.detach()).sum(-1)


def compute_logits(head: nn.Module, squashing: Squashing, hidden: Tensor) -> Tensor:
    """Returns float32 [N, V]: the output layer `head` and then `squashing`, on `hidden` states [N, H]."""
    return squashing.apply(head(hidden).float())


class _Chunk(nn.Module):
    """The work on one chunk. Recomputation needs a module, to find the weights for its second run."""

    def __init__(self, head: nn.Module, squashing: Squashing, sampling: Sampling, with_entropy: bool) -> None:
        super().__init__()
        self.head = head
        self.squashing = squashing
        self.sampling = sampling
        self.with_entropy = with_entropy

    def forward(self, hidden: Tensor, targets: Tensor, candidates: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns `pick_log_probs` for the `targets` and `candidates`, from `hidden` states [N, H]."""
        logits = compute_logits(self.head, self.squashing, hidden)
        return pick_log_probs(logits, targets, candidates, self.sampling, self.with_entropy)

    def differentiate_now(
        self, hidden: Tensor, targets: Tensor, candidates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns what `forward` does, but keeps only a vector for each token. The head must be frozen.

        Each ln p depends on its own hidden state alone. So its gradient by that state can be taken while the
        logits are there, and the backward pass has only to scale it.
        """
        inputs = hidden.detach().requires_grad_()
        log_probs, entropy = self(inputs, targets, candidates)
        with torch.autocast(hidden.device.type, enabled=False):
            (slopes,) = torch.autograd.grad(log_probs.sum(), inputs)
        zeros_with_gradient = ((hidden - hidden.detach()).float() * slopes).sum(-1)
        return log_probs.detach() + zeros_with_gradient, entropy


def pick_log_probs_in_chunks(
    model: Any,
    squashing: Squashing,
    hidden: Tensor,
    targets: Tensor,
    candidates: Tensor | None,
    sampling: Sampling,
    with_entropy: bool,
) -> tuple[Tensor, Tensor]:
    """Returns what `pick_log_probs` does, from hidden states. No chunk's logits wait for the backward pass.

    Args:
        model: gives the output layer.
        squashing: what the model does to that layer's values.
        hidden: that layer's inputs, float [N, H].
        targets: int64 [N]. Where a target is -1, its ln p is 0.
        candidates: int64 [N, C], the tokens from which each target was drawn, or None.
        sampling: turns the logits into the distribution p.
        with_entropy: whether to compute the entropies.
    """
    head = model.get_output_embeddings()
    chunk = _Chunk(head, squashing, sampling, with_entropy)
    most_logits = LOGITS_IN_A_CHUNK
    if host_can_read(hidden):
        most_logits = min(most_logits, _LOGITS_IN_A_CHUNK_ON_A_CPU)
    rows = max(1, most_logits // len(head.weight))
    if len(hidden) <= rows:
        return chunk(hidden, targets, candidates)

    is_head_frozen = not any(param.requires_grad for param in head.parameters())
    compute: Callable[..., tuple[Tensor, Tensor]] = partial(call_recomputed, chunk)
    if is_head_frozen and hidden.requires_grad and can_differentiate_early(hidden.device):
        compute = chunk.differentiate_now
    results = []
    for index, chunk_hidden in enumerate(hidden.split(rows)):
        part = slice(index * rows, (index + 1) * rows)
        results.append(compute(chunk_hidden, targets[part], None if candidates is None else candidates[part]))
    log_probs, entropies = zip(*results, strict=True)
    return torch.cat(log_probs), torch.cat(entropies).detach()
