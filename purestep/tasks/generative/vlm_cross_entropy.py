"""Tunes a pretrained model to give the references."""

from dataclasses import dataclass
from typing import Any

import torch

from purestep.core.losses import Mean
from purestep.models.pretrained.answering import compute_log_probs
from purestep.models.pretrained.prompts import pad_answers
from purestep.tasks.generative.scorer import Batch, sum_losses
from purestep.tasks.generative.vlm_task import VlmTask, without_step_graphs
from purestep.tasks.interface import Scores, Setup, Training
from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class VlmCrossEntropy(VlmTask):
    """Supervised fine-tuning of a pretrained model, by the cross-entropy of its turns and their ends.

    Attributes:
        vlm: the model and its data.
        answers_per_prompt: each use of a caption's image, or of a question, trains on up to so many of its
            references, which are drawn at random.
        generate: whether an evaluation has the model answer. Without that it gives only the loss, which is
            much faster for long answers.

    Example:
        >>> from purestep.tasks.catalogue import RandomVlm, Vlm, VlmCrossEntropy
        >>> task = VlmCrossEntropy(Vlm(RandomVlm(), kind="conversations"), generate=False)
    """

    answers_per_prompt: int = 5
    generate: bool = True

    def __post_init__(self) -> None:
        require_int("VlmCrossEntropy.answers_per_prompt", self.answers_per_prompt)
        require(
            self.vlm.kind != "images",
            "Cross-entropy needs captions or answers. With Vlm.kind='images', train by rewards alone: "
            "Experiment.stages=[@rl/Stage()], rl/Stage.start_from=None, and VlmPolicyGradient.rewards that "
            "need no references.",
        )

    @property
    def maximize(self) -> bool:  # type: ignore[override]
        """Whether more of the default metric is better."""
        return self.default_metric({}) != "loss"

    def default_metric(self, scores: Scores) -> str:
        return "cider" if self.generate and not self.vlm.has_questions() else "loss"

    def generates_in_evaluation(self) -> bool:
        return self.generate

    def training(self, setup: Setup, model: Any) -> Training:
        examples = self.vlm.get_training_examples(setup)
        require(
            any(example.has_targets() for example in examples),
            "Cross-entropy needs answers, and no example of the train split has one. If they stand in a "
            "column of another name, give --columns=answer=NAME. For chosen and rejected answers, see "
            "experiments/dpo.gin.",
        )
        chat = self.vlm.get_chat(setup)
        paths = self.vlm.get_fast_paths(setup)
        limit = self.vlm.get_token_limit(setup)
        encode = self.make_encoder(setup, model, "train")

        def make_batch(step: int, shard: int) -> Batch:
            visits = setup.sample_examples(step, shard, len(examples))
            prompts, answer_groups = [], []
            for index, rng in visits:
                example = examples[index]
                texts = example.list_separate_answers()
                chosen = [texts[i] for i in rng.permutation(len(texts))[: self.answers_per_prompt]]
                answers = chat.encode_answers(example.conversation, chosen)
                prompt, answers = limit.apply(example, encode(example, example.conversation), answers)
                prompts.append(prompt)
                answer_groups.append(answers)
            return {
                "example": torch.tensor([visit.example for visit in visits]),
                "prompts": prompts,
                "answers": pad_answers(answer_groups, setup.stage.padded_length),
            }

        def compute_loss(model: Any, batch: Batch) -> Mean:
            log_probs = compute_log_probs(model, paths, batch["prompts"], batch["answers"])
            totals, counts = sum_losses(log_probs, batch["answers"])
            return Mean(totals.sum(), counts.sum())

        train_step = without_step_graphs(setup).make_train_step(model, compute_loss)
        return self.make_training(setup, model, make_batch, train_step)
