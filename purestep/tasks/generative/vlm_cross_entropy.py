"""Tunes a pretrained model to give the references."""

from dataclasses import dataclass
from typing import Any

import torch

from purestep.core.losses import Mean
from purestep.data.formats.turns import is_trained
from purestep.models.pretrained.answering import log_probabilities
from purestep.models.pretrained.prompts import pad_answers
from purestep.tasks.generative.scorer import Batch, sum_losses
from purestep.tasks.generative.vlm_task import VlmTask
from purestep.tasks.interface import Scores, Setup, Training
from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class VlmCrossEntropy(VlmTask):
    """Supervised fine-tuning of a pretrained model, by the cross-entropy of its turns and their ends.

    Each use of a caption's image or of a question trains on up to `answers_per_prompt` of its references.
    Without `generate`, an evaluation gives only the loss, which is much faster for long answers.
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
        return self.default_metric({}) != "loss"

    def default_metric(self, scores: Scores) -> str:
        return "cider" if self.generate and not self.vlm.has_questions() else "loss"

    def generates(self) -> bool:
        return self.generate

    def training(self, setup: Setup, model: Any) -> Training:
        vlm, examples = self.vlm, self.vlm.training_examples(setup)
        require(
            any(x.separate_answers() or any(map(is_trained, x.conversation.turns)) for x in examples),
            "Cross-entropy needs answers, and no example of the train split has one. If they stand in a "
            "column of another name, give --columns=answer=NAME.",
        )
        chat, paths, limit = vlm.chat(setup), vlm.fast_paths(setup), vlm.limit(setup)
        encode = self.encoder(setup, model, "train")

        def batch(step: int, shard: int) -> Batch:
            visits, rows = setup.sample_examples(step, shard, len(examples)), []
            for index, rng in visits:
                example = examples[index]
                texts = example.separate_answers()
                chosen = [texts[i] for i in rng.permutation(len(texts))[: self.answers_per_prompt]]
                answers = chat.encode_answers(example.conversation, chosen)
                rows.append(limit.apply(example, encode(example, example.conversation), answers))
            return {
                "example": torch.tensor([visit.example for visit in visits]),
                "prompts": [prompt for prompt, _ in rows],
                "answers": pad_answers([answers for _, answers in rows], setup.stage.padded_length),
            }

        def loss(model: Any, batch: Batch) -> Mean:
            log_probs = log_probabilities(model, paths, batch["prompts"], batch["answers"])
            totals, counts = sum_losses(log_probs, batch["answers"])
            return Mean(totals.sum(), counts.sum())

        train_step = self.without_step_graphs(setup).make_train_step(model, loss)
        return self.usual_training(setup, model, batch, train_step)
