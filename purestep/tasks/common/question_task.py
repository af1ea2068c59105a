"""What the VQA models share: the answers, the soft targets, the loss and the official accuracy.

Shapes: B questions, A answers.
"""

import json
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Loss
from purestep.data.formats.question_formats import question_id
from purestep.scoring.answers import (
    accuracy_by_type,
    answer_accuracy,
    list_compared_spellings,
    normalise_references,
)
from purestep.tasks.common.example_losses import (
    IGNORED,
    cross_entropy_and_accuracy,
    mean_scores,
    per_example_mean,
)
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.supervised import BatchEncoder, Recorder, Supervised
from purestep.tasks.common.text_encoder import vocabulary_rules
from purestep.tasks.interface import Query, Record, Sample, Scores, Setup, Training
from purestep.utils.errors import join_some, require, require_choice, require_int
from purestep.utils.files import numbered_lines, read_text
from purestep.utils.words import UNICODE


@dataclass(frozen=True, kw_only=True)
class QuestionTask(Supervised):
    """Visual question answering, as a choice from a fixed list of answers.

    Attributes:
        answer_count: how many of the commonest answers in training the model chooses from.
        answer_file: a text file with one answer on each line, which takes the place of those.
        answer_loss: "binary" is a binary cross-entropy for each answer against its soft target. "softmax" is
            a cross-entropy against the one answer that most annotators gave.
    """

    answer_count: int = 3129
    answer_file: str | None = None
    answer_loss: str = "binary"

    metric = "accuracy"
    maximize = True
    example_query = (("path", "photo.jpg"), ("text", "what colour is the door?"))

    @abstractmethod
    def make_question_encoder(self, setup: Setup) -> Callable[[Inputs, list[str]], Inputs]:
        """Returns a function that adds B questions to their images' inputs."""

    @abstractmethod
    def logits(self, model: Any, batch: Inputs) -> Tensor:
        """Returns the logits [B, A] that `model` gives the answers for a `batch`."""

    def training_questions(self, setup: Setup) -> list[str]:
        """Returns the texts of all questions in the train split."""
        return [item["question"] for item in self.dataset(setup).train_split().all_items()]

    def answers(self, setup: Setup) -> list[str]:
        """Returns the A answers that the model chooses from. They are an asset of the run."""
        require_int("answer_count", self.answer_count)
        require_choice("answer_loss", self.answer_loss, ("binary", "softmax"))

        def choose_answers() -> bytes:
            if self.answer_file:
                lines = numbered_lines(read_text(Path(self.answer_file).expanduser()))
                answers = list(dict.fromkeys(line.strip() for _, line in lines))
            else:
                items = self.dataset(setup).train_split().all_items()
                counts = Counter(answer for item in items for answer in normalise_references(item["answers"]))
                answers = sorted(counts, key=lambda answer: (-counts[answer], answer))[: self.answer_count]
            require(answers, f"{self.answer_file or 'The train split'} holds no answers.")
            return json.dumps(answers).encode()

        settings = self.answer_file or f"answer_count={self.answer_count}"
        stored = setup.assets.get("answers.json", choose_answers, "answers.*", settings, is_vocabulary=True)
        return json.loads(stored)

    def _classes_by_spelling(self, setup: Setup) -> dict[str, list[int]]:
        """Returns the indices of the model's answers that each spelling in the data may stand for."""
        has_other_rules = vocabulary_rules(setup, "answers.json") is not UNICODE
        classes: dict[str, list[int]] = {}
        for index, answer in enumerate(self.answers(setup)):
            spellings = {answer}
            if has_other_rules and not answer.isascii():
                # Such a list may keep a curly apostrophe or a danda, which comparing changes in the data.
                spellings |= list_compared_spellings(answer)
            for spelling in spellings:
                classes.setdefault(spelling, []).append(index)
        return classes

    def training(self, setup: Setup, model: Any) -> Training:
        classes = self._classes_by_spelling(setup)
        items = self.dataset(setup).train_split().all_items()
        require(
            any(_known_classes(item["answers"], classes) for item in items),
            f"No training question has one of the model's answers: {join_some(self.answers(setup))}. Those "
            "come from answer_file, or with the weights that this run starts from. Correct that file, or "
            "start a new run without --from and leave the weights' answers out with "
            "Weights.exclude=['answers.*'].",
        )
        return super().training(setup, model)

    def make_batch_encoder(self, setup: Setup, examples: Examples) -> BatchEncoder:
        """Returns a function that adds the questions and their targets to the images' inputs.

        "targets", float32 [B, A], has the accuracy that each answer would get. "labelled", bool [B], is False
        for a question without answers. For the softmax, "answer", int64 [B], has each question's class.
        """
        answers = self.answers(setup)
        classes = self._classes_by_spelling(setup)
        add_questions = self.make_question_encoder(setup)

        def encode(inputs: Inputs, items: list[Any], rngs: object) -> Inputs:
            targets = np.zeros((len(items), len(answers)), np.float32)
            for row, item in enumerate(items):
                for index in _known_classes(item["answers"], classes):
                    targets[row, index] = answer_accuracy(answers[index], item["answers"])
            batch = add_questions(inputs, [item["question"] for item in items]) | {
                "targets": torch.from_numpy(targets),
                "labelled": torch.tensor([bool(item["answers"]) for item in items]),
            }
            if self.answer_loss == "softmax":
                best_classes = [
                    _choose_class(item_targets, normalise_references(item["answers"]), classes)
                    for item_targets, item in zip(targets, items, strict=True)
                ]
                batch["answer"] = torch.tensor(best_classes)
            return batch

        return encode

    def forward(self, model: Any, batch: Inputs) -> tuple[Loss, Inputs]:
        logits = self.logits(model, batch).float()
        best = logits.argmax(1)
        if self.answer_loss == "softmax":
            loss, _ = cross_entropy_and_accuracy(logits, batch["answer"])
        else:
            losses = F.binary_cross_entropy_with_logits(logits, batch["targets"], reduction="none")
            loss = per_example_mean(losses.sum(1), batch["labelled"])
        accuracy = per_example_mean(batch["targets"].gather(1, best[:, None])[:, 0], batch["labelled"])
        return Loss({"loss": loss}, {"accuracy": accuracy}), {"best": best}

    def count_terms(self, batch: Inputs) -> dict[str, Tensor]:
        if self.answer_loss == "softmax":
            return {"loss": (batch["answer"] != IGNORED).sum()}
        return {"loss": batch["labelled"].sum()}

    def identify_example(self, examples: Examples, example: int) -> Record:
        split = examples.split
        image = examples.image(example)
        index_in_image = example - int(split.item_indices(image).start)
        return {"question_id": question_id(split.id(image), index_in_image, split.item(example))}

    def make_recorder(self, setup: Setup) -> Recorder:
        answers = self.answers(setup)

        def record_outputs(item: Any, outputs: dict[str, Any]) -> Record:
            answer = answers[outputs["best"]]
            accuracy = answer_accuracy(answer, item["answers"]) if item["answers"] else math.nan
            return {"answer": answer, "_accuracy": accuracy, "_type": item.get("type")}

        return record_outputs

    def score(self, records: list[Record]) -> Scores:
        labelled = [record for record in records if not math.isnan(record["_accuracy"])]
        accuracies = [record["_accuracy"] for record in labelled]
        answer_types = [record["_type"] for record in labelled]
        scores = accuracy_by_type(accuracies, answer_types)
        means = mean_scores(records)
        if "loss" in means:
            scores["loss"] = means["loss"]
        return scores

    def example_scores(self, records: list[Record]) -> tuple[str, list[float]]:
        return "accuracy", [record["_accuracy"] for record in records]

    def make_display_sample(self, content: Any, record: Record) -> Sample:
        commonest_first = [answer for answer, _ in Counter(content["answers"]).most_common()]
        return Sample(record["answer"], references=commonest_first, prompt=content["question"])

    def query_items(self, query: Query) -> list[Any]:
        require(query.texts, "Give the question: --text='what colour is the door?'.")
        return [{"question": text, "answers": []} for text in query.texts]


def _known_classes(references: list[str], classes: dict[str, list[int]]) -> set[int]:
    """Returns the indices of the model's answers that are among a question's `references`."""
    spellings = {*references, *normalise_references(references)}
    return {index for spelling in spellings for index in classes.get(spelling, ())}


def _choose_class(targets: np.ndarray, references: list[str], classes: dict[str, list[int]]) -> int:
    """Returns the answer with the best of the `targets` [A], or IGNORED if the model knows no reference."""
    if not targets.any():
        return IGNORED
    # Targets stop at 1, which four annotators of ten reach, so the votes decide among the best.
    votes = Counter(index for answer in references for index in classes.get(answer, ()))
    best_classes = np.flatnonzero(targets == targets.max()).tolist()
    return max(best_classes, key=lambda index: votes[index])
