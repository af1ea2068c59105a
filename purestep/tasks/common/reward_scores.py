"""Rewards as scores, for one text of each example or for several sampled ones.

Where a task has sampled texts, an example's record lists a whole record for each of them under `SAMPLED`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from purestep.core.keys import derive_seed, fold_in, key, seed_all_generators
from purestep.core.trees import Tree
from purestep.models.sampling import Sampling
from purestep.scoring.bootstrap import bootstrap_intervals
from purestep.scoring.text_scoring import Scoring, estimate_pass_at_k
from purestep.tasks.common.reward_calls import Completion
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.interface import Evaluation, Record, Scores, Setup

SAMPLED = "_sampled"
_RESULTS = "_rewarded"  # what calling `Rewards` has returned for each of a record's texts


@dataclass(frozen=True)
class TextDraws:
    """How an evaluation samples its texts.

    Attributes:
        seed: the experiment's.
        count: the number of texts for each example.
        sampling: the distribution that they are drawn from.
    """

    seed: int
    count: int
    sampling: Sampling

    @staticmethod
    def of(setup: Setup) -> "TextDraws | None":
        """Returns what the `setup`'s stage asks for, or None if it doesn't sample."""
        scoring = setup.stage.scoring
        if not (scoring and scoring.samples):
            return None
        return TextDraws(
            setup.seed, scoring.samples, Sampling(scoring.temperature, scoring.top_k, scoring.top_p)
        )

    def make_noise(self, indices: range, length: int) -> Tensor:
        """Returns uniform noise, float32 [examples, count, `length`], for the examples at these `indices`.

        It depends on each index alone, so no text depends on its batch or on its process.
        """
        rngs = (np.random.default_rng(derive_seed(self.seed, "scoring", index)) for index in indices)
        return torch.from_numpy(np.stack([rng.random((self.count, length), np.float32) for rng in rngs]))


def add_reward_scores(
    evaluation: Evaluation,
    rewards: Rewards,
    make_completion: Callable[[int, Record], Completion],
    scoring: Scoring | None,
) -> Evaluation:
    """Returns an evaluation that also rewards its predictions, and gives the mean rewards first.

    With several texts for each example, each of the task's own scores is its mean over them.

    Args:
        evaluation: the task's usual one.
        rewards: the reward functions. There may be none.
        make_completion: takes an example's index and the record of one of its texts, and returns that text.
        scoring: the stage's.
    """
    scores = _RewardScores(evaluation, rewards, make_completion, scoring or Scoring())
    usual_scores = scores.average_usual_scores if evaluation.example_scores else None
    rewarded = replace(
        evaluation, records=scores.make_records, score=scores.score, intervals=scores.compute_intervals
    )
    if not rewards.functions:
        return replace(rewarded, example_scores=usual_scores)
    return replace(rewarded, example_scores=scores.list_example_rewards, usual_scores=usual_scores)


@dataclass(frozen=True)
class _RewardScores:
    """The functions of the evaluation that `add_reward_scores` returns, for the same arguments."""

    evaluation: Evaluation
    rewards: Rewards
    make_completion: Callable[[int, Record], Completion]
    scoring: Scoring

    def make_records(self, indices: range, outputs: Tree) -> list[Record]:
        """Returns the task's records, each with its "reward", and with "rewards" or "samples"."""
        records = self.evaluation.records(indices, outputs)
        completions = [
            self.make_completion(index, text)
            for index, record in zip(indices, records, strict=True)
            for text in record.get(SAMPLED, [record])
        ]
        # A reward that follows a schedule counts as at its end, so that checkpoints can be compared.
        with seed_all_generators(fold_in(key(0), "rewards", indices.start)):
            all_results = self.rewards(completions, self.rewards.total_steps)

        count = len(completions) // len(records)
        for row, record in enumerate(records):
            results = all_results[row * count : (row + 1) * count]
            known = [result["reward"] for result in results if result["reward"] is not None]
            record[_RESULTS] = results
            record["reward"] = math.fsum(known) / len(known) if known else None
            if SAMPLED in record:
                record["samples"] = results
            else:
                record["rewards"] = results[0]["rewards"]
        return records

    def score(self, records: list[Record]) -> Scores:
        """Returns the mean rewards, then any pass@k, and then the task's own scores."""
        scores = {name: _mean(values) for name, values in self._tabulate(records).items()}
        by_sample = [self.evaluation.score(texts) for texts in _split_by_sample(records)]
        return scores | {name: _mean([sample[name] for sample in by_sample]) for name in by_sample[0]}

    def list_example_rewards(self, records: list[Record]) -> tuple[str, list[float]]:
        """Returns `Evaluation.example_scores`."""
        values = [math.nan if record["reward"] is None else record["reward"] for record in records]
        return f"the reward {self.rewards.formula()}", values

    def average_usual_scores(self, records: list[Record]) -> tuple[str, list[float]]:
        """Returns the task's own `example_scores`, as each example's mean over its texts."""
        assert self.evaluation.example_scores is not None
        names, by_sample = zip(*map(self.evaluation.example_scores, _split_by_sample(records)), strict=True)
        return names[0], [_mean(values) for values in zip(*by_sample, strict=True)]

    def compute_intervals(self, records: list[Record]) -> dict[str, list[float]]:
        """Returns `Evaluation.intervals`. It resamples whole examples, since their texts go together."""
        table = self._tabulate(records)
        if self.evaluation.example_scores:
            name, values = self.average_usual_scores(records)
            table[name] = values
        table = {name: values for name, values in table.items() if np.isfinite(values).all()}
        if not table or len(records) < 2:
            return {}
        columns = np.array(list(table.values())).T
        return bootstrap_intervals(columns, lambda means: dict(zip(table, means, strict=True)))

    def _tabulate(self, records: list[Record]) -> dict[str, list[float]]:
        """Returns each example's value of each reward and of each pass@k, by the score's name."""
        if not self.rewards.functions:
            return {}
        weights = dict(zip(self.rewards.functions, self.rewards.weights, strict=True))
        groups = [record[_RESULTS] for record in records]
        count = len(groups[0])
        table = {}
        for name, values in fill_in_rewards(
            [result for group in groups for result in group], weights
        ).items():
            table[name] = [_mean(values[first : first + count]) for first in range(0, len(values), count)]
        if not self.scoring.samples:
            return table

        required = [name for name, weight in weights.items() if weight > 0]
        functions_by_suffix = {"": required}
        if len(required) > 1:
            functions_by_suffix |= {f"/{name}": [name] for name in required}
        powers_of_two = [2**exponent for exponent in range(count.bit_length())]
        for suffix, functions in functions_by_suffix.items():
            if all(math.isnan(table[f"reward/{name}"][0]) for name in functions):
                continue  # They apply to no text.
            passed = [sum(self._passes(result, functions) for result in group) for group in groups]
            for k in sorted({*powers_of_two, count}):
                table[f"pass@{k}{suffix}"] = [estimate_pass_at_k(number, count, k) for number in passed]
        return table

    def _passes(self, result: Record, functions: list[str]) -> bool:
        """Returns whether a text passes all of these functions that apply to it, and any does apply."""
        values = [result["rewards"][name] for name in functions if result["rewards"][name] is not None]
        return bool(values) and min(values) >= self.scoring.passing_reward


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def _split_by_sample(records: list[Record]) -> list[list[Record]]:
    """Returns the records of all examples' first texts, then those of their second ones, and so on."""
    texts_by_example = (record.get(SAMPLED, [record]) for record in records)
    return [list(texts) for texts in zip(*texts_by_example, strict=True)]


