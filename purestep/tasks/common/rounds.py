"""Keeps a round of samples in the state, so that a run can stop between the updates that learn from it.

A *round* is `PolicyGradient.updates` steps in a row. They have the same batch, and only the first samples.

Shapes: B prompts, K samples for each, T tokens, C candidates for a token, F reward functions.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F

from purestep.core.keys import derive_seed
from purestep.core.trees import Params, Tree
from purestep.data.order import Visit
from purestep.tasks.common.policy_gradient import PolicyGradient
from purestep.tasks.common.rollouts import (
    FOR_REWARDS,
    RewardTable,
    Rollout,
    SampledTexts,
    Sampler,
    decode_completions,
    describe_group,
    take_rows,
)
from purestep.tasks.interface import Record, Setup

_NO_KEY = -1


def sample_prompts(setup: Setup, settings: PolicyGradient, step: int, shard: int, size: int) -> list[Visit]:
    """Returns the examples of one shard of a policy gradient, each followed by its spares.

    Args:
        setup: what the driver gives the task.
        settings: has the number of updates and of replacements.
        step: the step, counted from 0. All steps of a round get the same examples.
        shard: the shard's index.
        size: the number of examples in the data set.
    """
    internals = replace(setup.internals, position_offset=setup.internals.position_offset // settings.updates)
    draw = replace(setup, internals=internals).draw(step // settings.updates, shard)
    # Spares go through epochs of their own, so that one which isn't needed isn't lost from the usual epoch.
    draws = [draw]
    for spare in range(1, settings.count_tries()):
        draws.append(draw._replace(seed=derive_seed(draw.seed, "spare", spare)))
    by_place = zip(*(draw.visits(size) for draw in draws), strict=True)
    return [visit for visits in by_place for visit in visits]


def make_empty_round(sampler: Sampler, batch_size: int, device: torch.device) -> Params:
    """Returns the tensors of a round that no step will take for its own.

    Args:
        sampler: the stage's, whose settings give the shapes.
        batch_size: B.
        device: where the state lies.
    """
    settings, policy = sampler.settings, sampler.policy
    per_token = (batch_size, settings.samples, policy.max_length)
    per_reward = (batch_size, settings.samples, 1 + len(sampler.rewards.functions))
    layout = {
        "spare": ((batch_size,), torch.int64),
        "tokens": (per_token, torch.int64),
        "scored": (per_token, torch.bool),
        "finished": (per_token[:2], torch.bool),
        "old_nll": (per_token, torch.float32),
        "rewards": (per_reward, torch.float64),
        "rewarded": (per_reward, torch.bool),
        "first_rewards": (per_reward, torch.float64),
        "first_rewarded": (per_reward, torch.bool),
    }
    if settings.kl_weight:
        layout["reference_nll"] = (per_token, torch.float32)
    if policy.candidates:
        layout["candidates"] = ((*per_token, policy.candidates), torch.int32)
    zeros = {name: torch.zeros(shape, dtype=dtype, device=device) for name, (shape, dtype) in layout.items()}
    return zeros | {"keys": torch.full((batch_size,), _NO_KEY, device=device)}


def list_keys(sampler: Sampler, step: int, shard: Tree) -> list[int]:
    """Returns a number for each prompt of a `shard`, which stands for it and for the round of this `step`.

    By these a step knows its own samples, also in a fork with other data, or whose `sampler` has another
    distribution or other rewards.
    """
    settings = sampler.settings
    recipe = [settings.get_sampling(), sampler.rewards.formula()]
    tries = settings.count_tries()
    texts = [ascii([x["name"], x["prompt"], x["columns"]]) for x in shard[FOR_REWARDS]]
    first_step = step - step % settings.updates
    return [
        derive_seed(first_step, ascii(recipe), *texts[row : row + tries])
        for row in range(0, len(texts), tries)
    ]


def pack_rollout(rollout: Rollout, keys: list[int], max_length: int) -> Params:
    """Returns a shard's rows of the round, from its `rollout` and `keys`, padded to `max_length` tokens."""
    texts = rollout.texts
    padding = max_length - texts.tokens.shape[2]
    per_token = {
        "tokens": texts.tokens,
        "scored": texts.scored,
        "old_nll": rollout.old_nll,
        "reference_nll": rollout.reference_nll,
    }
    tensors = {name: F.pad(tensor, (0, padding)) for name, tensor in per_token.items() if tensor is not None}
    if texts.candidates is not None:
        tensors["candidates"] = F.pad(texts.candidates.int(), (0, 0, 0, padding))
    return tensors | {
        "keys": torch.tensor(keys, device=texts.tokens.device),
        "spare": rollout.spare,
        "finished": texts.finished,
        "rewards": rollout.rewards.values,
        "rewarded": rollout.rewards.is_known,
        "first_rewards": rollout.first_rewards.values,
        "first_rewarded": rollout.first_rewards.is_known,
    }


def unpack_rollout(sampler: Sampler, stored: Params, shard: Tree) -> tuple[Rollout, list[Record]]:
    """Returns what `sampler.roll_out` has for the `shard`, from the shard's `stored` rows of the round.

    Only what the reward functions have logged, and the sampler's own probabilities, are missing.
    """
    tries = sampler.settings.count_tries()
    inputs = take_rows(shard, [place * tries + spare for place, spare in enumerate(stored["spare"].tolist())])
    examples = inputs.pop(FOR_REWARDS)
    length = sampler.padded_length(int(stored["scored"].sum(-1).max()), sampler.policy.max_length)
    candidates = stored["candidates"].long() if "candidates" in stored else None
    texts = SampledTexts(inputs, stored["tokens"], stored["scored"], stored["finished"], candidates)
    rollout = Rollout(
        texts.trim(sampler.settings.samples, length),
        RewardTable(stored["rewards"], stored["rewarded"]),
        RewardTable(stored["first_rewards"], stored["first_rewarded"]),
        stored["spare"],
        stored["old_nll"][..., :length],
        stored["reference_nll"][..., :length] if "reference_nll" in stored else None,
    )
    return rollout, _describe_groups(sampler, rollout, examples)


def _describe_groups(sampler: Sampler, rollout: Rollout, examples: list[Record]) -> list[Record]:
    values, is_known = rollout.rewards.values.tolist(), rollout.rewards.is_known.tolist()
    groups = []
    for row, completions in enumerate(decode_completions(examples, rollout.texts, sampler.policy.decode)):
        records = []
        for column, completion in enumerate(completions):
            pairs = zip(values[row][column], is_known[row][column], strict=True)
            total, *of_functions = (value if has_value else None for value, has_value in pairs)
            rewards = dict(zip(sampler.rewards.functions, of_functions, strict=True))
            records.append({"text": completion.text, "reward": total, "rewards": rewards})
        groups.append(describe_group(examples[row], records))
    return groups
