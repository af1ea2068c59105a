"""The policy-gradient estimators. Each is a plain function from rewarded samples to a loss.

To add one, write a function from `EstimatorInputs` to an `Estimate`, and list it in `ESTIMATORS`. Its name
there is then a value of the setting `estimator`, for the captioner and for pretrained models.

Shapes: B prompts, K samples for each, T tokens. In the equations, i runs over the N = B · K texts and t over
a text's nᵢ scored tokens. R is a text's reward, A its advantage, and β the weight of the KL penalty.

r = p / p_old is the importance ratio of a text or of a token, where p_old is of the weights that drew the
sample. For those weights its value is 1, and its gradient that of ln p. In further updates from the same
samples, PPO's clipping takes the gradient from whatever has already moved far in its advantage's direction:

    gain(r, A) = min(r A, clamp(r, 1 - clip_low, 1 + clip_high) A)
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.core.losses import Mean

_EPSILON = 1e-4  # TRL's
USUAL_CLIPS = (0.2, 0.2)
# These are from the papers. A whole text's ratio is a geometric mean, and so moves much less than a token's.
CLIPS_BY_ESTIMATOR = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}


class KlPenalty(NamedTuple):
    """How far the policy p has moved from the reference q, which is the stage's first weights.

    Attributes:
        weight: β.
        log_ratio: float32 [B, K, T], ln q(token) - ln p(token) where scored, and otherwise 0.
        divergence: float32 [B, K, T], Schulman's estimator k3 of each token's KL(p ‖ q), which is
            exp(log_ratio) - log_ratio - 1.
    """

    weight: float
    log_ratio: Tensor
    divergence: Tensor


class EstimatorInputs(NamedTuple):
    """The sampled texts of a shard, as an estimator gets them.

    Attributes:
        nll: float32 [B, K, T], -ln p(token) where scored, and otherwise 0. It carries the gradient.
        scored: bool [B, K, T], True for the tokens that get a loss.
        rewards: float32 [B, K].
        rewarded: bool [B, K], False where a text has no reward and `rewards` holds 0. None if all have one.
        max_length: the most tokens that a text may have.
        kl: the KL penalty, if there is one.
        greedy_reward: float32 [B, 1], the reward of each prompt's greedy text, if that is the baseline.
        greedy_rewarded: bool [B, 1], which is to `greedy_reward` what `rewarded` is to `rewards`.
        old_nll: like `nll`, under the weights that drew the samples. None if those are the present ones.
        clips: how far below and above 1 a ratio may move before it is clipped.
    """

    nll: Tensor
    scored: Tensor
    rewards: Tensor
    rewarded: Tensor | None
    max_length: int
    kl: KlPenalty | None = None
    greedy_reward: Tensor | None = None
    greedy_rewarded: Tensor | None = None
    old_nll: Tensor | None = None
    clips: tuple[float, float] = USUAL_CLIPS


class Estimate(NamedTuple):
    """An estimator's result.

    Attributes:
        loss: the shard's sum and count. The step divides the sum over all shards by the count over all.
        baseline: float32 [B, K], what was subtracted from each reward. It is only logged.
        is_clipped: bool [B, K, T] or, for a ratio of whole texts, [B, K, 1]. None if nothing can be clipped.
    """

    loss: Mean
    baseline: Tensor
    is_clipped: Tensor | None = None


def scst(inputs: EstimatorInputs) -> Estimate:
    """Returns the loss of self-critical sequence training (Rennie et al. 2017) for `inputs`.

        Aᵢ = Rᵢ - (the mean R of the prompt's other samples, or the R of its greedy text)
        loss = -Σᵢ Aᵢ Σₜ ln p(tokenᵢₜ) / Σᵢ nᵢ

    A KL penalty is subtracted from R.

    Example:
        >>> import torch
        >>> from purestep.tasks.common.estimators import EstimatorInputs, scst
        >>> nll = torch.tensor([[[1.0, 2.0], [4.0, 0.0]]])  # one prompt, with texts of 2 tokens and of 1
        >>> rewards = torch.tensor([[3.0, 1.0]])
        >>> scst(EstimatorInputs(nll, nll > 0, rewards, rewarded=None, max_length=2)).loss
        Mean(total=tensor(-2.), count=tensor(3))
    """
    inputs = _subtract_kl_from_rewards(inputs)
    if inputs.greedy_reward is None:
        advantages, baseline = _compare_with_others(inputs)
    else:
        advantages, baseline = _compare_with_greedy(inputs, inputs.greedy_reward)
    total = (advantages * inputs.nll.sum(-1)).sum()
    return Estimate(Mean(total, inputs.scored.sum()), baseline)


def rloo(inputs: EstimatorInputs) -> Estimate:
    """Returns the loss of REINFORCE leave-one-out (Ahmadian et al. 2024) for `inputs`.

        Aᵢ = Rᵢ - the mean R of the prompt's other samples
        loss = -Σᵢ gain(rᵢ, Aᵢ) / N

    A KL penalty is subtracted from R.
    """
    advantages, baseline = _compare_with_others(_subtract_kl_from_rewards(inputs))
    ratios = _compute_log_ratios(inputs).sum(-1, keepdim=True).exp()
    gains, is_clipped = _compute_gains(inputs, ratios, advantages)
    return Estimate(Mean(-gains.sum(), advantages.numel()), baseline, is_clipped)


def grpo(inputs: EstimatorInputs) -> Estimate:
    """Returns the loss of group relative policy optimization (Shao et al. 2024) for `inputs`.

    With the mean and the standard deviation of the prompt's rewards:

        Aᵢ = (Rᵢ - mean) / (standard deviation + 0.0001)
        loss = Σᵢ (Σₜ (β rᵢₜ KLᵢₜ - gain(rᵢₜ, Aᵢ)) / nᵢ) / N
    """
    advantages, baseline = _compare_with_mean(inputs)
    text_losses, is_clipped = _sum_token_losses(inputs, _standardize(inputs, advantages))
    text_losses = text_losses / _count_tokens(inputs)
    return Estimate(Mean(text_losses.sum(), advantages.numel()), baseline, is_clipped)


def gspo(inputs: EstimatorInputs) -> Estimate:
    """Returns the loss of group sequence policy optimization (Zheng et al. 2025) for `inputs`.

    It is GRPO with one ratio for a whole text, which is clipped as a whole:

        sᵢ = exp(Σₜ ln rᵢₜ / nᵢ)
        loss = Σᵢ (Σₜ (β rᵢₜ KLᵢₜ - gain(sᵢ, Aᵢ)) / nᵢ) / N
    """
    advantages, baseline = _compare_with_mean(inputs)
    text_ratios = (_compute_log_ratios(inputs).sum(-1) / _count_tokens(inputs)).exp()[..., None]
    text_losses, is_clipped = _sum_token_losses(inputs, _standardize(inputs, advantages), text_ratios)
    text_losses = text_losses / _count_tokens(inputs)
    return Estimate(Mean(text_losses.sum(), advantages.numel()), baseline, is_clipped)


def dr_grpo(inputs: EstimatorInputs) -> Estimate:
    """Returns the loss of Dr. GRPO (Liu et al. 2025) for `inputs`.

    It divides neither by the rewards' deviation nor by a text's length:

        Aᵢ = Rᵢ - the mean R of the prompt's samples
        loss = Σᵢ Σₜ (β rᵢₜ KLᵢₜ - gain(rᵢₜ, Aᵢ)) / (N · max_length)
    """
    advantages, baseline = _compare_with_mean(inputs)
    text_losses, is_clipped = _sum_token_losses(inputs, advantages)
    return Estimate(Mean(text_losses.sum(), advantages.numel() * inputs.max_length), baseline, is_clipped)


def dapo(inputs: EstimatorInputs) -> Estimate:
    """Returns the loss of DAPO (Yu et al. 2025) for `inputs`.

    It has GRPO's advantages, and every token weighs the same:

        Aᵢ = (Rᵢ - mean) / (standard deviation + 0.0001)
        loss = Σᵢ Σₜ (β rᵢₜ KLᵢₜ - gain(rᵢₜ, Aᵢ)) / Σᵢ nᵢ

    Its replacement of groups without signal comes before this, in `rollouts.py`.
    """
    advantages, baseline = _compare_with_mean(inputs)
    text_losses, is_clipped = _sum_token_losses(inputs, _standardize(inputs, advantages))
    return Estimate(Mean(text_losses.sum(), inputs.scored.sum()), baseline, is_clipped)


ESTIMATORS: dict[str, Callable[[EstimatorInputs], Estimate]] = {
    "scst": scst,
    "rloo": rloo,
    "grpo": grpo,
    "gspo": gspo,
    "dr_grpo": dr_grpo,
    "dapo": dapo,
}


def _compare_with_greedy(inputs: EstimatorInputs, greedy_reward: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the advantages and the baseline, both [B, K]. An advantage needs both texts' rewards."""
    baseline = greedy_reward.expand_as(inputs.rewards)
    advantages = inputs.rewards - baseline
    if inputs.rewarded is not None and inputs.greedy_rewarded is not None:
        advantages = advantages * (inputs.rewarded & inputs.greedy_rewarded)
    return advantages, baseline


def _compare_with_others(inputs: EstimatorInputs) -> tuple[Tensor, Tensor]:
    """Returns the advantages over the mean of the prompt's other samples, and that mean. Both are [B, K]."""
    rewards = inputs.rewards
    baseline = (rewards.sum(1, keepdim=True) - rewards) / (_count_rewards(inputs) - 1)
    return _subtract_group_baseline(inputs, baseline), baseline


def _compare_with_mean(inputs: EstimatorInputs) -> tuple[Tensor, Tensor]:
    """Returns the advantages over the mean of all the prompt's samples, and that mean. Both are [B, K]."""
    rewards = inputs.rewards
    baseline = (rewards.sum(1, keepdim=True) / _count_rewards(inputs)).expand_as(rewards)
    return _subtract_group_baseline(inputs, baseline), baseline


def _subtract_group_baseline(inputs: EstimatorInputs, baseline: Tensor) -> Tensor:
    """Returns the advantages [B, K]. One is 0 if its text has no reward, or has its prompt's only one."""
    advantages = inputs.rewards - baseline
    if inputs.rewarded is None:
        return advantages
    has_others = inputs.rewarded.sum(1, keepdim=True) > 1
    return advantages * (inputs.rewarded & has_others)


def _count_rewards(inputs: EstimatorInputs) -> Tensor | int:
    """Returns each prompt's number of rewards [B, 1], but at least 2, so that nothing is divided by 0."""
    if inputs.rewarded is None:
        return inputs.rewards.shape[1]
    return inputs.rewarded.sum(1, keepdim=True).clamp(min=2)


def _standardize(inputs: EstimatorInputs, advantages: Tensor) -> Tensor:
    """Divides advantages [B, K] whose mean is 0 by their standard deviation for each prompt."""
    deviation = (advantages.square().sum(1, keepdim=True) / (_count_rewards(inputs) - 1)).sqrt()
    return advantages / (deviation + _EPSILON)


def _subtract_kl_from_rewards(inputs: EstimatorInputs) -> EstimatorInputs:
    """Replaces each sample's R by R - β (ln p_old(text) - ln q(text))."""
    if inputs.kl is None:
        return inputs
    penalty = -(inputs.kl.log_ratio + _compute_log_ratios(inputs)).detach().sum(-1)
    rewards = inputs.rewards - inputs.kl.weight * penalty
    if inputs.rewarded is not None:
        rewards = rewards * inputs.rewarded
    return inputs._replace(rewards=rewards)


def _count_tokens(inputs: EstimatorInputs) -> Tensor:
    """Returns each text's number of scored tokens [B, K], but at least 1."""
    return inputs.scored.sum(-1).clamp(min=1)


def _compute_log_ratios(inputs: EstimatorInputs) -> Tensor:
    """Returns ln r of each token [B, K, T], which is 0 where nothing is scored."""
    old_nll = inputs.nll.detach() if inputs.old_nll is None else inputs.old_nll
    return old_nll - inputs.nll


def _compute_gains(
    inputs: EstimatorInputs, ratios: Tensor, advantages: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Returns gain(r, A), and where that is clipped, in the shape of the ratios: [B, K, T] or [B, K, 1]."""
    gains = ratios * advantages[..., None]
    if inputs.old_nll is None:
        return gains, None
    below, above = inputs.clips
    clipped_gains = ratios.clamp(1 - below, 1 + above) * advantages[..., None]
    is_clipped = clipped_gains < gains
    return torch.where(is_clipped, clipped_gains, gains), is_clipped


def _sum_token_losses(
    inputs: EstimatorInputs, advantages: Tensor, text_ratios: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Returns Σₜ (β rᵢₜ KLᵢₜ - gain(rᵢₜ, Aᵢ)) for each text, as [B, K], and where the gain is clipped.

    With `text_ratios` [B, K, 1], the gain is of those instead.
    """
    ratios = _compute_log_ratios(inputs).exp()
    gains, is_clipped = _compute_gains(inputs, ratios if text_ratios is None else text_ratios, advantages)
    penalties = 0.0 if inputs.kl is None else inputs.kl.weight * ratios * inputs.kl.divergence
    return ((penalties - gains) * inputs.scored).sum(-1), is_clipped
