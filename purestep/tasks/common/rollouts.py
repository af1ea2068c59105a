"""The first pass of a policy-gradient step: it samples a shard's texts, and rewards them on the host.

A *group* is one prompt's texts. If their rewards are all equal, it has no *signal*, and may be replaced by
the group of a *spare* example. A shard holds each of its examples followed by that one's spares.

Shapes: B prompts, K samples for each (and then perhaps a greedy text), T tokens, C candidates for a token,
F reward functions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.core.keys import fold_in, seed_all_generators
from purestep.core.state import TrainState
from purestep.core.trees import Tree
from purestep.tasks.common.policy_gradient import PolicyGradient
from purestep.tasks.common.reward_calls import Completion
from purestep.tasks.common.two_passes import ForwardPass, with_reference_weights
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.interface import Record

# A batch's entry for the reward functions: each prompt's `Rewards.describe_example`.
FOR_REWARDS = "for_rewards"


class SampledTexts(NamedTuple):
    """The texts that a policy has sampled for a shard.

    Attributes:
        inputs: what `Policy.score` needs of the shard, as tensors and lists with a row for each prompt. It
            may hold work that sampling has already done, such as encoded images.
        tokens: int64 [B, K, T].
        scored: bool [B, K, T], True up to and with the end token.
        finished: bool [B, K], whether a text has ended before the length limit.
        candidates: int64 [B, K, T, C], the tokens from which each was drawn, if the policy keeps them.
        sampler_nll: float32 [B, K, T], -ln p(token) as the sampler has computed it, if it tells.
    """

    inputs: dict[str, Any]
    tokens: Tensor
    scored: Tensor
    finished: Tensor
    candidates: Tensor | None = None
    sampler_nll: Tensor | None = None

    def trim(self, samples: int, length: int) -> "SampledTexts":
        """Returns each prompt's first `samples` texts, without a greedy one, and cut to `length` tokens."""

        def cut(per_token: Any) -> Any:
            return None if per_token is None else per_token[:, :samples, :length].contiguous()

        finished = self.finished[:, :samples].contiguous()
        return SampledTexts(
            self.inputs,
            cut(self.tokens),
            cut(self.scored),
            finished,
            cut(self.candidates),
            cut(self.sampler_nll),
        )


@dataclass(frozen=True)
class Policy:
    """What learning from rewards needs of a model.

    Attributes:
        sample: `sample(model, shard)` draws the texts, with torch's global generator.
        score: `score(model, texts)` returns each token's negative log-likelihood [B, K, T], and each
            position's entropy [B, K, T] or None.
        decode: turns a text's tokens into the string that reward functions get.
        max_length: the most tokens that a text may have.
        candidates: C, if the texts have candidates.
        scores_prompts_apart: whether a prompt's result is the same without the others, as with no BatchNorm.
    """

    sample: Callable[[Any, Tree], SampledTexts]
    score: Callable[[Any, SampledTexts], tuple[Tensor, Tensor | None]]
    decode: Callable[[list[int]], str]
    max_length: int
    candidates: int | None = None
    scores_prompts_apart: bool = False


class RewardTable(NamedTuple):
    """The rewards of some groups: first the weighted sum, and then each function's own.

    Attributes:
        values: float64 [B, K, 1 + F], and 0 for None.
        is_known: bool [B, K, 1 + F], False for None.
    """

    values: Tensor
    is_known: Tensor


class Rollout(NamedTuple):
    """What the pass that differentiates gets of a shard.

    Attributes:
        texts: the groups that are trained on.
        rewards: their rewards.
        first_rewards: those of the groups that were sampled first. Unlike the others, they aren't selected.
        spare: int64 [B], which spare example each group is of, counted from 1. It is 0 for none.
        old_nll: float32 [B, K, T], what `Policy.score` has given before any update. None for one update.
        reference_nll: likewise under the stage's first weights. None without a KL penalty.
    """

    texts: SampledTexts
    rewards: RewardTable
    first_rewards: RewardTable
    spare: Tensor
    old_nll: Tensor | None = None
    reference_nll: Tensor | None = None

    def take_prompts(self, rows: list[int]) -> "Rollout":
        """Returns the rollout of only the prompts at these `rows`."""
        texts, rewards, first_rewards, *tensors = self
        return Rollout(
            SampledTexts(*(take_rows(field, rows) for field in texts)),
            RewardTable(*(take_rows(field, rows) for field in rewards)),
            RewardTable(*(take_rows(field, rows) for field in first_rewards)),
            *(take_rows(tensor, rows) for tensor in tensors),
        )


class _Group(NamedTuple):
    """A group on the host: its row in the shard, the length of its longest text, and each text's rewards."""

    row: int
    longest: int
    records: list[Record]

    def has_signal(self) -> bool:
        return len({record["reward"] for record in self.records} - {None}) > 1


