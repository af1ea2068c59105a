"""The policy-gradient estimators, from sampled tokens and their rewards to a loss.

Each sample is used for one update, by the weights that drew it. The importance ratio is then exactly 1,
and PPO's clipping would do nothing.

Shapes: B prompts, K samples for each, T tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.core.losses import Loss, Mean
from purestep.tasks.common.rewards import Reward
from purestep.utils.errors import require, require_choice, require_int

_ESTIMATORS = ("scst", "rloo", "grpo", "dr_grpo", "dapo")
_EPSILON = 1e-4  # TRL's


class Group(NamedTuple):
    """Each prompt's samples. With the greedy baseline, `rewards` has its reward in a last, further column."""

    scored: Tensor  # bool [B, K, T]: True up to and with the end token
    finished: Tensor  # bool [B, K]
    rewards: Tensor  # float32 [B, K]
    rewarded: Tensor | None = None  # bool, like `rewards`: False where there is none, and it holds 0
    reference: Tensor | None = None  # [B, K, T]: -ln p(token) under the stage's first weights


@dataclass(frozen=True)
class PolicyGradient:
    """The fields that the tasks which learn from rewards share. docs/how-to/rewards.md explains them."""

    samples: int = 5
    baseline: str = "leave_one_out"
    temperature: float = 1.0
    estimator: str = "scst"
    kl_weight: float = 0.0
    mask_truncated: bool = False
    rewards: Sequence[Reward] = ()
    reward_weights: Sequence[float] = ()

    CALLED_IN_STEP = ("rewards",)
    UNUSED_IN_PREDICTION = ("rewards", "reward_weights")

    def __post_init__(self) -> None:
        task = type(self).__name__
        require_choice(f"{task}.baseline", self.baseline, ("leave_one_out", "greedy"))
        require_choice(f"{task}.estimator", self.estimator, _ESTIMATORS)
        require(
            self.estimator == "scst" or not self.greedy(),
            f"{task}.baseline='greedy' needs {task}.estimator='scst'. The others have their own baseline.",
        )
        require_int(f"With the {self.baseline} baseline, {task}.samples", self.samples, 2 - self.greedy())
        require(self.temperature > 0, f"{task}.temperature must be above 0.")
        require(self.kl_weight >= 0, f"{task}.kl_weight can't be negative.")
        require(
            isinstance(self.rewards, list | tuple) and all(map(callable, self.rewards)),
            f"{task}.rewards must be a list of functions, such as [@cider_d, @my_reward].",
        )
        weights = self.reward_weights
        require(
            isinstance(weights, list | tuple)
            and len(weights) in (0, len(self.rewards))
            and all(isinstance(weight, int | float) and math.isfinite(weight) for weight in weights),
            f"{task}.reward_weights must list a number for each of the {len(self.rewards)} rewards.",
        )

    def greedy(self) -> int:
        """How many greedy texts are decoded after each prompt's samples."""
        return int(self.baseline == "greedy")

    def policy_loss(self, nll: Tensor, group: Group, max_length: int, entropy: Tensor | None = None) -> Loss:
        """`nll` [B, K, T] is -ln p(token) where scored, and otherwise 0.

        Without each position's `entropy`, the sampled tokens' `nll` is logged, which estimates it.
        """
        metrics = _statistics(group, nll.detach() if entropy is None else entropy)
        scored, rewards = group.scored, group.rewards
        if self.mask_truncated:
            scored = scored & group.finished[..., None]
            nll = nll * scored
        by_sequence = self.estimator in ("scst", "rloo")
        divergence: Tensor | float = 0.0
        if group.reference is not None:
            log_ratio = (nll - group.reference) * scored
            divergence = log_ratio.exp() - log_ratio - 1  # Schulman's estimator k3
            metrics["kl"] = Mean(divergence.detach().sum(), scored.sum())
            if by_sequence:
                penalty = torch.nn.functional.pad(-log_ratio.detach().sum(-1), (0, self.greedy()))
                rewards = _known(rewards - self.kl_weight * penalty, group.rewarded)

        baseline, advantages = self._advantages(rewards, group.rewarded)
        metrics["baseline"] = Mean(baseline.sum(), baseline.numel())
        count: Tensor | int = advantages.numel()
        if self.estimator == "scst":
            total, count = (advantages * nll.sum(-1)).sum(), scored.sum()
        elif by_sequence:
            total = -(advantages * _ratio(nll.sum(-1))).sum()
        else:
            losses = (_ratio(nll) * (self.kl_weight * divergence - advantages[..., None]) * scored).sum(-1)
            if self.estimator == "grpo":
                losses = losses / scored.sum(-1).clamp(min=1)
            else:
                count = scored.sum() if self.estimator == "dapo" else count * max_length
            total = losses.sum()
        return Loss({"loss": Mean(total, count)}, metrics)

    def _advantages(self, rewards: Tensor, rewarded: Tensor | None) -> tuple[Tensor, Tensor]:
        """The baselines and the advantages, [B, K]. An advantage is 0 without a reward or a baseline."""
        own, count = rewards[:, : self.samples], self.samples
        usable = None
        if rewarded is not None:
            counts = rewarded[:, : self.samples].sum(1, keepdim=True)
            usable = rewarded[:, : self.samples] & (rewarded[:, -1:] if self.greedy() else counts > 1)
            count = counts.clamp(min=2)  # type: ignore[assignment]
        if self.greedy():
            baseline = rewards[:, -1:].expand_as(own)
        elif self.estimator in ("scst", "rloo"):
            baseline = (own.sum(1, keepdim=True) - own) / (count - 1)
        else:
            baseline = (own.sum(1, keepdim=True) / count).expand_as(own)
        advantages = _known(own - baseline, usable)
        if self.estimator in ("grpo", "dapo"):
            deviation = (advantages.square().sum(1, keepdim=True) / (count - 1)).sqrt()
            advantages = advantages / (deviation + _EPSILON)
        return baseline, advantages


def _known(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values * mask


def _ratio(nll: Tensor) -> Tensor:
    """p over the p that was sampled from. Its value is 1, and its gradient that of ln p."""
    return (nll.detach() - nll).exp()


def _statistics(group: Group, entropy: Tensor) -> dict[str, Mean]:
    rewards, samples = group.rewards, group.finished.shape[1]
    rewarded = torch.ones_like(rewards, dtype=torch.bool) if group.rewarded is None else group.rewarded
    highest, lowest = rewards.where(rewarded, -math.inf).amax(1), rewards.where(rewarded, math.inf).amin(1)
    tokens, texts = group.scored.sum(), group.finished.numel()
    return {
        "reward": Mean(rewards[:, :samples].sum(), rewarded[:, :samples].sum()),
        "no_signal": Mean((highest <= lowest).sum(), len(rewards)),
        "entropy": Mean(entropy.sum(), tokens),
        "tokens": Mean(tokens, texts),
        "unfinished": Mean((~group.finished).sum(), texts),
    }
