"""Scores anybody's captions or answers. It imports no torch."""

import hashlib
import json
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from purestep import __version__
from purestep.cli.data_flags import reading_settings
from purestep.cli.output import Output
from purestep.data.formats.entries import stem
from purestep.data.formats.results import holds_answers, paired_answers, paired_captions
from purestep.data.tables.stated import Stated
from purestep.scoring.answers import accuracy_by_type, answer_accuracy
from purestep.scoring.bootstrap import RESAMPLES, intervals
from purestep.scoring.captions import caption_statistics, corpus_scores
from purestep.scoring.java import JAVA_SCORES, Unavailable, java_score
from purestep.utils.errors import require
from purestep.utils.words import UNICODE


def run(arguments: Namespace) -> Output:
    stated = Stated(**reading_settings(arguments))
    is_vqa = holds_answers(arguments.predictions, stated)
    fields = (_answers if is_vqa else _captions)(arguments, stated)
    fields["signature"] += (
        f"|subset:{'yes' if arguments.subset else 'no'}|bootstrap:{RESAMPLES}|purestep:{__version__}"
    )
    width = 2 + max(map(len, fields["scores"]))
    lines = [f"{fields['questions']} question(s)" if is_vqa else f"{fields['images']} image(s)"]
    for name, value in fields["scores"].items():
        shown = f"unavailable: {fields['unavailable'][name]}" if value is None else f"{value:.6f}"
        interval = (
            "  95%: {:.4f} to {:.4f}".format(*fields["intervals"][name])
            if name in fields["intervals"]
            else ""
        )
        lines.append(f"{name:{width}}{shown}{interval}")
    return Output(fields, "\n".join([*lines, f"Signature: {fields['signature']}"]))


def _captions(arguments: Namespace, stated: Stated) -> dict[str, Any]:
    candidates, entries = paired_captions(
        arguments.predictions, arguments.references, arguments.subset, stated
    )
    references = [entry.items for entry in entries]
    statistics, images = caption_statistics(candidates, references, arguments.tokenized), len(candidates)
    scores: dict[str, float | None] = {**corpus_scores(statistics.mean(0), images)}
    unavailable = {}
    if images == 1:
        scores["cider"] = None
        unavailable["cider"] = (
            "it weighs each n-gram by its rarity among the images, so one image always gives 0"
        )
    for name in (name for name in JAVA_SCORES if getattr(arguments, name)):
        try:
            scores[name] = java_score(name, candidates, references, arguments.tokenized)
        except Unavailable as reason:
            scores[name], unavailable[name] = None, str(reason)
    counts = "-".join(map(str, sorted({min(map(len, references)), max(map(len, references))})))
    tokens = "spaces" if arguments.tokenized else "ptb+unicode+clusters"
    digest = _digest((entry.id, entry.items) for entry in entries)
    return {
        "images": images,
        "scores": scores,
        "intervals": intervals(statistics, lambda means: corpus_scores(means, images)) if images > 1 else {},
        "unavailable": unavailable,
        "signature": f"images:{images}|references:{counts}|digest:{digest}|tokens:{tokens}|cider:d,corpus",
    }


def _answers(arguments: Namespace, stated: Stated) -> dict[str, Any]:
    flags = [f"--{name}" for name in ("tokenized", *JAVA_SCORES) if getattr(arguments, name)]
    require(
        not flags, f"{' and '.join(flags)}: that is for captions, and {arguments.predictions} holds answers."
    )
    answers, items = paired_answers(arguments.predictions, arguments.references, arguments.subset, stated)
    accuracies = [
        answer_accuracy(answer, item["answers"], item.get("options", ()))
        for answer, item in zip(answers, items, strict=True)
    ]
    digest = _digest((item["id"], item["answers"]) for item in items)
    return {
        "questions": len(answers),
        "scores": accuracy_by_type(accuracies, [item.get("type") for item in items]),
        "intervals": intervals(np.array(accuracies)[:, None], lambda means: {"accuracy": means[0]}),
        "unavailable": {},
        "signature": f"questions:{len(answers)}|digest:{digest}|tokens:unicode|accuracy:exact+vqa",
    }


def _digest(references: Iterable[tuple[object, Sequence[str]]]) -> str:
    """Of each example's id with its texts. Order, folders and the encoding of accents don't count."""
    rows = sorted(
        (UNICODE.composed(stem(str(name).rpartition("/")[2])), sorted(map(UNICODE.composed, texts)))
        for name, texts in references
    )
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:12]
