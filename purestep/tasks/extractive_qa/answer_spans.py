"""From the start and end scores of a question's windows to its loss, its answer and that answer's scores.

Shapes: W windows, T tokens.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Loss
from purestep.data.text.spans import Question
from purestep.scoring.answers import score_extracted_answer
from purestep.tasks.common.example_losses import cross_entropy_and_accuracy
from purestep.tasks.interface import Record


def span_loss(logits: Tensor, target: Tensor) -> Loss:
    """Returns each window's two cross-entropies over its positions, as a per-example loss.

    Args:
        logits: float32 [W, T, 2], each token's start and end score.
        target: int64 [W, 2], the positions of the answer's first and last token, or IGNORED.
    """
    start_loss, _ = cross_entropy_and_accuracy(logits[..., 0], target[:, 0])
    end_loss, _ = cross_entropy_and_accuracy(logits[..., 1], target[:, 1])
    return Loss({"loss_start": start_loss, "loss_end": end_loss})


def find_best_spans(logits: Tensor, starts: Tensor, ends: Tensor, max_length: int) -> dict[str, Tensor]:
    """Returns the span of each window whose start and end scores have the highest sum.

    Args:
        logits: float32 [W, T, 2], each token's start and end score.
        starts: int64 [W, T], each token's first character in the context.
        ends: int64 [W, T], the character after each token's last, or 0 if no answer may start or end there.
        max_length: the most tokens in a span.

    Returns:
        The span's "score", its "start" and "end" in characters, and the score "null" for no answer. All
        are [W].
    """
    start_scores, end_scores = logits.masked_fill((ends == 0)[..., None], -torch.inf).unbind(2)
    max_length = min(max_length, logits.shape[1])
    # [W, T, max_length]: for each first token, the end scores of itself and of the tokens after it.
    following = F.pad(end_scores, (0, max_length - 1), value=-torch.inf).unfold(1, max_length, 1)
    score, best = (start_scores[..., None] + following).flatten(1).max(1)
    first_token = best[:, None] // max_length
    # The clamp is for weights that aren't finite, whose NaN would win also past the last token.
    last_token = (first_token + best[:, None] % max_length).clamp(max=logits.shape[1] - 1)
    return {
        "score": score,
        "start": starts.gather(1, first_token)[:, 0],
        "end": ends.gather(1, last_token)[:, 0],
        "null": logits[:, 0].sum(1),
    }


def choose_answer(spans: dict[str, np.ndarray], null_threshold: float | None) -> tuple[int, int]:
    """Returns the start and the end of a question's answer in characters, or (0, 0) for no answer.

    Args:
        spans: what `find_best_spans` returns for the question's windows.
        null_threshold: how much more than the best span no answer must score. None if there always is one.
    """
    best = spans["score"].argmax()
    # A window that lacks the answer is right to say so. The one that is least sure of it counts.
    if null_threshold is not None and spans["null"].min() > spans["score"][best] + null_threshold:
        return 0, 0
    return int(spans["start"][best]), int(spans["end"][best])


def score_answer(question: Question, answer: str, window_sums: list[Record], unanswerable: bool) -> Record:
    """Returns the "_sums" of a question's record: its exact match, its F1 and its windows' losses.

    Args:
        question: has the right answers, if they are known.
        answer: the predicted text.
        window_sums: what `sums_per_example` gives for each of its windows.
        unanswerable: whether questions with and without an answer also get scores of their own.
    """
    is_in_group = {"": question.answers is not None}
    if unanswerable:
        is_in_group["_answerable"] = bool(question.answers)
        is_in_group["_unanswerable"] = question.answers == []
    scores = score_extracted_answer(answer, question.answers or [])
    sums = {}
    for group, is_member in is_in_group.items():
        for name, score in scores.items():
            if (name, group) != ("f1", "_unanswerable"):  # That would equal the exact match.
                sums[f"{name}{group}"] = (score, 1, 0.0) if is_member else (0.0, 0, 0.0)
    for name in window_sums[0]:
        totals, counts, weights = zip(*(window[name] for window in window_sums), strict=True)
        sums[name] = (math.fsum(totals), sum(counts), weights[0])
    return sums
