"""Tunes a pretrained model by the policy gradient of rewards.

Shapes: B prompts, K answers to each, T answer tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from purestep.core.functional import use_mode
from purestep.models.pretrained.answering import compute_log_probs, encode_images, is_among, sample_answers
from purestep.models.pretrained.prompts import Answers, Prompt
from purestep.tasks.common.policy_gradient import PolicyGradient
from purestep.tasks.common.reward_calls import Completion
from purestep.tasks.common.reward_scores import add_reward_scores
from purestep.tasks.common.rollouts import FOR_REWARDS, Policy, SampledTexts, make_two_pass_training
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.generative.examples import Example
from purestep.tasks.generative.scorer import Batch
from purestep.tasks.generative.vlm_task import (
    VlmTask,
    get_decoding_graphs,
    list_trained_in_tower,
    without_step_graphs,
)
from purestep.tasks.interface import Evaluation, Record, Scores, Setup, Training
from purestep.utils.errors import require


@dataclass(frozen=True)
class VlmPolicyGradient(PolicyGradient, VlmTask):
    """Reinforcement learning for a pretrained model: GRPO, Dr. GRPO, DAPO, RLOO or SCST, for any rewards.

    The mean validation reward picks the best checkpoint. The how-to guide on rewards has the formulas.

    Attributes:
        vlm: the model and its data.
        samples: the number of answers that are drawn for each prompt.
        baseline: what "scst" subtracts from a reward: "leave_one_out" for the mean reward of the prompt's
            other samples, or "greedy" for that of its greedy answer.
        temperature: divides the logits from which the answers are drawn.
        estimator: "grpo", "dr_grpo", "dapo", "rloo" or "scst".
        kl_weight: the weight of a KL penalty against the stage's first weights.
        mask_truncated: whether an answer that has reached the limit of tokens gets no loss. Its reward still
            counts for the prompt's other answers.
        rewards: the functions that score the answers, as TRL's do.
        reward_weights: one for each function. Without any, each function weighs 1.

    Example:
        >>> from purestep.tasks.catalogue import RandomVlm, Vlm, VlmPolicyGradient
        >>> def brevity(completion_ids, **columns):
        ...     return [-len(tokens) for tokens in completion_ids]
        >>> task = VlmPolicyGradient(Vlm(RandomVlm()), samples=8, estimator="dapo", rewards=[brevity])
    """

    estimator: str = "grpo"

    def default_metric(self, scores: Scores) -> str:
        return "reward"

    def get_fewest_new_tokens(self) -> int:
        # A conversation's reference may be only the result of a long answer, or there may be none.
        return 256 if self.vlm.kind == "conversations" else super().get_fewest_new_tokens()

    def make_policy(self, setup: Setup, model: Any) -> Policy:
        """Returns how the `model` of the `setup`'s stage draws answers, and how it scores their tokens.

        Dropout is off in both, so that the distribution that is differentiated is the one that was sampled.
        """
        chat = self.vlm.get_chat(setup)
        paths = self.vlm.get_fast_paths(setup)
        length = self.get_max_new_tokens(setup)
        trains_tower = bool(list_trained_in_tower(setup, model))
        graphs = get_decoding_graphs(setup)
        # `forward` can't read an image's token without an image, so that ends a text as unfinished.
        stops = [*chat.ends, *chat.media]

        def draw(model: Any, batch: Batch) -> SampledTexts:
            with use_mode(model, training=False):
                prompts = encode_images(model, paths, batch["prompts"])
                shape = (len(prompts), self.samples + self.count_greedy_texts(), length)
                noise = torch.rand(shape, device=batch["example"].device)
                tokens, scored = sample_answers(
                    model, paths, prompts, stops, noise, self.temperature, self.count_greedy_texts(), graphs
                )
            finished = (is_among(tokens, chat.ends) & scored).any(-1)
            # A frozen tower's features serve the gradient pass too.
            return SampledTexts(batch["prompts"] if trains_tower else prompts, tokens, scored, finished)

        def score(model: Any, drawn: SampledTexts) -> tuple[Tensor, Tensor | None]:
            """Returns each token's -ln p and the entropy at its position, both float32 [B, K, T]."""
            answers = Answers(drawn.tokens, drawn.scored)
            with use_mode(model, training=False):
                log_probs = compute_log_probs(
                    model, paths, drawn.inputs, answers, self.temperature, with_entropy=True
                )
            return -log_probs.answers, log_probs.entropy

        return Policy(draw, score, chat.decode, length)

    def _make_rewards(self, setup: Setup) -> Rewards:
        require(
            self.rewards,
            "Bind VlmPolicyGradient.rewards to a list of functions, such as [@cider_d]. If purestep.tune "
            "started this run, call that again.",
        )
        return Rewards.from_functions(
            self.rewards, self.reward_weights, setup, self.vlm.get_splits(setup).train_split
        )

    def _make_describer(self, setup: Setup, rewards: Rewards, split: str) -> Callable[[int], Record]:
        """Returns the function from an example's index to what the reward functions get of that example."""
        examples = self.vlm.get_examples(setup, split)
        chat = self.vlm.get_chat(setup)
        assert examples is not None
        is_text_only = not examples.split.image_names

        def describe(index: int) -> Record:
            example = examples[index]
            columns = examples.get_columns(index)
            prompt: str | list[dict[str, Any]]
            # As in TRL, a prompt that is stored as a plain text gives the functions plain texts.
            if is_text_only and columns.get("prompt") == columns["question"]:
                prompt = example.get_question()
            else:
                prompt = chat.template.make_messages(example.conversation.without_answer().turns)
            entry = examples.find_entry(index)
            return rewards.describe_example(split, examples.split, entry, prompt, example.references, columns)

        return describe

    def training(self, setup: Setup, model: Any) -> Training:
        examples = self.vlm.get_training_examples(setup)
        rewards = self._make_rewards(setup)
        describe = self._make_describer(setup, rewards, "train")
        describe(0)  # A reward that can't be called shouldn't wait for this stage's turn.
        encode = self.make_encoder(setup, model, "train")
        limit = self.vlm.get_token_limit(setup)

        def encode_question(example: Example) -> Prompt:
            """Returns the example's prompt without its last answer, and with no earlier turn as a target."""
            turns = [turn | {"loss": False} for turn in example.conversation.without_answer().turns]
            prompt, _ = limit.apply(example, encode(example, example.conversation._replace(turns=turns)), [])
            return prompt

        def make_batch(step: int, shard: int) -> Batch:
            indices = [visit.example for visit in setup.sample_examples(step, shard, len(examples))]
            return {
                "example": torch.tensor(indices),
                "prompts": [encode_question(examples[index]) for index in indices],
                FOR_REWARDS: [describe(index) for index in indices],
            }

        make_training = partial(self.make_training, setup, model, make_batch)
        policy = self.make_policy(setup, model)
        return make_two_pass_training(without_step_graphs(setup), model, self, policy, rewards, make_training)

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        evaluation = super().evaluation(setup, model, split)
        if evaluation is None or not self.rewards:  # A run of `tune` has its rewards only during that call.
            return evaluation
        rewards = self._make_rewards(setup)
        ends = self.vlm.get_chat(setup).ends
        describe = self._make_describer(setup, rewards, split)

        def make_completion(index: int, record: Record) -> Completion:
            tokens = record["_tokens"]
            return Completion(describe(index), record["_text"], tokens, tokens[-1] in ends)

        return add_reward_scores(evaluation, rewards, make_completion)
