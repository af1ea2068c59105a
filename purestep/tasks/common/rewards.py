"""Moved."""

from purestep.tasks.common.reward_calls import Completion as Completion  # SHIM
from purestep.tasks.common.reward_scores import add_reward_scores, mean_rewards
from purestep.tasks.common.weighted_rewards import Rewards as Rewards  # SHIM

with_reward_scores = add_reward_scores  # SHIM
_mean_rewards = mean_rewards  # SHIM