@dataclass(frozen=True)
class Sampler:
    """The maker of a stage's rollouts.

    Attributes:
        settings: the number of samples, of replacements and the like.
        policy: how the model samples texts and scores them.
        rewards: the reward functions.
        sample: the pass of `policy.sample`.
        score: the pass of `policy.score`.
        padded_length: the stage's `Stage.padded_length`.
    """

    settings: PolicyGradient
    policy: Policy
    rewards: Rewards
    sample: ForwardPass
    score: ForwardPass
    padded_length: Callable[[int, int], int]

    def roll_out(self, state: TrainState, rng: Tensor, shard: Tree) -> tuple[Rollout, list[Record]]:
        """Returns the rollout of a `shard`, and its groups as they are logged.

        Args:
            state: gives the weights and the step.
            rng: the key of the shard's gradient pass. With it, an encoder's dropout is the same in each pass.
            shard: the examples with their spares.
        """
        settings, device = self.settings, state.device()
        tries = settings.count_tries()
        first_rows = list(range(0, len(shard[FOR_REWARDS]), tries))
        texts, first_groups = self._sample_groups(state, rng, shard, first_rows)

        sampled = list(first_groups)  # `texts` has a row for each of these.
        kept = list(range(len(first_groups)))  # for each place in the batch, an index of `sampled`
        for spare in range(1, tries):
            places = [place for place, index in enumerate(kept) if not sampled[index].has_signal()]
            if not places:
                break
            rows = [first_rows[place] + spare for place in places]
            new_texts, new_groups = self._sample_groups(state, fold_in(rng, "spare", spare), shard, rows)
            texts = SampledTexts(*map(_join_rows, texts, new_texts))
            for place, group in zip(places, new_groups, strict=True):
                kept[place] = len(sampled)
                sampled.append(group)
        groups = [sampled[index] for index in kept]
        if len(sampled) > len(groups):
            texts = SampledTexts(*(take_rows(field, kept) for field in texts))

        longest = max(group.longest for group in groups)
        texts = texts.trim(settings.samples, self.padded_length(longest, self.policy.max_length))
        rollout = Rollout(
            texts,
            rewards=_tabulate_rewards(groups, device),
            first_rewards=_tabulate_rewards(first_groups, device),
            spare=torch.tensor([group.row % tries for group in groups], device=device),
        )
        if settings.updates > 1:
            rollout = rollout._replace(old_nll=self.score(state, rng, texts)[0])
        if settings.kl_weight:
            rollout = rollout._replace(reference_nll=self.score(with_reference_weights(state), rng, texts)[0])
        logged = [
            describe_group(shard[FOR_REWARDS][group.row], group.records[: settings.samples])
            for group in groups
        ]
        return rollout, logged

    def _sample_groups(
        self, state: TrainState, rng: Tensor, shard: Tree, rows: list[int]
    ) -> tuple[SampledTexts, list[_Group]]:
        """Samples and rewards the groups of these rows of a shard."""
        inputs = dict(shard) if len(rows) == len(shard[FOR_REWARDS]) else take_rows(shard, rows)
        examples = inputs.pop(FOR_REWARDS)
        texts = self.sample(state, rng, inputs)
        by_prompt = decode_completions(examples, texts, self.policy.decode)
        with seed_all_generators(fold_in(rng, "rewards"), state.device()):
            records = iter(self.rewards([text for group in by_prompt for text in group], int(state.step)))
        groups = []
        for row, completions in zip(rows, by_prompt, strict=True):
            longest = max(len(completion.tokens) for completion in completions)
            groups.append(_Group(row, longest, [next(records) for _ in completions]))
        return texts, groups


def take_rows(values: Any, rows: list[int]) -> Any:
    """Returns these `rows` of `values`, which is a tensor, a list, a dictionary of such, or None."""
    if values is None:
        return None
    if isinstance(values, dict):
        return {name: take_rows(value, rows) for name, value in values.items()}
    if isinstance(values, Tensor):
        return torch.stack([values[row] for row in rows])
    return [values[row] for row in rows]


def _join_rows(first: Any, second: Any) -> Any:
    """Returns the rows of `first` followed by those of `second`. Both are as for `take_rows`."""
    if first is None:
        return None
    if isinstance(first, dict):
        return {name: _join_rows(value, second[name]) for name, value in first.items()}
    if isinstance(first, Tensor):
        return torch.cat([first, second])
    return [*first, *second]


def decode_completions(
    examples: list[Record], texts: SampledTexts, decode: Callable[[list[int]], str]
) -> list[list[Completion]]:
    """Returns the `texts` of each of the `examples`, as `decode` spells their tokens."""
    lengths = texts.scored.sum(-1)
    by_prompt = zip(examples, texts.tokens.tolist(), lengths.tolist(), texts.finished.tolist(), strict=True)
    groups = []
    for example, prompt_tokens, prompt_lengths, prompt_finished in by_prompt:
        completions = []
        for tokens, length, finished in zip(prompt_tokens, prompt_lengths, prompt_finished, strict=True):
            completions.append(Completion(example, decode(tokens[:length]), tokens[:length], finished))
        groups.append(completions)
    return groups


def _tabulate_rewards(groups: list[_Group], device: torch.device) -> RewardTable:
    rows = [[record["reward"], *record["rewards"].values()] for group in groups for record in group.records]
    values = torch.tensor([[x or 0.0 for x in row] for row in rows], dtype=torch.float64, device=device)
    is_known = torch.tensor([[x is not None for x in row] for row in rows], device=device)
    return RewardTable(values.unflatten(0, (len(groups), -1)), is_known.unflatten(0, (len(groups), -1)))


def describe_group(example: Record, records: list[Record]) -> Record:
    """Returns an `example`'s prompt with the `records` of its samples, as they are logged."""
    return {"example": example["name"], "prompt": _last_turn_text(example["prompt"]), "completions": records}


def _last_turn_text(prompt: str | list[Record]) -> str:
    """Returns a plain prompt itself, or the text of a conversation's last turn."""
    content = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)
