"""A policy-gradient step in two passes: sample and reward each shard, then differentiate the fixed samples.

Reward functions are users' Python code. Here they run outside of `torch.func`, autocast and CUDA graphs.
`rollouts.py` has the first pass, and `rounds.py` what takes its place in further updates from its samples.

Shapes: B prompts, K samples for each, T tokens.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from purestep.core.foreach_kernels import host_can_read
from purestep.core.gradient_shares import Share, measure_row_shares
from purestep.core.keys import fold_in
from purestep.core.losses import Loss, Mean
from purestep.core.piecewise import add_up_piecewise, can_differentiate_early
from purestep.core.shards import Sharded, shard_rows
from purestep.core.state import TRANSIENT, TrainState
from purestep.core.step import SAMPLES, Metrics, TrainStep, choose_step
from purestep.core.trees import Tree
from purestep.tasks.common.policy_gradient import PolicyGradient, RewardedSamples, measure_rewards
from purestep.tasks.common.rollouts import Policy, Rollout, Sampler
from purestep.tasks.common.rounds import list_keys, make_empty_round, pack_rollout, unpack_rollout
from purestep.tasks.common.two_passes import (
    ForwardPass,
    add_extras,
    copy_as_reference,
    enumerate_shards,
    gather_rows,
    keep_as_transient,
)
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.interface import Record, Setup, Training

_TOKENS_IN_A_PIECE = 512  # With so many rows, a CPU's matrix products reach their full speed.


def make_two_pass_training(
    setup: Setup,
    model: nn.Module,
    settings: PolicyGradient,
    policy: Policy,
    rewards: Rewards,
    make_training: Callable[[TrainStep], Training],
) -> Training:
    """Returns a training whose step samples texts, rewards them on the host, and then learns from them.

    With a KL penalty, the state's extras hold a copy of the stage's first weights. With several updates they
    hold the round's samples.

    Args:
        setup: what the driver gives the task.
        model: the module that `policy` takes.
        settings: the number of samples, the estimator and the like.
        policy: how the model samples texts and scores them.
        rewards: the reward functions.
        make_training: puts the task's first state and batches around the step that it is given. Each shard
            of a batch has the examples of `sample_prompts`, with the entries "example" and FOR_REWARDS.
    """
    sample, score = ForwardPass.of(setup, model, policy.sample), ForwardPass.of(setup, model, policy.score)
    sampler = Sampler(settings, policy, rewards, sample, score, setup.stage.padded_length)
    # Its shards hold what was sampled, so no check could join two of them.
    update = setup.make_train_step(model, partial(_compute_loss_in_pieces, sampler), loss_per_shard=True)

    def roll_out(state: TrainState, batch: Tree) -> tuple[list[Rollout], list[Record]]:
        """Returns each shard's input for the second pass, and all their groups for the log."""
        rollouts, groups = [], []
        for index, shard in enumerate_shards(setup, batch):
            rollout, shard_groups = _recall_or_sample(setup, sampler, state, index, shard)
            rollouts.append(rollout)
            groups += shard_groups
        return rollouts, groups

    def step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
        steps_taken = int(state.step)
        rollouts, groups = roll_out(state, batch)
        state, metrics = choose_step(update, donate=donate)(state, Sharded(rollouts))
        if settings.updates > 1:
            rows_by_shard = {
                index: pack_rollout(rollout, list_keys(sampler, steps_taken, shard), policy.max_length)
                for (index, shard), rollout in zip(enumerate_shards(setup, batch), rollouts, strict=True)
            }
            state = keep_as_transient(state, metrics, gather_rows(setup, rows_by_shard))
        return state, metrics | {SAMPLES: groups}

    def measure_shares(state: TrainState, batch: Tree) -> list[Record]:
        rollouts, groups = roll_out(state, batch)
        examples = [index for rollout in rollouts for index in rollout.texts.inputs["example"].tolist()]
        shares = measure_row_shares(update, state, Sharded(rollouts), partial(_compute_loss, sampler))
        return label_text_shares(examples, groups, shares)

    training = make_training(TrainStep(step, is_checked=True))  # A reward needn't repeat.
    if settings.kl_weight:
        training = add_extras(training, copy_as_reference)
    if settings.updates > 1:
        training = add_extras(
            training,
            lambda state: {TRANSIENT: make_empty_round(sampler, setup.stage.batch_size, state.device())},
        )
    return replace(training, shares=measure_shares)


