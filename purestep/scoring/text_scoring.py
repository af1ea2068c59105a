"""The settings by which a model's texts are scored with reward functions, greedily or by sampling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class Scoring:
    """How a stage's evaluations write texts and reward them. The flags of `purestep evaluate` set it too.

    Attributes:
        rewards: reward functions, which are called as TRL calls them. Without any, those of the task count
            or, for questions, `vqa_accuracy`.
        reward_weights: a weight for each of the `rewards`. By default all are 1.
        samples: how many texts are drawn for each example. None decodes one as the task does by itself.
        temperature: divides the logits from which they are drawn.
        top_k: only so many of the likeliest tokens may be drawn. None allows all.
        top_p: of those, only the likeliest that add up to this probability may.
        passing_reward: for pass@k, the least value with which a text passes a reward function.

    Example:
        >>> from purestep.tasks.catalogue import Scoring, exact_match
        >>> scoring = Scoring([exact_match], samples=8, temperature=0.6, top_p=0.95)
    """

    rewards: Sequence[Callable[..., Any]] = ()
    reward_weights: Sequence[float] = ()
    samples: int | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    passing_reward: float = 1.0

    CALLED_IN_STEP = ("rewards",)

    def __post_init__(self) -> None:
        require_rewards("Scoring", self.rewards, self.reward_weights)
        require_sampling("Scoring", self.temperature, self.top_k, self.top_p)
        if self.samples is None:
            require(
                (self.temperature, self.top_k, self.top_p) == (1, None, 1),
                "A temperature, top_k or top_p is for sampling, so give --samples (Scoring.samples) too.",
            )
        else:
            require_int("Scoring.samples", self.samples)


def require_rewards(part: str, rewards: object, weights: object) -> None:
    """Raises unless the `rewards` of the gin `part` are functions, and its `weights` fit them."""
    require(
        isinstance(rewards, list | tuple) and all(map(callable, rewards)),
        f"{part}.rewards must be a list of functions, such as [@cider_d, @my_reward].",
    )
    assert isinstance(rewards, list | tuple)
    require(
        isinstance(weights, list | tuple)
        and len(weights) in (0, len(rewards))
        and all(isinstance(weight, int | float) and math.isfinite(weight) for weight in weights),
        f"{part}.reward_weights must list a number for each of the {len(rewards)} rewards.",
    )


def require_sampling(part: str, temperature: float, top_k: int | None, top_p: float) -> None:
    """Raises unless the `temperature`, `top_k` and `top_p` of the gin `part` make a distribution."""
    require(0 < temperature < math.inf, f"{part}.temperature must be above 0.")
    require(0 < top_p <= 1, f"{part}.top_p must be above 0 and at most 1.")
    if top_k is not None:
        require_int(f"Unless it is None, {part}.top_k", top_k)


def estimate_pass_at_k(passed: int, samples: int, k: int) -> float:
    """Returns the chance that any of `k` texts passes, if so many of some `samples` have `passed`.

    This is the unbiased estimate of Chen et al. (2021).

    Example:
        >>> estimate_pass_at_k(passed=1, samples=4, k=2)
        0.5
    """
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
