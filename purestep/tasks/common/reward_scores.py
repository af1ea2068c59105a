"""Rewards as validation scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from purestep.core.keys import fold_in, key, seed_all_generators
from purestep.core.trees import Tree
from purestep.tasks.common.reward_calls import Completion
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.interface import Evaluation, Record, Scores


def add_reward_scores(
    evaluation: Evaluation, rewards: Rewards, make_completion: Callable[[int, Record], Completion]
) -> Evaluation:
    """Returns an evaluation that also rewards its predictions, and gives the mean rewards first.

    Args:
        evaluation: the task's usual one.
        rewards: the reward functions.
        make_completion: takes an example's index and its record, and returns the prediction.
    """

    def make_records(indices: range, outputs: Tree) -> list[Record]:
        records = evaluation.records(indices, outputs)
        # A reward that follows a schedule counts as at its end, so that checkpoints can be compared.
        with seed_all_generators(fold_in(key(0), "rewards", indices.start)):
            results = rewards(list(map(make_completion, indices, records)), rewards.total_steps)
        return [record | {"_rewarded": result} for record, result in zip(records, results, strict=True)]

    def score(records: list[Record]) -> Scores:
        weights = dict(zip(rewards.functions, rewards.weights, strict=True))
        return mean_rewards([record["_rewarded"] for record in records], weights) | evaluation.score(records)

    def score_examples(records: list[Record]) -> tuple[str, list[float]]:
        values = (record["_rewarded"]["reward"] for record in records)
        return f"the reward {rewards.formula()}", [math.nan if value is None else value for value in values]

    return replace(
        evaluation,
        records=make_records,
        score=score,
        example_scores=score_examples,
        usual_scores=evaluation.example_scores,
    )


def mean_rewards(results: Sequence[Record], weights: dict[str, float]) -> Scores:
    """Returns the mean "reward", and each function's mean as "reward/NAME".

    A None counts as the lowest value that its function has given, and at most as 0. Leaving it out would let
    a checkpoint gain by failing to get a reward. A function that gives only None has the mean NaN, and is
    left out of the sum.

    Args:
        results: what calling `Rewards` has returned for each prediction.
        weights: each function's weight, by its name.

    Example:
        >>> from purestep.tasks.common.reward_scores import mean_rewards
        >>> mean_rewards([{"rewards": {"match": 1.0}}, {"rewards": {"match": None}}], {"match": 2.0})
        {'reward': 1.0, 'reward/match': 0.5}
    """
    means = {}
    weighted_means = []
    for name, weight in weights.items():
        values = [result["rewards"][name] for result in results]
        known = [value for value in values if value is not None]
        if not known:
            means[f"reward/{name}"] = math.nan
            continue
        # With a negative weight, the worst value is the highest.
        worst = min(0.0, *known) if weight >= 0 else max(0.0, *known)
        mean = math.fsum(worst if value is None else value for value in values) / len(values)
        means[f"reward/{name}"] = mean
        weighted_means.append(weight * mean)
    return {"reward": math.fsum(weighted_means) if weighted_means else math.nan, **means}
