"""A policy-gradient step in two passes: sample and reward each shard, then differentiate the fixed samples.

Reward functions are users' Python code. Here they run outside of `torch.func`, autocast and CUDA graphs.

Shapes: B prompts, K samples for each (and then perhaps a greedy text), T tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.cutting import cut
from purestep.core.functional import functional, mode
from purestep.core.keys import fold_in, seeded_with_python_and_numpy
from purestep.core.losses import Loss, Mean
from purestep.core.shards import Sharded, local_shards
from purestep.core.state import TrainState
from purestep.core.step import SAMPLES, Metrics, TrainStep
from purestep.core.trees import Params, Tree, clone
from purestep.tasks.common.policy_gradient import Group, PolicyGradient
from purestep.tasks.common.rewards import Completion, Rewards
from purestep.tasks.interface import Record, Setup, Training

# A batch's entry for the reward functions: each prompt's `Rewards.example`.
FOR_REWARDS = "for_rewards"


class Drawn(NamedTuple):
    inputs: (
        Tree  # the shard, in which work that the next pass can reuse may have taken the place of its input
    )
    tokens: Tensor  # int64 [B, K, T]
    scored: Tensor  # bool [B, K, T]: True up to and with the end token
    finished: Tensor  # bool [B, K]


@dataclass(frozen=True)
class Policy:
    """What differs between models. Both functions take the model first.

    `score(model, drawn)` gives each token's negative log-likelihood, and perhaps each position's entropy.
    """

    sample: Callable[[Any, Tree], Drawn]
    score: Callable[[Any, Drawn], tuple[Tensor, Tensor | None]]
    decode: Callable[[list[int]], str]
    max_length: int


def with_rollouts(
    setup: Setup,
    model: nn.Module,
    settings: PolicyGradient,
    policy: Policy,
    rewards: Rewards,
    training: Callable[[TrainStep], Training],
) -> Training:
    """`training` gives the task's first state and batches, around the step that it is given."""
    precision, samples = setup.stage.precision, settings.samples
    sample, score = (functional(model, function, precision) for function in (policy.sample, policy.score))
    local = local_shards(setup.shards, setup.reduce.rank, setup.reduce.processes)

    def loss(model: nn.Module, shard: tuple[Drawn, Group, dict[str, Mean]]) -> Loss:
        drawn, group, means = shard
        nll, entropy = policy.score(model, drawn)
        result = settings.policy_loss(nll, group, policy.max_length, entropy)
        return result._replace(metrics={**result.metrics, **means})

    update = setup.make_train_step(model, loss, loss_per_shard=True)  # Its shards hold what was sampled.

    def rollout(state: TrainState, index: int, shard: Tree) -> tuple[Tree, list[Record]]:
        # With the key of the gradient pass, an encoder's dropout is the same in all passes.
        rng, device = fold_in(state.rng, int(state.step), index), state.device()

        def run(function: Callable[..., Any], params: Params, buffers: Params, inputs: Tree) -> Any:
            with torch.no_grad(), mode(model, True, state.frozen), seeded_with_python_and_numpy(rng, device):
                return function({**params, **state.frozen, **clone(buffers)}, inputs)

        examples, inputs = shard[FOR_REWARDS], {name: x for name, x in shard.items() if name != FOR_REWARDS}
        drawn = run(sample, state.params, state.buffers, inputs)
        completions = _completions(examples, drawn, policy.decode)
        with seeded_with_python_and_numpy(fold_in(rng, "rewards"), device):
            records = rewards(completions, int(state.step))

        longest = max(len(each.tokens) for each in completions)
        length = setup.stage.padded_length(longest, policy.max_length)
        tokens, scored = (x[:, :samples, :length].contiguous() for x in (drawn.tokens, drawn.scored))
        drawn = Drawn(drawn.inputs, tokens, scored, drawn.finished[:, :samples].contiguous())
        reference = None
        if settings.kl_weight:
            first = state.extras["reference"]
            reference, _ = run(score, first["params"], first["buffers"], drawn)

        def table(values: list[float | None]) -> tuple[Tensor, Tensor]:
            columns = ([value or 0.0 for value in values], [value is not None for value in values])
            filled, known = (torch.tensor(x, device=device).view(len(examples), -1) for x in columns)
            return filled, known

        means = {
            f"reward/{name}": Mean(
                *(x[:, :samples].sum() for x in table([r["rewards"][name] for r in records]))
            )
            for name in rewards.functions
        }
        group = Group(scored, drawn.finished, *table([record["reward"] for record in records]), reference)
        return (drawn, group, means), _groups(examples, records, samples)

    def step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
        parts = cut(batch, local, setup.shards)
        shards, groups = zip(*(rollout(state, *each) for each in zip(local, parts, strict=True)), strict=True)
        state, metrics = (update.donating if donate else update)(state, Sharded(list(shards)))
        return state, metrics | {SAMPLES: [group for own in groups for group in own]}

    usual = training(TrainStep(step, is_checked=True))  # A reward needn't repeat.

    def init() -> TrainState:
        state = usual.init()
        first = clone({"params": state.params, "buffers": state.buffers})
        return state.replace(extras=(state.extras or {}) | {"reference": first})

    return replace(usual, init=init) if settings.kl_weight else usual


def _completions(
    examples: list[Record], drawn: Drawn, decode: Callable[[list[int]], str]
) -> list[Completion]:
    """Each prompt's K completions, one after another."""
    columns = (x.tolist() for x in (drawn.tokens, drawn.scored.sum(-1), drawn.finished))
    return [
        Completion(example, decode(ids[:length]), ids[:length], has_ended)
        for example, *group in zip(examples, *columns, strict=True)
        for ids, length, has_ended in zip(*group, strict=True)
    ]


def _groups(examples: list[Record], records: list[Record], samples: int) -> list[Record]:
    size = len(records) // len(examples)
    return [
        {
            "example": example["name"],
            "prompt": _last_text(example["prompt"]),
            "completions": records[index * size :][:samples],
        }
        for index, example in enumerate(examples)
    ]


def _last_text(prompt: str | list[Record]) -> str:
    content = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