def fill_in_rewards(results: Sequence[Record], weights: dict[str, float]) -> dict[str, list[float]]:
    """Returns each text's "reward", and each function's value for it as "reward/NAME", without any None.

    A None counts as the lowest value that its function has given, and at most as 0. Leaving it out would let
    a checkpoint gain by failing to get a reward. A function that gives only None has the value NaN, and is
    left out of the sum.

    Args:
        results: what calling `Rewards` has returned for each text.
        weights: each function's weight, by its name.

    Example:
        >>> from purestep.tasks.common.reward_scores import fill_in_rewards
        >>> fill_in_rewards([{"rewards": {"match": 1.0}}, {"rewards": {"match": None}}], {"match": 2.0})
        {'reward': [2.0, 0.0], 'reward/match': [1.0, 0.0]}
    """
    table = {}
    weighted_columns = []
    for name, weight in weights.items():
        values = [result["rewards"][name] for result in results]
        known = [value for value in values if value is not None]
        if not known:
            table[f"reward/{name}"] = [math.nan] * len(results)
            continue
        # With a negative weight, the worst value is the highest.
        worst = min(0.0, *known) if weight >= 0 else max(0.0, *known)
        table[f"reward/{name}"] = [worst if value is None else value for value in values]
        weighted_columns.append([weight * value for value in table[f"reward/{name}"]])
    totals = [math.fsum(row) for row in zip(*weighted_columns, strict=True)]
    return {"reward": totals if totals else [math.nan] * len(results), **table}
