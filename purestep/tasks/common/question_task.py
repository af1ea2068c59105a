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
from purestep.scoring.answers import accuracy_by_type, answer_accuracy, as_compared, compared_spellings
from purestep.tasks.common.dataset import Examples
from purestep.tasks.common.supervised import Encode, Supervised
from purestep.tasks.common.terms import IGNORED, classified, each, mean_scores
from purestep.tasks.common.text import vocabulary_rules
from purestep.tasks.common.vision import Inputs
from purestep.tasks.interface import Query, Record, Sample, Scores, Setup, Training
from purestep.utils.errors import require, require_choice, require_int, some
from purestep.utils.files import numbered_lines, read_text
from purestep.utils.words import UNICODE


@dataclass(frozen=True, kw_only=True)
class QuestionTask(Supervised):
    """The answers are the `answer_count` commonest in training, or the lines of `answer_file`.

    `answer_loss` is "binary", a binary cross-entropy for each answer against its soft target, or "softmax",
    a cross-entropy against the one answer that most annotators gave.
    """

    answer_count: int = 3129
    answer_file: str | None = None
    answer_loss: str = "binary"

    metric = "accuracy"
    maximize = True
    example_query = (("path", "photo.jpg"), ("text", "what colour is the door?"))

    @abstractmethod
    def question_encoder(self, setup: Setup) -> Callable[[Inputs, list[str]], Inputs]:
        """Adds the questions to the images' inputs."""

    @abstractmethod
    def logits(self, model: Any, batch: Inputs) -> Tensor:
        """[B, A]."""

    def questions(self, setup: Setup) -> list[str]:
        return [item["question"] for item in self.dataset(setup).train().all_items()]

    def answers(self, setup: Setup) -> list[str]:
        require_int("answer_count", self.answer_count)
        require_choice("answer_loss", self.answer_loss, ("binary", "softmax"))

        def build() -> bytes:
            if self.answer_file:
                lines = numbered_lines(read_text(Path(self.answer_file).expanduser()))
                chosen = list(dict.fromkeys(line.strip() for _, line in lines))
            else:
                items = self.dataset(setup).train().all_items()
                times = Counter(answer for item in items for answer in as_compared(item["answers"]))
                chosen = sorted(times, key=lambda answer: (-times[answer], answer))[: self.answer_count]
            require(chosen, f"{self.answer_file or 'The train split'} holds no answers.")
            return json.dumps(chosen).encode()

        settings = self.answer_file or f"answer_count={self.answer_count}"
        return json.loads(setup.assets.get("answers.json", build, "answers.*", settings, is_vocabulary=True))

    def _classes_by_spelling(self, setup: Setup) -> dict[str, list[int]]:
        """Returns the indices of the model's answers that each spelling in the data may stand for."""
        has_other_rules = vocabulary_rules(setup, "answers.json") is not UNICODE
        classes: dict[str, list[int]] = {}
        for index, answer in enumerate(self.answers(setup)):
            spellings = {answer}
            if has_other_rules and not answer.isascii():
                # Such a list may keep a curly apostrophe or a danda, which `as_compared` changes in the data.
                spellings |= compared_spellings(answer)
            for spelling in spellings:
                classes.setdefault(spelling, []).append(index)
        return classes

    def training(self, setup: Setup, model: Any) -> Training:
        classes, items = self._classes_by_spelling(setup), self.dataset(setup).train().all_items()
        require(
            any(_known_classes(item["answers"], classes) for item in items),
            f"No training question has one of the model's answers: {some(self.answers(setup))}. Those come "
            "from answer_file, or with the weights that this run starts from. Correct that file, or start a "
            "new run without --from and leave the weights' answers out with Weights.exclude=['answers.*'].",
        )
        return super().training(setup, model)

    def encoder(self, setup: Setup, examples: Examples) -> Encode:
        answers, classes = self.answers(setup), self._classes_by_spelling(setup)
        with_questions = self.question_encoder(setup)

        def encode(inputs: Inputs, items: list[Any], rngs: object) -> Inputs:
            """An answer's target, in `targets` [B, A], is the accuracy that it would get.

            For the softmax, `answer` [B] is each question's class.
            """
            targets = np.zeros((len(items), len(answers)), np.float32)
            for row, item in enumerate(items):
                for index in _known_classes(item["answers"], classes):
                    targets[row, index] = answer_accuracy(answers[index], item["answers"])
            batch = with_questions(inputs, [item["question"] for item in items]) | {
                "targets": torch.from_numpy(targets),
                "labelled": torch.tensor([bool(item["answers"]) for item in items]),
            }
            if self.answer_loss == "softmax":
                given = (as_compared(item["answers"]) for item in items)
                batch["answer"] = torch.tensor(
                    [
                        _class_of(row, spellings, classes)
                        for row, spellings in zip(targets, given, strict=True)
                    ]
                )
            return batch

        return encode

    def forward(self, model: Any, batch: Inputs) -> tuple[Loss, Inputs]:
        logits = self.logits(model, batch).float()
        best, labelled = logits.argmax(1), batch["labelled"]
        if self.answer_loss == "softmax":
            loss, _ = classified(logits, batch["answer"])
        else:
            losses = F.binary_cross_entropy_with_logits(logits, batch["targets"], reduction="none")
            loss = each(losses.sum(1), labelled)
        accuracy = each(batch["targets"].gather(1, best[:, None])[:, 0], labelled)
        return Loss({"loss": loss}, {"accuracy": accuracy}), {"best": best}

    def counts(self, batch: Inputs) -> dict[str, Tensor]:
        counted = batch["answer"] != IGNORED if self.answer_loss == "softmax" else batch["labelled"]
        return {"loss": counted.sum()}

    def identity(self, examples: Examples, example: int) -> Record:
        split, image = examples.split, examples.image(example)
        index = example - int(split.item_indices(image).start)
        return {"question_id": question_id(split.id(image), index, split.item(example))}

    def recorder(self, setup: Setup) -> Callable[[Any, dict[str, Any]], Record]:
        answers = self.answers(setup)

        def record(item: Any, outputs: dict[str, Any]) -> Record:
            answer = answers[outputs["best"]]
            accuracy = answer_accuracy(answer, item["answers"]) if item["answers"] else math.nan
            return {"answer": answer, "_accuracy": accuracy, "_type": item.get("type")}

        return record

    def score(self, records: list[Record]) -> Scores:
        labelled = [record for record in records if not math.isnan(record["_accuracy"])]
        official = accuracy_by_type(
            *([record[name] for record in labelled] for name in ("_accuracy", "_type"))
        )
        return official | {name: value for name, value in mean_scores(records).items() if name == "loss"}

    def example_scores(self, records: list[Record]) -> tuple[str, list[float]]:
        return "accuracy", [record["_accuracy"] for record in records]

    def shown(self, content: Any, record: Record) -> Sample:
        commonest = [answer for answer, _ in Counter(content["answers"]).most_common()]
        return Sample(record["answer"], references=commonest, prompt=content["question"])

    def new_items(self, query: Query) -> list[Any]:
        require(query.texts, "Give the question: --text='what colour is the door?'.")
        return [{"question": text, "answers": []} for text in query.texts]


def _known_classes(references: list[str], classes: dict[str, list[int]]) -> set[int]:
    """Returns the indices of the model's answers that are among a question's `references`."""
    spellings = {*references, *as_compared(references)}
    return {index for spelling in spellings for index in classes.get(spelling, ())}


def _class_of(targets: np.ndarray, given: list[str], classes: dict[str, list[int]]) -> int:
    """The known answer with the best of the `targets` [A], or IGNORED if none that was `given` is known."""
    if not targets.any():
        return IGNORED
    # Targets stop at 1, which four annotators of ten reach, so the votes decide among the best.
    votes = Counter(index for answer in given for index in classes.get(answer, ()))
    return max(np.flatnonzero(targets == targets.max()).tolist(), key=votes.__getitem__)
