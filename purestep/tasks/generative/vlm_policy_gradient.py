"""Tunes a pretrained model by the policy gradient of rewards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from purestep.core.functional import mode
from purestep.models.pretrained.answering import encode_images, is_among, log_probabilities, sample
from purestep.models.pretrained.prompts import Answers, Prompt
from purestep.tasks.common.policy_gradient import PolicyGradient
from purestep.tasks.common.rewards import Completion, Rewards, with_reward_scores
from purestep.tasks.common.rollouts import FOR_REWARDS, Drawn, Policy, with_rollouts
from purestep.tasks.generative.examples import Example
from purestep.tasks.generative.scorer import Batch
from purestep.tasks.generative.vlm_task import VlmTask
from purestep.tasks.interface import Evaluation, Record, Scores, Setup, Training
from purestep.utils.errors import require


@dataclass(frozen=True)
class VlmPolicyGradient(PolicyGradient, VlmTask):
    """Reinforcement learning for a pretrained model: GRPO, Dr. GRPO, DAPO, RLOO or SCST, for any `rewards`.

    The how-to guide on rewards explains the fields. The mean validation reward picks the best checkpoint.
    """

    estimator: str = "grpo"

    def default_metric(self, scores: Scores) -> str:
        return "reward"

    def fewest_new_tokens(self) -> int:
        """A conversation's reference may be only the result of a long answer, or there may be none."""
        return 256 if self.vlm.kind == "conversations" else super().fewest_new_tokens()

    def policy(self, setup: Setup, model: Any) -> Policy:
        """Dropout is off, so that the distribution that is differentiated is the one that was sampled."""
        chat, paths, length = self.vlm.chat(setup), self.vlm.fast_paths(setup), self.new_tokens(setup)
        trains_tower, graphs = bool(self.trained_in_tower(setup, model)), self.decoding_graphs(setup)

        def draw(model: Any, batch: Batch) -> Drawn:
            with mode(model, training=False):
                prompts = encode_images(model, paths, batch["prompts"])
                shape = (len(prompts), self.samples + self.greedy(), length)
                noise = torch.rand(shape, device=batch["example"].device)
                # `forward` can't read an image's token without an image, so that ends a text as unfinished.
                stops = [*chat.ends, *chat.media]
                tokens, scored = sample(
                    model, paths, prompts, stops, noise, self.temperature, self.greedy(), graphs
                )
            finished = (is_among(tokens, chat.ends) & scored).any(-1)
            return Drawn(batch["prompts"] if trains_tower else prompts, tokens, scored, finished)

        def score(model: Any, drawn: Drawn) -> tuple[Tensor, Tensor | None]:
            answers = Answers(drawn.tokens, drawn.scored)
            with mode(model, training=False):
                log_probs = log_probabilities(model, paths, drawn.inputs, answers, self.temperature, True)
            return -log_probs.answers, log_probs.entropy

        return Policy(draw, score, chat.decode, length)

    def _rewards(self, setup: Setup) -> Rewards:
        require(
            self.rewards,
            "Bind VlmPolicyGradient.rewards to a list of functions, such as [@cider_d]. If purestep.tune "
            "started this run, call that again.",
        )
        return Rewards.of(self.rewards, self.reward_weights, setup, self.vlm.splits(setup).train)

    def _for_rewards(self, setup: Setup, rewards: Rewards, split: str) -> Callable[[int], Record]:
        examples, chat = self.vlm.examples(setup, split), self.vlm.chat(setup)
        assert examples is not None
        is_text_only = not examples.split.image_names

        def describe(index: int) -> Record:
            example, entry = examples[index], examples.entry(index)
            columns, turns = examples.columns(index), example.conversation.unanswered().turns
            # As in TRL, a prompt that is stored as a plain text gives the functions plain texts.
            is_plain = is_text_only and columns.get("prompt") == columns["question"]
            prompt = example.question() if is_plain else chat.template.messages(turns)
            return rewards.example(split, examples.split, entry, prompt, example.references, columns)

        return describe

    def training(self, setup: Setup, model: Any) -> Training:
        examples, rewards = self.vlm.training_examples(setup), self._rewards(setup)
        for_rewards = self._for_rewards(setup, rewards, "train")
        for_rewards(0)  # A reward that can't be called shouldn't wait for this stage's turn.
        encode, limit = self.encoder(setup, model, "train"), self.vlm.limit(setup)

        def ask(example: Example) -> Prompt:
            turns = [turn | {"loss": False} for turn in example.conversation.unanswered().turns]
            return limit.apply(example, encode(example, example.conversation._replace(turns=turns)), [])[0]

        def batch(step: int, shard: int) -> Batch:
            indices = [visit.example for visit in setup.sample_examples(step, shard, len(examples))]
            return {
                "example": torch.tensor(indices),
                "prompts": [ask(examples[index]) for index in indices],
                FOR_REWARDS: list(map(for_rewards, indices)),
            }

        training = partial(self.usual_training, setup, model, batch)
        policy = self.policy(setup, model)
        return with_rollouts(self.without_step_graphs(setup), model, self, policy, rewards, training)

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        evaluation = super().evaluation(setup, model, split)
        if evaluation is None or not self.rewards:  # A run of `tune` has its rewards only during that call.
            return evaluation
        rewards, ends = self._rewards(setup), self.vlm.chat(setup).ends
        for_rewards = self._for_rewards(setup, rewards, split)

        def completion(index: int, record: Record) -> Completion:
            tokens = record["_tokens"]
            return Completion(for_rewards(index), record["_text"], tokens, tokens[-1] in ends)

        return with_reward_scores(evaluation, rewards, completion)
