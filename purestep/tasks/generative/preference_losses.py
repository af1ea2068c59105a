"""The losses of direct preference optimization, and its scores.

Shapes: B pairs. The next axis has the chosen answer first, and then the rejected one.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def sigmoid_loss(log_ratios: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """Returns each pair's loss, float32 [B], by Rafailov et al. (2023): -ln sigmoid(β (chosen - rejected)).

    Args:
        log_ratios: float32 [B, 2], each answer's ln p under the model less that under the reference.
        lengths: int64 [B, 2], each answer's number of tokens, which this loss doesn't use.
        beta: β. The higher it is, the closer the model stays to the reference.
    """
    return -F.logsigmoid(beta * (log_ratios[:, 0] - log_ratios[:, 1]))


def ipo_loss(log_ratios: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """Returns each pair's loss, float32 [B], by Azar et al. (2023): (chosen - rejected - 1 / (2 β))².

    It takes the `log_ratios`, `lengths` and `beta` of `sigmoid_loss`. As in TRL, the ratios are per token.
    """
    per_token = log_ratios / lengths.clamp(min=1)
    return (per_token[:, 0] - per_token[:, 1] - 1 / (2 * beta)).square()


PREFERENCE_LOSSES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "sigmoid": sigmoid_loss,
    "ipo": ipo_loss,
}


def measure_pairs(log_ratios: Tensor, beta: float) -> dict[str, Tensor]:
    """Returns each pair's metrics, as float32 [B], for its `log_ratios` [B, 2] and `beta`.

    An answer's *implicit reward* is β times its log ratio. A tie, as before any training, is half right.
    """
    chosen, rejected = (beta * log_ratios.detach()).unbind(1)
    return {
        "preference_accuracy": ((chosen - rejected).sign() + 1) / 2,
        "margin": chosen - rejected,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
