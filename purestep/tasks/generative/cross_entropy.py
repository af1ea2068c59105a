"""Tunes a pretrained model to give the references.

Shapes: B prompts, K answers to each, T answer tokens.
"""

from dataclasses import dataclass
from typing import Any

import torch

from purestep.base.errors import require, require_int
from purestep.base.words import UNICODE
from purestep.core.losses import Mean
from purestep.models.pretrained.answering import Answers, log_probabilities
from purestep.tasks.generative.settings import Batch, Examples, prompts_of
from purestep.tasks.generative.task import VlmTask
from purestep.tasks.interface import Setup, Training


@dataclass(frozen=True)
class VlmCrossEntropy(VlmTask):
    """Supervised fine-tuning of a pretrained model, by the cross-entropy of the answer's tokens and its end.

    Each use of an example trains on up to `answers_per_prompt` of its references, which share the prompt.
    """

    answers_per_prompt: int = 5

    def __post_init__(self) -> None:
        require_int("VlmCrossEntropy.answers_per_prompt", self.answers_per_prompt)
        require(
            self.vlm.kind != "images",
            "Cross-entropy needs captions or answers. With Vlm.kind='images', train by rewards alone: "
            "Experiment.stages=[@rl/Stage()], rl/Stage.start_from=None, and VlmPolicyGradient.rewards that "
            "need no references.",
        )

    def loss(self, model: Any, batch: Batch) -> Mean:
        answers = Answers(batch["targets"], batch["scored"])
        log_probs, _ = log_probabilities(model, prompts_of(model, batch), answers)
        return Mean(-log_probs.sum(), answers.scored.sum())

    def training(self, setup: Setup, model: Any) -> Training:
        examples, chat = Examples(self.vlm, self.vlm.splits(setup).train()), self.vlm.chat(setup, model)
        require(
            any(map(examples.references, range(len(examples)))),
            "Cross-entropy needs answers, and no question of the train split has one.",
        )
        load = self.prompt_loader(setup, model, "train")

        def batch(step: int, shard: int) -> Batch:
            visits = setup.sample_examples(step, shard, len(examples))
            chosen = []
            for index, rng in visits:
                texts = list(map(UNICODE.composed, examples.references(index)))
                chosen.append(
                    [chat.answer(texts[i]) for i in rng.permutation(len(texts))[: self.answers_per_prompt]]
                )
            length = setup.stage.padded_length(max((len(x) for group in chosen for x in group), default=1))
            targets = torch.full((len(chosen), max(1, *map(len, chosen)), length), -1)
            for row, group in zip(targets, chosen, strict=True):
                for target, tokens in zip(row, group, strict=False):
                    target[: len(tokens)] = torch.tensor(tokens)
            prompts = load([visit.example for visit in visits])
            return prompts | {"targets": targets.clamp(min=0), "scored": targets >= 0}

        return self.usual_training(setup, model, batch, setup.make_train_step(model, self.loss))
