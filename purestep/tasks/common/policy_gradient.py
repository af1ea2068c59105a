"""The settings that the tasks which learn from rewards share, and the loss that they select.

Shapes: B prompts, K samples for each, T tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.core.losses import Loss, Mean
from purestep.tasks.common.estimators import ESTIMATORS, EstimatorInputs, KlPenalty
from purestep.tasks.common.reward_calls import Reward
from purestep.utils.errors import require, require_choice, require_int


class RewardedSamples(NamedTuple):
    """What is known of each prompt's samples before the pass that differentiates.

    Attributes:
        scored: bool [B, K, T], True up to and with the end token.
        finished: bool [B, K], whether a text has ended before the length limit.
        rewards: float32 [B, K]. With the greedy baseline it is [B, K + 1], with the greedy text's last.
        rewarded: bool, shaped like `rewards`. It is False where a text has no reward and `rewards` holds 0.
            None if all have one.
        reference: float32 [B, K, T], -ln p(token) under the stage's first weights. None without a KL penalty.
    """

    scored: Tensor
    finished: Tensor
    rewards: Tensor
    rewarded: Tensor | None = None
    reference: Tensor | None = None


@dataclass(frozen=True)
class PolicyGradient:
    """The settings of a task that learns from rewards. docs/how-to/rewards.md says more about them.

    Attributes:
        samples: how many texts are sampled for each prompt.
        baseline: for the estimator "scst", what a text's reward is compared with. "leave_one_out" is the
            mean reward of the prompt's other samples, and "greedy" the reward of its greedy text.
        temperature: divides the logits, both for sampling and in the loss.
        estimator: "scst", "rloo", "grpo", "dr_grpo" or "dapo".
        kl_weight: the weight of a KL penalty against the stage's first weights.
        mask_truncated: whether a text that has reached the length limit gets no loss.
        rewards: the reward functions, which are called as TRL calls them.
        reward_weights: a weight for each of the `rewards`. By default all are 1.
    """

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
        require_choice(f"{task}.estimator", self.estimator, tuple(ESTIMATORS))
        is_greedy = self.baseline == "greedy"
        require(
            self.estimator == "scst" or not is_greedy,
            f"{task}.baseline='greedy' needs {task}.estimator='scst'. The others have their own baseline.",
        )
        fewest_samples = 1 if is_greedy else 2
        require_int(f"With the {self.baseline} baseline, {task}.samples", self.samples, fewest_samples)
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

    def count_greedy_texts(self) -> int:
        """Returns how many greedy texts are decoded after each prompt's samples: 1 or 0."""
        return 1 if self.baseline == "greedy" else 0

    def policy_loss(
        self, nll: Tensor, texts: RewardedSamples, max_length: int, entropy: Tensor | None = None
    ) -> Loss:
        """Returns the loss by the `estimator`, with the metrics of the samples.

        Args:
            nll: float32 [B, K, T], -ln p(token) where scored, and otherwise 0.
            texts: the samples' masks and rewards.
            max_length: the most tokens that a text may have.
            entropy: float32 [B, K, T], of each position. Without it `nll` is logged, which estimates it.
        """
        metrics = _measure_samples(texts, nll.detach() if entropy is None else entropy)
        scored = texts.scored
        if self.mask_truncated:
            scored = scored & texts.finished[..., None]
            nll = nll * scored

        kl = None
        if texts.reference is not None:
            log_ratio = (nll - texts.reference) * scored
            kl = KlPenalty(self.kl_weight, log_ratio, divergence=log_ratio.exp() - log_ratio - 1)
            metrics["kl"] = Mean(kl.divergence.detach().sum(), scored.sum())

        rewards, greedy_reward = self._split_off_greedy(texts.rewards)
        rewarded = greedy_rewarded = None
        if texts.rewarded is not None:
            rewarded, greedy_rewarded = self._split_off_greedy(texts.rewarded)

        estimator = ESTIMATORS[self.estimator]
        loss, baseline = estimator(
            EstimatorInputs(nll, scored, rewards, rewarded, max_length, kl, greedy_reward, greedy_rewarded)
        )
        metrics["baseline"] = Mean(baseline.sum(), baseline.numel())
        return Loss({"loss": loss}, metrics)

    def _split_off_greedy(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the samples' values [B, K], and the greedy text's [B, 1] if there is one."""
        greedy_values = values[:, -1:] if self.baseline == "greedy" else None
        return values[:, : self.samples], greedy_values


def _measure_samples(texts: RewardedSamples, entropy: Tensor) -> dict[str, Mean]:
    """Returns the metrics that every estimator logs."""
    rewards, rewarded = texts.rewards, texts.rewarded
    if rewarded is None:
        rewarded = torch.ones_like(rewards, dtype=torch.bool)
    highest = rewards.where(rewarded, -math.inf).amax(1)
    lowest = rewards.where(rewarded, math.inf).amin(1)
    samples = texts.finished.shape[1]
    token_count = texts.scored.sum()
    text_count = texts.finished.numel()
    return {
        "reward": Mean(rewards[:, :samples].sum(), rewarded[:, :samples].sum()),
        "no_signal": Mean((highest <= lowest).sum(), len(rewards)),
        "entropy": Mean(entropy.sum(), token_count),
        "tokens": Mean(token_count, text_count),
        "unfinished": Mean((~texts.finished).sum(), text_count),
    }