def _recall_or_sample(
    setup: Setup, sampler: Sampler, state: TrainState, index: int, shard: Tree
) -> tuple[Rollout, list[Record]]:
    """Returns the shard's rollout: the one in the state if that is of this round, or else a new one."""
    if sampler.settings.updates > 1:
        rows = shard_rows(setup.stage.batch_size, index, setup.shards)
        stored = {name: tensor[rows.start : rows.stop] for name, tensor in state.extras[TRANSIENT].items()}
        if stored["keys"].tolist() == list_keys(sampler, int(state.step), shard):
            return unpack_rollout(sampler, stored, shard)
    return sampler.roll_out(state, fold_in(state.rng, int(state.step), index), shard)


def _compute_loss_in_pieces(sampler: Sampler, model: nn.Module, rollout: Rollout) -> Loss:
    """Returns a shard's loss. A CPU differentiates a few prompts at a time, which saves memory at no cost."""
    scored = rollout.texts.scored
    pieces: list[list[int]] = [[]]
    if (
        sampler.policy.scores_prompts_apart
        and host_can_read(scored)
        and can_differentiate_early(scored.device)
    ):
        tokens_in_piece = 0
        for row, tokens in enumerate(scored.sum((1, 2)).tolist()):
            if tokens_in_piece >= _TOKENS_IN_A_PIECE:
                pieces.append([])
                tokens_in_piece = 0
            pieces[-1].append(row)
            tokens_in_piece += tokens
    if len(pieces) == 1:
        return _compute_loss(sampler, model, rollout)[0]
    return add_up_piecewise(
        model, (_compute_loss(sampler, model, rollout.take_prompts(rows))[0] for rows in pieces)
    )


def _compute_loss(sampler: Sampler, model: nn.Module, rollout: Rollout) -> tuple[Loss, Tensor]:
    """Returns a shard's loss, and the -ln p(token), float32 [B, K, T], that all of its gradient passes."""
    settings, texts = sampler.settings, rollout.texts
    nll, entropy = sampler.policy.score(model, texts)
    totals, is_known = rollout.rewards.values[..., 0].float(), rollout.rewards.is_known[..., 0]
    samples = RewardedSamples(
        texts.scored, texts.finished, totals, is_known, rollout.reference_nll, rollout.old_nll
    )
    loss = settings.policy_loss(nll, samples, sampler.policy.max_length, entropy)

    # The rewards of the groups that replacement has kept would say little about the model.
    values = rollout.first_rewards.values[:, : settings.samples].float()
    is_known = rollout.first_rewards.is_known[:, : settings.samples]
    metrics = {**loss.metrics, **measure_rewards(values[..., 0], is_known[..., 0])}
    for column, name in enumerate(sampler.rewards.functions, 1):
        metrics[f"reward/{name}"] = Mean(values[..., column].sum(), is_known[..., column].sum())
    if settings.count_replacements():
        metrics["replaced"] = Mean((rollout.spare > 0).sum(), len(rollout.spare))
    if texts.sampler_nll is None:  # Every shard must have the same metrics.
        metrics["sampler_gap"] = Mean(nll.new_zeros(()), 0)
    else:
        metrics["sampler_gap"] = Mean((nll.detach() - texts.sampler_nll).abs().sum(), texts.scored.sum())
    return loss._replace(metrics=metrics), nll


def label_text_shares(examples: list[int], groups: list[Record], shares: Iterable[Share]) -> list[Record]:
    """Returns `Training.shares` for a policy gradient.

    Args:
        examples: the index of each group's example.
        groups: the groups as they are logged.
        shares: one for each text of each group, in order.
    """
    texts = [
        {"example": example, "text": completion["text"], "reward": completion["reward"]}
        for example, group in zip(examples, groups, strict=True)
        for completion in group["completions"]
    ]
    return [text | share._asdict() for text, share in zip(texts, shares, strict=True)]
