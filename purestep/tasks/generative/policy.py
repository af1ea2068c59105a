"""Tunes a pretrained model by the policy gradient of rewards."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from purestep.base.errors import require
from purestep.core.functional import mode
from purestep.models.pretrained.answering import Answers, log_probabilities, sample
from purestep.models.pretrained.chat import user_turn
from purestep.tasks.common.policy_gradient import PolicyGradient
from purestep.tasks.common.rewards import Completion, Rewards, with_reward_scores
from purestep.tasks.common.rollouts import FOR_REWARDS, Drawn, Policy, with_rollouts
from purestep.tasks.generative.settings import Batch, Examples, prompts_of
from purestep.tasks.generative.task import VlmTask
from purestep.tasks.interface import Evaluation, Record, Scores, Setup, Training


@dataclass(frozen=True)
class VlmPolicyGradient(PolicyGradient, VlmTask):
    """Reinforcement learning for a pretrained model: GRPO, Dr. GRPO, DAPO, RLOO or SCST, for any `rewards`.

    The how-to guide on rewards explains the fields. The mean validation reward picks the best checkpoint.
    """

    estimator: str = "grpo"

    def default_metric(self, scores: Scores) -> str:
        return "reward"

    def policy(self, setup: Setup, model: Any) -> Policy:
        """Dropout is off, so that the distribution that is differentiated is the one that was sampled."""
        chat, length = self.vlm.chat(setup, model), self.vlm.max_new_tokens
        trains_tower = bool(self.trained_in_tower(setup, model))

        def draw(model: Any, batch: Batch) -> Drawn:
            with mode(model, training=False):
                prompts = prompts_of(model, batch)
                shape = (len(prompts.tokens), self.samples + self.greedy(), length)
                noise = torch.rand(shape, device=prompts.tokens.device)
                tokens, scored = sample(model, prompts, chat.ends, noise, self.temperature, self.greedy())
            finished = (torch.stack([tokens == end for end in chat.ends]).any(0) & scored).any(-1)
            return Drawn(batch if trains_tower else prompts._asdict(), tokens, scored, finished)

        def score(model: Any, drawn: Drawn) -> tuple[Tensor, Tensor | None]:
            with mode(model, training=False):
                prompts, answers = prompts_of(model, drawn.inputs), Answers(drawn.tokens, drawn.scored)
                log_probs, entropy = log_probabilities(model, prompts, answers, self.temperature, True)
            return -log_probs, entropy

        return Policy(draw, score, chat.decode, length)

    def _rewards(self, setup: Setup) -> Rewards:
        require(self.rewards, "Bind VlmPolicyGradient.rewards to a list of functions, such as [@cider_d].")
        return Rewards.of(self.rewards, self.reward_weights, setup, self.vlm.splits(setup).train)

    def _example(self, rewards: Rewards, split: str, examples: Examples, index: int) -> Record:
        prompt, image = user_turn(examples.prompt(index), self.vlm.system), examples.image(index)
        return rewards.example(
            split, examples.split, image, prompt, examples.references(index), examples.columns(index)
        )

    def training(self, setup: Setup, model: Any) -> Training:
        examples, rewards = Examples(self.vlm, self.vlm.splits(setup).train()), self._rewards(setup)
        example = partial(self._example, rewards, "train", examples)
        example(0)  # A reward that can't be called shouldn't wait for this stage's turn.
        load = self.prompt_loader(setup, model, "train")

        def batch(step: int, shard: int) -> Batch:
            indices = [visit.example for visit in setup.sample_examples(step, shard, len(examples))]
            return load(indices) | {FOR_REWARDS: list(map(example, indices))}

        training = partial(self.usual_training, setup, model, batch)
        return with_rollouts(setup, model, self, self.policy(setup, model), rewards, training)

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        evaluation, data = super().evaluation(setup, model, split), self.vlm.splits(setup).split(split)
        if not (evaluation and data):
            return None
        rewards, examples, ends = (
            self._rewards(setup),
            Examples(self.vlm, data),
            self.vlm.chat(setup, model).ends,
        )

        def completion(index: int, record: Record) -> Completion:
            example, tokens = self._example(rewards, split, examples, index), record["_tokens"]
            return Completion(example, record["_text"], tokens, tokens[-1] in ends)

        return with_reward_scores(evaluation, rewards, completion)
