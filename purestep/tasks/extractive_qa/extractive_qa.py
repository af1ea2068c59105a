"""Extractive question answering: which span of a context answers a question, if any?

Shapes: W windows, T tokens, H the encoder's width.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.losses import Loss
from purestep.data.passages import read_passages
from purestep.data.splits import Data
from purestep.data.text.spans import Question
from purestep.data.text.vocabulary import Vocabulary
from purestep.data.text.windows import Window, Windows
from purestep.scoring.spans import span_scores
from purestep.tasks.common.dataset import text_digest
from purestep.tasks.common.terms import (
    IGNORED,
    classified,
    example_means,
    mean_scores,
    padded,
    summed,
    sums_per_example,
)
from purestep.tasks.common.text import Text, new_positions
from purestep.tasks.common.text_limits import CEILING, Lengths, TextLimit
from purestep.tasks.common.text_pairs import EpochFiles, add_gap_token_, encoder_inputs, pair_batch
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Setup, Sources, Task, Training
from purestep.utils.errors import listed, require, require_int, some
from purestep.utils.files import read_text
from purestep.utils.progress import Progress
from purestep.utils.strings import Strings

log = logging.getLogger("purestep")

Batch = dict[str, Tensor]

_USUAL_WINDOW = 384

# What the masked language models of `transformers` call their encoders.
_BASE_MODELS = ("albert", "bert", "deberta", "distilbert", "electra", "model", "mpnet", "roberta")


@dataclass(frozen=True)
class ExtractiveQa(Task):
    """Marks the answer to a question in its context, with a start and an end score for each token.

    A context is read in windows of `Text.max_length` tokens, by default 384, that share `overlap` tokens.
    A question stays whole, unless `max_question_length` cuts it. A predicted answer has at most
    `max_answer_length` tokens.

    If no window holds a training answer whole, one is added around it. Without `answer_windows`, the
    question is left out instead.

    With `unanswerable`, as for SQuAD 2.0, a context may hold no answer. The model then gives none if that
    scores more than `null_threshold` above the best span.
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

    def _splits(self, setup: Setup, whole: bool = False) -> dict[str, list[Strings]]:
        require(list(setup.stage.train_on) == ["train"], "ExtractiveQa trains on the train split alone.")
        passages = setup.memoize(
            ("passages", self.data, whole), lambda: read_passages(setup.data, self.data, whole)
        )
        if passages.plan and passages.plan not in setup.readings:
            setup.readings.append(passages.plan)
        return passages.splits

    def _training_files(self, setup: Setup) -> list[Strings]:
        splits = self._splits(setup)
        require(
            "train" in splits,
            f"{setup.data or 'The built-in data'} has no questions left to train on, beside those "
            f"for {' and '.join(splits)}.",
        )
        return splits["train"]

    def sources(self, setup: Setup) -> Sources:
        self._training_files(setup)
        return {
            f"{name}/{n}": {"questions": text_digest(list(map(text_digest, questions)))}
            for name, files in self._splits(setup).items()
            for n, questions in enumerate(files, 1)
        }

    def example_digests(self, setup: Setup, split: str) -> list[list[str]]:
        questions = map(Question.unpacked, chain(*self._splits(setup, split == "all").get(split, [])))
        return [[text_digest((question.question, question.context))] for question in questions]

    def _vocabulary(self, setup: Setup) -> Vocabulary:
        def texts() -> Iterable[str]:
            questions = map(Question.unpacked, self._training_files(setup)[0])
            return dict.fromkeys(chain.from_iterable((x.question, x.context) for x in questions))

        return self.text.vocabulary(setup, texts)

    def _positions(self, setup: Setup) -> int:
        """Returns the most tokens that the encoder takes."""
        if self.text.name:
            return self.text.published_positions(setup) or max(CEILING, self.text.max_length or 0)
        return new_positions(self.text.max_length or 0)

    def _windows(self, setup: Setup) -> Windows:
        length = self.text.max_length or min(_USUAL_WINDOW, self._positions(setup))
        windows = Windows(self._vocabulary(setup), length, self.overlap, self.max_question_length)
        room = min(windows.least_room(), length - windows.vocabulary.separators - 3)
        require(
            room > self.overlap,
            f"Text.max_length={length} leaves {max(0, room)} tokens for the context beside a question of "
            f"{self.max_question_length or 1}, which must be more than the overlap of {self.overlap}. Raise "
            "it, or lower ExtractiveQa.overlap or max_question_length.",
        )
        return windows

    def _check_questions(self, setup: Setup, title: str, questions: Strings) -> None:
        """Refuses those that leave the encoder too little room for a context, or logs how many are cut."""
        windows, setting = self._windows(setup), "ExtractiveQa.max_question_length"
        specials = windows.vocabulary.separators + 2
        most = (
            self.max_question_length or min(self._positions(setup), CEILING) - windows.least_room() - specials
        )
        tokens = [len(windows.vocabulary.pieces(Question.unpacked(x).question)) for x in questions]
        # A question that is cut doesn't make its windows longer.
        cut_to = max(1, windows.max_length - windows.least_room() - specials)
        TextLimit(setting, most, most, cuts=self.max_question_length is not None, advised=cut_to).check(
            Lengths(title, tokens, lambda index: _name(Question.unpacked(questions[index])))
        )

    def _training_windows(self, windows: Windows, question: Question) -> list[Window]:
        """Returns the question's windows, or none if they would all say wrongly that it has no answer."""
        regular = list(windows.of(question))
        if _is_taught(question, regular):
            return regular
        added = windows.around_answer(question) if self.answer_windows else None
        return [*regular, added] if added else []

    def _window_starts(self, setup: Setup) -> list[np.ndarray]:
        """For each training file: how many windows come before each question, and then how many it has."""

        def count(questions: Strings) -> np.ndarray:
            windows, counts, lost = self._windows(setup), [], []
            with Progress("cutting windows", len(questions), "questions") as progress:
                for question in map(Question.unpacked, questions):
                    self._require_trainable(question, "train")
                    counts.append(len(self._training_windows(windows, question)))
                    lost += [] if counts[-1] else [question]
                    progress.advance()
            if lost:
                problem = f"No window holds the whole answer to {len(lost)} training question(s)"
                require(
                    any(counts) and not self.answer_windows,
                    f"{problem}:{listed([_why_lost(windows, question) for question in lost])}\nCorrect them, "
                    f"raise Text.max_length up to the encoder's {self._positions(setup)} positions, or leave "
                    "them out with ExtractiveQa.answer_windows=False.",
                )
                log.warning(f"{problem}: {some(list(map(_name, lost)), 3)}. They are left out.")
            log.info(f"{len(questions):,} training questions are read in {sum(counts):,} windows.")
            return np.cumsum([0, *counts])

        def count_all() -> list[np.ndarray]:
            for split, files in self._splits(setup).items():
                for questions in files:
                    self._check_questions(setup, f"{split} questions", questions)
            return list(map(count, self._training_files(setup)))

        return setup.memoize((self, "windows"), count_all)

    def _require_trainable(self, question: Question, split: str) -> None:
        require(
            question.answers is not None,
            f"The {split} question {_name(question)} has no field for answers. If the data calls it "
            "something else, give --columns=answer=NAME.",
        )
        require(
            question.answers or self.unanswerable,
            f"The {split} question {_name(question)} has no answer. If some contexts hold none, as in "
            "SQuAD 2.0, bind ExtractiveQa.unanswerable=True.",
        )

    def examples(self, setup: Setup) -> int:
        return round(float(np.mean([starts[-1] for starts in self._window_starts(setup)])))

    def model(self, setup: Setup) -> nn.ModuleDict:
        vocabulary = self._vocabulary(setup)
        # As this kind, an encoder comes without a pooler, and with its head if it was tuned for the task.
        network = self.text.network(setup, vocabulary, "AutoModelForQuestionAnswering")
        add_gap_token_(network, vocabulary)  # It is never read, but Gapped Text's word table then fits.
        head = getattr(network, "qa_outputs", None)
        head = head if isinstance(head, nn.Linear) else nn.Linear(network.config.hidden_size, 2)
        head.register_parameter("bias", None)  # It would add the same to every token's score.
        return nn.ModuleDict({"encoder": network.base_model, "qa_outputs": head})

    def _batch(self, setup: Setup, windows: Sequence[Window]) -> Batch:
        """`target` [W, 2] has the positions of the answer's first and last token."""
        rows = [window.tokens for window in windows]
        limit = TextLimit("Text.max_length", self._windows(setup).max_length, self._positions(setup))
        inputs = pair_batch(setup, rows, self._vocabulary(setup), limit)
        return inputs | {"target": torch.tensor([window.target for window in windows])}

    def logits(self, model: Any, batch: Batch) -> Tensor:
        """The start and end scores [W, T, 2]. Padding gets -inf, so that it doesn't change the loss."""
        hidden = model.encoder(**encoder_inputs(model.encoder, batch)).last_hidden_state
        return model.qa_outputs(hidden).float().masked_fill(batch["visible"][..., None] == 0, -torch.inf)

    def training(self, setup: Setup, model: nn.Module) -> Training:
        files, starts, windows = self._training_files(setup), self._window_starts(setup), self._windows(setup)
        for question in chain.from_iterable(self._splits(setup).get("val", [])):
            self._require_trainable(Question.unpacked(question), "val")
        epochs = EpochFiles(setup, [int(own[-1]) for own in starts])

        def window(file: int, example: int) -> Window:
            index = int(np.searchsorted(starts[file], example, "right")) - 1
            question = Question.unpacked(files[file][index])
            return self._training_windows(windows, question)[example - starts[file][index]]

        def batch(step: int, shard: int) -> Batch:
            chosen = [(file, visit.example) for file, visit in epochs.visits(step, shard)]
            numbers = torch.tensor([epochs.number(*each) for each in chosen])
            return self._batch(setup, [window(*each) for each in chosen]) | {"example": numbers}

        train_step = setup.make_train_step(
            model,
            lambda model, batch: summed(_loss(self.logits(model, batch), batch["target"])),
            lambda batch: dict.fromkeys(("loss_start", "loss_end"), len(batch["target"])),
        )
        return Training(lambda: setup.init_state(model), batch, train_step, epochs.name)

    def evaluation(self, setup: Setup, model: nn.Module, split: str) -> Evaluation | None:
        files = self._splits(setup, split == "all").get(split)
        if files is None:
            return None
        return self._answering(setup, model, files[0] if len(files) == 1 else Strings(chain(*files)))

    def _answering(self, setup: Setup, model: nn.Module, questions: Strings) -> Evaluation:
        windows, most = self._windows(setup), setup.stage.eval_batch_size
        self._check_questions(setup, "questions", questions)

        def batch(indices: range) -> Batch:
            rows, owners = [], []
            for index in indices:
                question = Question.unpacked(questions[index])
                own = list(windows.of(question))
                is_scored = question.answers is not None and _is_taught(question, own)
                rows += own if is_scored else [window._replace(target=(IGNORED, IGNORED)) for window in own]
                owners += [index] * len(own)
            inputs = self._batch(setup, rows)
            starts, ends = (
                padded([[pair[side] for pair in row.offsets] for row in rows], 0, inputs["tokens"].shape[1])
                for side in (0, 1)
            )
            return inputs | {"starts": starts, "ends": ends, "question": torch.tensor(owners)}

        def step(model: Any, batch: Batch) -> tuple[Loss, Batch]:
            # One question may have any number of windows, so they too are run a batch at a time.
            firsts = range(0, len(batch["tokens"]), most)
            parts = [{name: x[first : first + most] for name, x in batch.items()} for first in firsts]
            logits = torch.cat([self.logits(model, part) for part in parts])
            found = _best_spans(logits, batch["starts"], batch["ends"], self.max_answer_length)
            return _loss(logits, batch["target"]), found | {"question": batch["question"]}

        def records(indices: range, outputs: tuple[Loss, Batch]) -> list[Record]:
            sums, found = (
                sums_per_example(outputs[0]),
                {name: x.cpu().numpy() for name, x in outputs[1].items()},
            )
            own = [np.flatnonzero(found["question"] == index) for index in indices]
            return [
                self._record(
                    index,
                    Question.unpacked(questions[index]),
                    {name: x[rows] for name, x in found.items()},
                    [sums[row] for row in rows],
                )
                for index, rows in zip(indices, own, strict=True)
            ]

        def sample(index: int, record: Record) -> Sample:
            question, none = Question.unpacked(questions[index]), "(no answer)"
            references = () if question.answers is None else question.answers or [none]
            return Sample(record["answer"] or none, None, references, question.question)

        eval_step = setup.make_eval_step(model, step)
        return Evaluation(
            len(questions), batch, eval_step, records, mean_scores, sample, partial(example_means, "f1")
        )

    def _record(
        self, index: int, question: Question, found: dict[str, np.ndarray], sums: list[Record]
    ) -> Record:
        """From the best span and the loss of each of the question's windows."""
        best = found["score"].argmax()
        start, end = int(found["start"][best]), int(found["end"][best])
        # A window that lacks the answer is right to say so. The one that is least sure of it counts.
        if self.unanswerable and found["null"].min() > found["score"][best] + self.null_threshold:
            start = end = 0
        answer, is_scored = question.context[start:end], question.answers is not None
        groups = {"": is_scored}
        if self.unanswerable:
            groups |= {"_answerable": bool(question.answers), "_unanswerable": question.answers == []}
        scores = span_scores(answer, question.answers or [])
        means = {
            f"{name}{group}": (score * is_in, int(is_in), 0.0)
            for group, is_in in groups.items()
            for name, score in scores.items()
            if (name, group) != ("f1", "_unanswerable")  # It equals the exact match.
        }
        for name in sums[0]:
            totals, counts, weights = zip(*(window[name] for window in sums), strict=True)
            means[name] = (math.fsum(totals), sum(counts), weights[0])
        return {
            "id": index if question.id is None else question.id,
            "answer": answer,
            "answer_start": start if answer else None,
            "_sums": means,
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
        answering = self._answering(
            setup, model, Strings(Question.of(text, contexts[path]).packed() for path, text in pairs)
        )

        def records(indices: range, outputs: tuple[Loss, Batch]) -> list[Record]:
            return [
                {"passage": str(pairs[i][0]), "text": pairs[i][1]}
                | {name: own[name] for name in ("answer", "answer_start")}
                for i, own in zip(indices, answering.records(indices, outputs), strict=True)
            ]

        return Evaluation(len(pairs), answering.batch, answering.eval_step, records)


def _name(question: Question) -> str:
    return f"{question.question!r:.80}" + f" (id {question.id})" * (question.id is not None)


def _why_lost(windows: Windows, question: Question) -> str:
    length = windows.length_for_answer(question)
    if length is None:
        return f"{_name(question)} has an answer without any token."
    if length <= windows.max_length:
        return f"{_name(question)} has an answer that lies across two windows."
    return f"{_name(question)} needs Text.max_length={length}."


def _is_taught(question: Question, windows: list[Window]) -> bool:
    """False if the question has an answer, and yet each window's target would say that it has none."""
    return question.span is None or any(window.target != (0, 0) for window in windows)


def _loss(logits: Tensor, target: Tensor) -> Loss:
    """Each window's two cross-entropies over positions, for logits [W, T, 2] and a target [W, 2]."""
    start, end = (classified(logits[..., side], target[:, side])[0] for side in (0, 1))
    return Loss({"loss_start": start, "loss_end": end})


def _best_spans(logits: Tensor, starts: Tensor, ends: Tensor, longest: int) -> Batch:
    """Each window's best span: its `score`, and its `start` and `end` in characters, all [W].

    `null` [W] is the score for no answer. `starts` and `ends` [W, T] are the tokens' offsets.
    """
    first, last = logits.masked_fill((ends == 0)[..., None], -torch.inf).unbind(2)
    longest = min(longest, logits.shape[1])
    following = nn.functional.pad(last, (0, longest - 1), value=-torch.inf).unfold(1, longest, 1)
    score, best = (first[..., None] + following).flatten(1).max(1)
    position = best[:, None] // longest
    # The clamp is for weights that aren't finite, whose NaN would win also past the last token.
    final = (position + best[:, None] % longest).clamp(max=logits.shape[1] - 1)
    return {
        "score": score,
        "start": starts.gather(1, position)[:, 0],
        "end": ends.gather(1, final)[:, 0],
        "null": logits[:, 0].sum(1),
    }
