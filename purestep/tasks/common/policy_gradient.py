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
from purestep.models.sampling import Sampling
from purestep.scoring.text_scoring import require_rewards
from purestep.tasks.common.estimators import (
    CLIPS_BY_ESTIMATOR,
    ESTIMATORS,
    USUAL_CLIPS,
    EstimatorInputs,
    KlPenalty,
)
from purestep.tasks.common.reward_calls import Reward
from purestep.utils.errors import require, require_choice, require_int

_REPLACEMENTS_OF_DAPO = 3


class RewardedSamples(NamedTuple):
    """What is known of each prompt's samples before the pass that differentiates.

    Attributes:
        scored: bool [B, K, T], True up to and with the end token.
        finished: bool [B, K], whether a text has ended before the length limit.
        rewards: float32 [B, K]. With the greedy baseline it is [B, K + 1], with the greedy text's last.
        rewarded: bool, shaped like `rewards`. It is False where a text has no reward and `rewards` holds 0.
            None if all have one.
        reference: float32 [B, K, T], -ln p(token) under the stage's first weights. None without a KL penalty.
        old_nll: likewise under the weights that drew the samples. None if those are the present ones.
    """

    scored: Tensor
    finished: Tensor
    rewards: Tensor
    rewarded: Tensor | None = None
    reference: Tensor | None = None
    old_nll: Tensor | None = None


@dataclass(frozen=True)
class PolicyGradient:
    """The settings of a task that learns from rewards. docs/how-to/rewards.md says more about them.

    Attributes:
        samples: how many texts are sampled for each prompt.
        baseline: for the estimator "scst", what a text's reward is compared with. "leave_one_out" is the
            mean reward of the prompt's other samples, and "greedy" the reward of its greedy text.
        temperature: divides the logits, both for sampling and in the loss.
        estimator: "scst", "rloo", "grpo", "gspo", "dr_grpo" or "dapo".
        kl_weight: the weight of a KL penalty against the stage's first weights.
        mask_truncated: whether a text that has reached the length limit gets no loss.
        rewards: the reward functions, which are called as TRL calls them.
        reward_weights: a weight for each of the `rewards`. By default all are 1.
        updates: how many steps learn from one round of samples, as TRL's `num_iterations`.
        clip_low: in those, how far below 1 the ratio of a new to an old probability may fall before it is
            clipped. None takes 0.2, or 0.0003 for "gspo".
        clip_high: likewise above 1. None takes 0.2, or 0.28 for "dapo" and 0.0004 for "gspo".
        replacements: how often a group whose rewards are all equal may be replaced by that of another
            example. None takes 3 for "dapo", and otherwise 0.
    """

    samples: int = 5
    baseline: str = "leave_one_out"
    temperature: float = 1.0
    estimator: str = "scst"
    kl_weight: float = 0.0
    mask_truncated: bool = False
    rewards: Sequence[Reward] = ()
    reward_weights: Sequence[float] = ()
    updates: int = 1
    clip_low: float | None = None
    clip_high: float | None = None
    replacements: int | None = None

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
        require_rewards(task, self.rewards, self.reward_weights)
        require_int(f"{task}.updates", self.updates)
        require(
            self.updates == 1 or self.estimator != "scst",
            f"{task}.updates above 1 needs a ratio to clip, which the estimator 'scst' lacks. Take 'rloo'.",
        )
        require(min(self._get_clips()) >= 0, f"{task}.clip_low and clip_high can't be negative.")
        require_int(f"{task}.replacements", self.count_replacements(), minimum=0)

    def keeps_reference(self) -> bool:
        """Returns whether the state holds a copy of the stage's first weights."""
        return self.kl_weight > 0

    def get_sampling(self) -> Sampling:
        """Returns the distribution that texts are drawn from."""
        return Sampling(self.temperature)

    def count_replacements(self) -> int:
        """Returns how often a group without signal may be replaced."""
        if self.replacements is None:
            return _REPLACEMENTS_OF_DAPO if self.estimator == "dapo" else 0
        return self.replacements

    def count_tries(self) -> int:
        """Returns how many examples a shard holds for each place in the batch: its own, and its spares."""
        return 1 + self.count_replacements()

    def get_rewards(self) -> tuple[Sequence[Reward], Sequence[float]]:
        """Returns the task's own reward functions and their weights."""
        return self.rewards, self.reward_weights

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
        old_nll = texts.old_nll
        if self.mask_truncated:
            scored = scored & texts.finished[..., None]
            nll = nll * scored
            old_nll = None if old_nll is None else old_nll * scored

        kl = None
        if texts.reference is not None:
            log_ratio = (nll - texts.reference) * scored
            kl = KlPenalty(self.kl_weight, log_ratio, divergence=log_ratio.exp() - log_ratio - 1)
            metrics["kl"] = Mean(kl.divergence.detach().sum(), scored.sum())

        rewards, greedy_reward = self._split_off_greedy(texts.rewards)
        rewarded = greedy_rewarded = None
        if texts.rewarded is not None:
            rewarded, greedy_rewarded = self._split_off_greedy(texts.rewarded)

        inputs = EstimatorInputs(
            nll,
            scored,
            rewards,
            rewarded,
            max_length,
            kl,
            greedy_reward,
            greedy_rewarded,
            old_nll=old_nll,
            clips=self._get_clips(),
        )
        loss, baseline, is_clipped = ESTIMATORS[self.estimator](inputs)
        if is_clipped is not None:
            # A ratio of a whole text counts once.
            counted = scored if is_clipped.shape == scored.shape else torch.ones_like(is_clipped)
            metrics["clipped"] = Mean((is_clipped & counted).sum(), counted.sum())
        metrics["baseline"] = Mean(baseline.sum(), baseline.numel())
        return Loss({"loss": loss}, metrics)

    def _get_clips(self) -> tuple[float, float]:
        low, high = CLIPS_BY_ESTIMATOR.get(self.estimator, USUAL_CLIPS)
        if self.clip_low is not None:
            low = self.clip_low
        if self.clip_high is not None:
            high = self.clip_high
        return low, high

    def _split_off_greedy(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the samples' values [B, K], and the greedy text's [B, 1] if there is one."""
        greedy_values = values[:, -1:] if self.baseline == "greedy" else None
        return values[:, : self.samples], greedy_values


def measure_rewards(rewards: Tensor, rewarded: Tensor) -> dict[str, Mean]:
    """Returns the mean "reward", and as "reward_spread" the mean of the groups' standard deviations.

    Args:
        rewards: float32 [B, K], and 0 where a text has none.
        rewarded: bool [B, K], False where a text has none.
    """
    counts = rewarded.sum(1)
    means = rewards.sum(1) / counts.clamp(min=1)
    variances = ((rewards - means[:, None]) * rewarded).square().sum(1) / (counts - 1).clamp(min=1)
    return {
        "reward": Mean(rewards.sum(), counts.sum()),
        "reward_spread": Mean(variances.sqrt().sum(), (counts > 1).sum()),
    }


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
        **measure_rewards(rewards[:, :samples], rewarded[:, :samples]),
        "no_signal": Mean((highest <= lowest).sum(), len(rewards)),
        "entropy": Mean(entropy.sum(), token_count),
        "tokens": Mean(token_count, text_count),
        "unfinished": Mean((~texts.finished).sum(), text_count),
    }
