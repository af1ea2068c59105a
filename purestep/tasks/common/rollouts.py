"""A policy-gradient step in two passes: sample and reward each shard, then differentiate the fixed samples.

Reward functions are users' Python code. Here they run outside of `torch.func`, autocast and CUDA graphs.

Shapes: B prompts, K samples for each (and then perhaps a greedy text), T tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.batch_splitting import split_batch
from purestep.core.functional import make_functional, use_mode
from purestep.core.keys import fold_in, seed_all_generators
from purestep.core.losses import Loss, Mean
from purestep.core.shards import Sharded, local_shards
from purestep.core.state import TrainState
from purestep.core.step import SAMPLES, Metrics, TrainStep, choose_step
from purestep.core.trees import Params, Tree, clone
from purestep.tasks.common.policy_gradient import PolicyGradient, RewardedSamples
from purestep.tasks.common.reward_calls import Completion
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.interface import Record, Setup, Training

# A batch's entry for the reward functions: each prompt's `Rewards.describe_example`.
FOR_REWARDS = "for_rewards"


class SampledTexts(NamedTuple):
    """The texts that a policy has sampled for a shard.

    Attributes:
        inputs: what `Policy.score` needs of the shard. It may hold work that sampling has already done,
            such as encoded images.
        tokens: int64 [B, K, T].
        scored: bool [B, K, T], True up to and with the end token.
        finished: bool [B, K], whether a text has ended before the length limit.
    """

    inputs: Tree
    tokens: Tensor
    scored: Tensor
    finished: Tensor

    def trim(self, samples: int, length: int) -> "SampledTexts":
        """Returns each prompt's first `samples` texts, without a greedy one, and cut to `length` tokens."""
        return SampledTexts(
            self.inputs,
            self.tokens[:, :samples, :length].contiguous(),
            self.scored[:, :samples, :length].contiguous(),
            self.finished[:, :samples].contiguous(),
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
    """

    sample: Callable[[Any, Tree], SampledTexts]
    score: Callable[[Any, SampledTexts], tuple[Tensor, Tensor | None]]
    decode: Callable[[list[int]], str]
    max_length: int


# What the first pass gives the second for a shard. The last item has each reward function's mean.
_Rollout = tuple[SampledTexts, RewardedSamples, dict[str, Mean]]


def make_two_pass_training(
    setup: Setup,
    model: nn.Module,
    settings: PolicyGradient,
    policy: Policy,
    rewards: Rewards,
    make_training: Callable[[TrainStep], Training],
) -> Training:
    """Returns a training whose step samples texts, rewards them on the host, and then learns from them.

    With a KL penalty, `state.extras["reference"]` holds a copy of the stage's first weights.

    Args:
        setup: what the driver gives the task.
        model: the module that `policy` takes.
        settings: the number of samples, the estimator and the like.
        policy: how the model samples texts and scores them.
        rewards: the reward functions.
        make_training: puts the task's first state and batches around the step that it is given. Each shard
            of a batch must have the entry FOR_REWARDS.
    """
    sample = make_functional(model, policy.sample, setup.stage.precision)
    score = make_functional(model, policy.score, setup.stage.precision)
    shard_indices = local_shards(setup.shards, setup.reduce.rank, setup.reduce.processes)
    samples = settings.samples

    def loss(model: nn.Module, rollout: _Rollout) -> Loss:
        texts, rewarded_samples, reward_means = rollout
        nll, entropy = policy.score(model, texts)
        result = settings.policy_loss(nll, rewarded_samples, policy.max_length, entropy)
        return result._replace(metrics={**result.metrics, **reward_means})

    update = setup.make_train_step(model, loss, loss_per_shard=True)  # Its shards hold what was sampled.

    def roll_out(state: TrainState, shard_index: int, shard: Tree) -> tuple[_Rollout, list[Record]]:
        """Returns a shard's input for the second pass, and its texts for the log."""
        # With the key of the gradient pass, an encoder's dropout is the same in all passes.
        rng = fold_in(state.rng, int(state.step), shard_index)
        device = state.device()

        def run(function: Callable[..., Any], params: Params, buffers: Params, inputs: Tree) -> Any:
            with torch.no_grad(), use_mode(model, True, state.frozen), seed_all_generators(rng, device):
                return function({**params, **state.frozen, **clone(buffers)}, inputs)

        examples = shard[FOR_REWARDS]
        inputs = {name: value for name, value in shard.items() if name != FOR_REWARDS}
        texts = run(sample, state.params, state.buffers, inputs)
        completions = _decode_completions(examples, texts, policy.decode)
        with seed_all_generators(fold_in(rng, "rewards"), device):
            records = rewards(completions, int(state.step))

        longest = max(len(completion.tokens) for completion in completions)
        texts = texts.trim(samples, setup.stage.padded_length(longest, policy.max_length))
        reference_nll = None
        if settings.kl_weight:
            reference = state.extras["reference"]
            reference_nll, _ = run(score, reference["params"], reference["buffers"], texts)

        reward_means = {}
        for name in rewards.functions:
            values = [record["rewards"][name] for record in records]
            table, is_known = _tabulate_rewards(values, len(examples), device)
            reward_means[f"reward/{name}"] = Mean(table[:, :samples].sum(), is_known[:, :samples].sum())
        table, is_known = _tabulate_rewards([record["reward"] for record in records], len(examples), device)
        rewarded_samples = RewardedSamples(texts.scored, texts.finished, table, is_known, reference_nll)
        return (texts, rewarded_samples, reward_means), _group_by_prompt(examples, records, samples)

    def step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
        rollouts = []
        logged_groups = []
        for shard_index, shard in zip(
            shard_indices, split_batch(batch, shard_indices, setup.shards), strict=True
        ):
            rollout, groups = roll_out(state, shard_index, shard)
            rollouts.append(rollout)
            logged_groups += groups
        take_step = choose_step(update, donate=donate)
        state, metrics = take_step(state, Sharded(rollouts))
        return state, metrics | {SAMPLES: logged_groups}

    training = make_training(TrainStep(step, is_checked=True))  # A reward needn't repeat.
    if not settings.kl_weight:
        return training

    def init_with_reference() -> TrainState:
        state = training.init()
        reference = clone({"params": state.params, "buffers": state.buffers})
        return state.replace(extras=(state.extras or {}) | {"reference": reference})

    return replace(training, init=init_with_reference)


def _decode_completions(
    examples: list[Record], texts: SampledTexts, decode: Callable[[list[int]], str]
) -> list[Completion]:
    """Returns each prompt's K completions, one prompt after another."""
    lengths = texts.scored.sum(-1)
    by_prompt = zip(examples, texts.tokens.tolist(), lengths.tolist(), texts.finished.tolist(), strict=True)
    completions = []
    for example, prompt_tokens, prompt_lengths, prompt_finished in by_prompt:
        for tokens, length, finished in zip(prompt_tokens, prompt_lengths, prompt_finished, strict=True):
            completions.append(Completion(example, decode(tokens[:length]), tokens[:length], finished))
    return completions


def _tabulate_rewards(
    rewards: list[float | None], prompt_count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the rewards as float32 [B, K] with 0 for None, and bool [B, K] that is False for None."""
    table = torch.tensor([reward or 0.0 for reward in rewards], device=device)
    is_known = torch.tensor([reward is not None for reward in rewards], device=device)
    return table.view(prompt_count, -1), is_known.view(prompt_count, -1)


def _group_by_prompt(examples: list[Record], records: list[Record], samples: int) -> list[Record]:
    """Returns each prompt with the records of its samples, as they are logged. A greedy text is left out."""
    texts_per_prompt = len(records) // len(examples)
    groups = []
    for index, example in enumerate(examples):
        first = index * texts_per_prompt
        groups.append(
            {
                "example": example["name"],
                "prompt": _last_turn_text(example["prompt"]),
                "completions": records[first : first + samples],
            }
        )
    return groups


def _last_turn_text(prompt: str | list[Record]) -> str:
    """Returns a plain prompt itself, or the text of a conversation's last turn."""
    content = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)
