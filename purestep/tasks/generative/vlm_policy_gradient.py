"""Tunes a pretrained model by the policy gradient of rewards.

Shapes: B prompts, K answers to each, T answer tokens.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from purestep.core.functional import use_mode
from purestep.models.pretrained.answering import compute_log_probs, encode_images, is_among, sample_answers
from purestep.models.pretrained.prompts import Answers, Prompt
from purestep.models.sampling import Sampling
from purestep.scoring.text_scoring import require_sampling
from purestep.tasks.common.policy_gradient import PolicyGradient
from purestep.tasks.common.reward_calls import named_parameters
from purestep.tasks.common.reward_training import make_two_pass_training
from purestep.tasks.common.rollouts import FOR_REWARDS, Policy, SampledTexts
from purestep.tasks.common.rounds import sample_prompts
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.generative.examples import Example, Examples
from purestep.tasks.generative.reward_inputs import make_describer
from purestep.tasks.generative.scorer import Batch
from purestep.tasks.generative.vlm import CHAT_KINDS
from purestep.tasks.generative.vlm_task import (
    VlmTask,
    get_decoding_graphs,
    list_trained_in_tower,
    without_step_graphs,
)
from purestep.tasks.interface import Evaluation, Scores, Setup, Training
from purestep.utils.errors import require


@dataclass(frozen=True)
class VlmPolicyGradient(PolicyGradient, VlmTask):
    """Reinforcement learning for a pretrained model: GRPO, GSPO, Dr. GRPO, DAPO, RLOO or SCST.

    The mean validation reward picks the best checkpoint. The how-to guide on rewards has the formulas.

    Attributes:
        vlm: the model and its data.
        samples: the number of answers that are drawn for each prompt.
        baseline: what "scst" subtracts from a reward: "leave_one_out" for the mean reward of the prompt's
            other samples, or "greedy" for that of its greedy answer.
        temperature: divides the logits from which the answers are drawn.
        estimator: "grpo", "gspo", "dr_grpo", "dapo", "rloo" or "scst".
        kl_weight: the weight of a KL penalty against the stage's first weights.
        mask_truncated: whether an answer that has reached the limit of tokens gets no loss. Its reward still
            counts for the prompt's other answers.
        rewards: the functions that score the answers, as TRL's do.
        reward_weights: one for each function. Without any, each function weighs 1.
        updates: how many steps learn from one round of samples, as TRL's `num_iterations`.
        clip_low: in those, how far below 1 the ratio of a new to an old probability may fall before it is
            clipped. None takes 0.2, or 0.0003 for "gspo".
        clip_high: likewise above 1. None takes 0.2, or 0.28 for "dapo" and 0.0004 for "gspo".
        replacements: how often a group whose rewards are all equal may be replaced by that of another
            example. None takes 3 for "dapo", and otherwise 0.
        top_k: only so many of the likeliest tokens may be drawn. None allows all.
        top_p: of those, only the likeliest that add up to this probability may. The loss is of the
            distribution that is left.

    Example:
        >>> from purestep.tasks.catalogue import RandomVlm, Vlm, VlmPolicyGradient
        >>> def brevity(completion_ids, **columns):
        ...     return [-len(tokens) for tokens in completion_ids]
        >>> task = VlmPolicyGradient(Vlm(RandomVlm()), samples=8, estimator="dapo", rewards=[brevity])
    """

    estimator: str = "grpo"
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sampling("VlmPolicyGradient", self.temperature, self.top_k, self.top_p)
        require(
            self.top_p == 1 or self.top_k or (self.updates == 1 and not self.kl_weight),
            "With several updates or a KL penalty, the tokens that VlmPolicyGradient.top_p has allowed must "
            "be kept. Limit their number with VlmPolicyGradient.top_k, such as 100.",
        )

    def examples(self, setup: Setup) -> int:
        return super().examples(setup) * self.updates  # An epoch takes each example for a whole round.

    def get_sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)

    def default_metric(self, scores: Scores) -> str:
        return "reward"

    def get_fewest_new_tokens(self) -> int:
        # A conversation's reference may be only the result of a long answer, or there may be none.
        return 256 if self.vlm.kind in CHAT_KINDS else super().get_fewest_new_tokens()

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
        sampling = self.get_sampling()

        def draw(model: Any, batch: Batch) -> SampledTexts:
            with use_mode(model, training=False):
                prompts = encode_images(model, paths, batch["prompts"])
                shape = (len(prompts), self.samples + self.count_greedy_texts(), length)
                noise = torch.rand(shape, device=batch["example"].device)
                tokens, scored, candidates, log_probs = sample_answers(
                    model, paths, prompts, stops, noise, sampling, self.count_greedy_texts(), graphs
                )
            finished = (is_among(tokens, chat.ends) & scored).any(-1)
            # A frozen tower's features serve the gradient pass too.
            inputs = batch if trains_tower else batch | {"prompts": prompts}
            return SampledTexts(inputs, tokens, scored, finished, candidates, -log_probs)

        def score(model: Any, drawn: SampledTexts) -> tuple[Tensor, Tensor | None]:
            """Returns each token's -ln p and the entropy at its position, both float32 [B, K, T]."""
            answers = Answers(drawn.tokens, drawn.scored, drawn.candidates)
            with use_mode(model, training=False):
                log_probs = compute_log_probs(
                    model, paths, drawn.inputs["prompts"], answers, sampling, with_entropy=True
                )
            return -log_probs.answers, log_probs.entropy

        return Policy(draw, score, chat.decode, length, self.top_k, scores_prompts_apart=True)

    def training(self, setup: Setup, model: Any) -> Training:
        examples = self.vlm.get_training_examples(setup)
        require(
            self.rewards,
            "Bind VlmPolicyGradient.rewards to a list of functions, such as [@cider_d]. If purestep.tune "
            "started this run, call that again.",
        )
        rewards = Rewards.from_functions(self.rewards, self.reward_weights, setup, lambda: examples.split)
        if self.vlm.kind != "images":  # With that kind, the user has said that there are none.
            _require_references(rewards, examples)
        describe = make_describer(examples, self.vlm.get_chat(setup), rewards, "train")
        describe(0)  # A reward that can't be called shouldn't wait for this stage's turn.
        encode = self.make_encoder(setup, model, "train")
        limit = self.vlm.get_token_limit(setup)

        def encode_question(example: Example) -> Prompt:
            """Returns the example's prompt without its last answer, and with no earlier turn as a target."""
            turns = [turn | {"loss": False} for turn in example.conversation.without_answer().turns]
            prompt, _ = limit.apply(example, encode(example, example.conversation._replace(turns=turns)), [])
            return prompt

        def make_batch(step: int, shard: int) -> Batch:
            indices = [visit.example for visit in sample_prompts(setup, self, step, shard, len(examples))]
            return {
                "example": torch.tensor(indices),
                "prompts": [encode_question(examples[index]) for index in indices],
                FOR_REWARDS: [describe(index) for index in indices],
            }

        make_training = partial(self.make_training, setup, model, make_batch)
        policy = self.make_policy(setup, model)
        return make_two_pass_training(without_step_graphs(setup), model, self, policy, rewards, make_training)

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        scoring = setup.stage.scoring
        require(
            self.rewards or not scoring or scoring.rewards,
            "Neither an export nor a run of tune keeps the rewards that it was trained for. Give --reward.",
        )
        return super().evaluation(setup, model, split)


def _require_references(rewards: Rewards, examples: Examples) -> None:
    """Refuses a reward that compares with references if there are none, since it would quietly drop out."""
    for name, function in rewards.functions.items():
        if named_parameters(function).get("references") is False:  # It has no default.
            require(
                any(example.references for example in examples),
                f"The reward {name} compares with the references, and no example of the train split has any. "
                "If they stand in a column such as 'solution', give --columns=answer=solution.",
            )
