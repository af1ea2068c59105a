"""The task of extractive question answering: its settings, model, training and evaluation.

Shapes: W windows, T tokens.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.losses import Loss
from purestep.data.dataset import Data
from purestep.data.passages import read_passages
from purestep.data.text.spans import Question
from purestep.data.text.vocabulary import Vocabulary
from purestep.data.text.windows import Window, Windows
from purestep.tasks.common.example_losses import (
    IGNORED,
    example_means,
    mean_scores,
    sum_over_examples,
    sums_per_example,
)
from purestep.tasks.common.sequences import pad_rows
from purestep.tasks.common.task_splits import text_digest
from purestep.tasks.common.text_encoder import Text, count_new_positions
from purestep.tasks.common.text_limits import CEILING, TextLimit
from purestep.tasks.common.text_pairs import EpochFiles, add_gap_token_, encoder_inputs, pad_text_pairs
from purestep.tasks.extractive_qa.answer_spans import choose_answer, find_best_spans, score_answer, span_loss
from purestep.tasks.extractive_qa.training_windows import (
    TrainingWindows,
    check_question_lengths,
    has_right_targets,
)
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Setup, Sources, Task, Training
from purestep.utils.errors import require, require_int
from purestep.utils.files import read_text
from purestep.utils.packed_strings import PackedStrings

Batch = dict[str, Tensor]

_USUAL_WINDOW = 384
_NO_ANSWER = "(no answer)"

# What the masked language models of `transformers` call their encoders.
_BASE_MODELS = ("albert", "bert", "deberta", "distilbert", "electra", "model", "mpnet", "roberta")


@dataclass(frozen=True)
class ExtractiveQa(Task):
    """The task of marking a question's answer in its context, with a start and an end score for each token.

    A context is read in windows of `Text.max_length` tokens, by default 384.

    Attributes:
        text: the text encoder and its tokenizer.
        data: how the data is read and split.
        overlap: the number of tokens that a window shares with the one before.
        max_question_length: cuts each question to so many tokens. Unset, questions stay whole.
        max_answer_length: the most tokens in a predicted answer.
        unanswerable: whether a context may hold no answer, as in SQuAD 2.0.
        null_threshold: the model then gives no answer if that scores more than this above the best span.
        answer_windows: if no window holds a training answer whole, one is added around it. With False, the
            question is left out instead.

    Example:
        >>> from purestep.tasks.catalogue import ExtractiveQa, Text
        >>> squad_2 = ExtractiveQa(Text("bert-base-uncased", max_length=384), unanswerable=True)
    """

    text: Text = field(default_factory=Text)
    data: Data = field(default_factory=Data)
    overlap: int = 128
    max_question_length: int | None = None
    max_answer_length: int = 30
    unanswerable: bool = False
    null_threshold: float = 0.0
    answer_windows: bool = True

    metric = "f1"
    maximize = True
    example_query = (("path", "passage.txt"), ("text", "What is the red thing?"))
    # Gapped Text with `mlm_weight` holds its encoder inside a masked language model.
    layouts = tuple(f"encoder.{name}.->encoder." for name in _BASE_MODELS)

    def __post_init__(self) -> None:
        require_int("ExtractiveQa.overlap", self.overlap, minimum=0)
        if self.max_question_length is not None:
            require_int("ExtractiveQa.max_question_length", self.max_question_length)
        require_int("ExtractiveQa.max_answer_length", self.max_answer_length)
        require(
            self.unanswerable or not self.null_threshold,
            "ExtractiveQa.null_threshold has no effect without ExtractiveQa.unanswerable=True.",
        )
        require(
            not self.data.shuffle_images and all(limit is None for limit in self.data.max_images),
            "ExtractiveQa reads no images: unbind Data.max_images and Data.shuffle_images.",
        )

    def _read_splits(self, setup: Setup, whole: bool = False) -> dict[str, list[PackedStrings]]:
        """Returns each split's files of packed questions. If `whole`, all are in the split "all"."""
        require(list(setup.stage.train_on) == ["train"], "ExtractiveQa trains on the train split alone.")
        passages = setup.memoize(
            ("passages", self.data, whole), lambda: read_passages(setup.data, self.data, whole)
        )
        setup.record_plan(passages.plan)
        return passages.splits

    def _read_training_files(self, setup: Setup) -> list[PackedStrings]:
        splits = self._read_splits(setup)
        require(
            "train" in splits,
            f"{setup.data or 'The built-in data'} has no questions left to train on, beside those "
            f"for {' and '.join(splits)}.",
        )
        return splits["train"]

    def sources(self, setup: Setup) -> Sources:
        """Returns digests of the examples, by which a resume notices other data."""
        self._read_training_files(setup)  # This refuses data that has none.
        sources = {}
        for split, files in self._read_splits(setup).items():
            for number, questions in enumerate(files, 1):
                sources[f"{split}/{number}"] = {"questions": text_digest(list(map(text_digest, questions)))}
        return sources

    def example_digests(self, setup: Setup, split: str) -> list[list[str]]:
        files = self._read_splits(setup, whole=split == "all").get(split, [])
        questions = map(Question.unpack, chain(*files))
        return [[text_digest((question.question, question.context))] for question in questions]

    def _vocabulary(self, setup: Setup) -> Vocabulary:
        def read_training_texts() -> Iterable[str]:
            questions = map(Question.unpack, self._read_training_files(setup)[0])
            texts = chain.from_iterable((question.question, question.context) for question in questions)
            return dict.fromkeys(texts)  # A context counts once, however many questions it has.

        return self.text.vocabulary(setup, read_training_texts)

    def _count_positions(self, setup: Setup) -> int:
        """Returns the most tokens that the encoder takes."""
        if self.text.name:
            return self.text.published_positions(setup) or max(CEILING, self.text.max_length or 0)
        return count_new_positions(self.text.max_length or 0)

    def _make_windows(self, setup: Setup) -> Windows:
        """Returns what cuts a context into windows, after checking that they have room for it."""
        length = self.text.max_length or min(_USUAL_WINDOW, self._count_positions(setup))
        windows = Windows(self._vocabulary(setup), length, self.overlap, self.max_question_length)
        room = min(windows.least_room(), length - windows.vocabulary.separators - 3)
        require(
            room > self.overlap,
            f"Text.max_length={length} leaves {max(0, room)} tokens for the context beside a question of "
            f"{self.max_question_length or 1}, which must be more than the overlap of {self.overlap}. Raise "
            "it, or lower ExtractiveQa.overlap or max_question_length.",
        )
        return windows

    def _make_training_windows(self, setup: Setup) -> TrainingWindows:
        return TrainingWindows(
            self._make_windows(setup), self._count_positions(setup), self.answer_windows, self.unanswerable
        )

    def _find_window_starts(self, setup: Setup) -> list[np.ndarray]:
        """Returns `TrainingWindows.find_starts` of each training file, after checking all questions."""

        def check_and_count() -> list[np.ndarray]:
            splits = self._read_splits(setup)
            rules = self._make_training_windows(setup)
            for split, files in splits.items():
                for questions in files:
                    check_question_lengths(rules.windows, rules.positions, f"{split} questions", questions)
            return [rules.find_starts(questions) for questions in self._read_training_files(setup)]

        return setup.memoize((self, "windows"), check_and_count)

    def examples(self, setup: Setup) -> int:
        """Returns the mean number of windows in a training file."""
        return round(float(np.mean([starts[-1] for starts in self._find_window_starts(setup)])))

    def model(self, setup: Setup) -> nn.ModuleDict:
        vocabulary = self._vocabulary(setup)
        # As this kind, an encoder comes without a pooler, and with its head if it was tuned for the task.
        network = self.text.build_network(setup, vocabulary, "AutoModelForQuestionAnswering")
        add_gap_token_(network, vocabulary)  # It is never read, but Gapped Text's word table then fits.
        head = getattr(network, "qa_outputs", None)
        if not isinstance(head, nn.Linear):
            head = nn.Linear(network.config.hidden_size, 2)
        head.register_parameter("bias", None)  # It would add the same to every token's score.
        return nn.ModuleDict({"encoder": network.base_model, "qa_outputs": head})

    def _make_batch(self, setup: Setup, windows: Sequence[Window]) -> Batch:
        """Returns the tensors of `pad_text_pairs`, and the answer's first and last position as "target"."""
        rows = [window.tokens for window in windows]
        limit = TextLimit(
            "Text.max_length", self._make_windows(setup).max_length, self._count_positions(setup)
        )
        inputs = pad_text_pairs(setup, rows, self._vocabulary(setup), limit)
        return inputs | {"target": torch.tensor([window.target for window in windows])}

    def logits(self, model: Any, batch: Batch) -> Tensor:
        """Returns the start and end scores [W, T, 2] that `model` gives a `batch`. Padding gets -inf."""
        hidden = model.encoder(**encoder_inputs(model.encoder, batch)).last_hidden_state
        return model.qa_outputs(hidden).float().masked_fill(batch["visible"][..., None] == 0, -torch.inf)

    def loss(self, model: Any, batch: Batch) -> Loss:
        """Returns the training loss of `model` on a `batch` of windows."""
        return sum_over_examples(span_loss(self.logits(model, batch), batch["target"]))

    def count_terms(self, batch: Batch) -> dict[str, int]:
        """Returns the count that each term of the loss will have for a `batch`, without running the model."""
        return dict.fromkeys(("loss_start", "loss_end"), len(batch["target"]))

    def training(self, setup: Setup, model: nn.Module) -> Training:
        files = self._read_training_files(setup)
        starts_by_file = self._find_window_starts(setup)
        rules = self._make_training_windows(setup)
        for packed in chain.from_iterable(self._read_splits(setup).get("val", [])):
            rules.require_answer(Question.unpack(packed), "val")
        epochs = EpochFiles(setup, [int(starts[-1]) for starts in starts_by_file])

        def cut_window(file: int, window_index: int) -> Window:
            starts = starts_by_file[file]
            question_index = int(np.searchsorted(starts, window_index, "right")) - 1
            question = Question.unpack(files[file][question_index])
            return rules.cut(question)[window_index - starts[question_index]]

        def batch(step: int, shard: int) -> Batch:
            visits = epochs.sample_examples(step, shard)
            windows = [cut_window(file, visit.example) for file, visit in visits]
            indices = [epochs.overall_index(file, visit.example) for file, visit in visits]
            return self._make_batch(setup, windows) | {"example": torch.tensor(indices)}

        train_step = setup.make_train_step(model, self.loss, self.count_terms)
        return Training(lambda: setup.init_state(model), batch, train_step, epochs.source_name)

    def evaluation(self, setup: Setup, model: nn.Module, split: str) -> Evaluation | None:
        files = self._read_splits(setup, whole=split == "all").get(split)
        if files is None:
            return None
        questions = files[0] if len(files) == 1 else PackedStrings(chain(*files))
        return self._answer_questions(setup, model, questions)

    def _answer_questions(self, setup: Setup, model: nn.Module, questions: PackedStrings) -> Evaluation:
        """Returns an evaluation whose examples are the packed `questions`, each with all of its windows."""
        windows = self._make_windows(setup)
        windows_at_once = setup.stage.eval_batch_size
        check_question_lengths(windows, self._count_positions(setup), "questions", questions)

        def batch(indices: range) -> Batch:
            rows: list[Window] = []
            question_of_row = []
            for index in indices:
                question = Question.unpack(questions[index])
                question_windows = list(windows.cover(question))
                if question.answers is None or not has_right_targets(question, question_windows):
                    question_windows = [row._replace(target=(IGNORED, IGNORED)) for row in question_windows]
                rows += question_windows
                question_of_row += [index] * len(question_windows)
            inputs = self._make_batch(setup, rows)
            length = inputs["tokens"].shape[1]
            return inputs | {
                "starts": pad_rows([[start for start, _ in row.offsets] for row in rows], 0, length),
                "ends": pad_rows([[end for _, end in row.offsets] for row in rows], 0, length),
                "question": torch.tensor(question_of_row),
            }

        def score_windows(model: Any, batch: Batch) -> tuple[Loss, Batch]:
            # One question may have any number of windows, so they too are run a batch at a time.
            parts = []
            for first in range(0, len(batch["tokens"]), windows_at_once):
                part = {name: tensor[first : first + windows_at_once] for name, tensor in batch.items()}
                parts.append(self.logits(model, part))
            logits = torch.cat(parts)
            spans = find_best_spans(logits, batch["starts"], batch["ends"], self.max_answer_length)
            return span_loss(logits, batch["target"]), spans | {"question": batch["question"]}

        def make_records(indices: range, outputs: tuple[Loss, Batch]) -> list[Record]:
            loss, span_tensors = outputs
            window_sums = sums_per_example(loss)
            spans = {name: tensor.cpu().numpy() for name, tensor in span_tensors.items()}
            records = []
            for index in indices:
                rows = np.flatnonzero(spans["question"] == index)
                question = Question.unpack(questions[index])
                question_spans = {name: values[rows] for name, values in spans.items()}
                question_sums = [window_sums[row] for row in rows]
                records.append(self._make_record(index, question, question_spans, question_sums))
            return records

        def show_example(index: int, record: Record) -> Sample:
            question = Question.unpack(questions[index])
            references: Sequence[str] = ()
            if question.answers is not None:
                references = question.answers or [_NO_ANSWER]
            return Sample(record["answer"] or _NO_ANSWER, references=references, prompt=question.question)

        return Evaluation(
            len(questions),
            batch,
            setup.make_eval_step(model, score_windows),
            make_records,
            score=mean_scores,
            sample=show_example,
            example_scores=partial(example_means, "f1"),
        )

    def _make_record(
        self, index: int, question: Question, spans: dict[str, np.ndarray], window_sums: list[Record]
    ) -> Record:
        """Returns a question's prediction, from the best span and the loss of each of its windows."""
        start, end = choose_answer(spans, self.null_threshold if self.unanswerable else None)
        answer = question.context[start:end]
        return {
            "id": index if question.id is None else question.id,
            "answer": answer,
            "answer_start": start if answer else None,
            "_sums": score_answer(question, answer, window_sums, self.unanswerable),
        }

    def prediction(self, setup: Setup, model: nn.Module, query: Query) -> Evaluation:
        require(
            query.texts and all(text.strip() for text in query.texts),
            "Give text files as the contexts, and the question: --text='...'.",
        )
        contexts = {path: read_text(path) for path in query.paths}
        for path, context in contexts.items():
            require(context.strip(), f"{path} is empty.")
        pairs = [(path, text) for path in query.paths for text in query.texts]
        questions = PackedStrings(Question.from_texts(text, contexts[path]).pack() for path, text in pairs)
        evaluation = self._answer_questions(setup, model, questions)

        def make_records(indices: range, outputs: tuple[Loss, Batch]) -> list[Record]:
            records: list[Record] = []
            for index, record in zip(indices, evaluation.records(indices, outputs), strict=True):
                path, text = pairs[index]
                records.append(
                    {
                        "passage": str(path),
                        "text": text,
                        "answer": record["answer"],
                        "answer_start": record["answer_start"],
                    }
                )
            return records

        return Evaluation(len(pairs), evaluation.batch, evaluation.eval_step, make_records)
