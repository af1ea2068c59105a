"""`purestep score` scores anybody's captions or answers. It loads no torch."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from purestep import __version__
from purestep.cli import flags
from purestep.cli.data_flags import add_data_flags, collect_data_settings
from purestep.cli.output import Output
from purestep.data.tables.reading_settings import ReadingSettings
from purestep.utils.errors import require
from purestep.utils.hashing import hash_json

_NO_CIDER_OF_ONE_IMAGE = "it weighs each n-gram by its rarity among the images, so one image always gives 0"


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    parser.add_argument(
        "predictions", type=Path, help="such as [{image_id, caption}] or [{question_id, answer}] in JSON"
    )
    parser.add_argument(
        "references", type=Path, help="captions or questions, in any format that --data takes"
    )
    parser.add_argument(
        "--tokenized", action="store_true", help="both are tokenised already: only split at spaces"
    )
    parser.add_argument("--subset", action="store_true", help="allow references that have no prediction")
    parser.add_argument("--meteor", action="store_true", help="add METEOR, which needs Java")
    parser.add_argument("--spice", action="store_true", help="add SPICE, which needs Java")
    flags.add_json(parser)
    add_data_flags(parser, with_images=False)


def run(arguments: Namespace) -> Output:
    """Scores the predictions that `arguments` name, with confidence intervals and a signature."""
    from purestep.data.formats.prediction_files import holds_answers
    from purestep.scoring.bootstrap import RESAMPLES

    settings = ReadingSettings(**collect_data_settings(arguments))
    if holds_answers(arguments.predictions, settings):
        fields = _score_answers(arguments, settings)
        heading = f"{fields['questions']} question(s)"
    else:
        fields = _score_captions(arguments, settings)
        heading = f"{fields['images']} image(s)"
    subset = "yes" if arguments.subset else "no"
    fields["signature"] += f"|subset:{subset}|bootstrap:{RESAMPLES}|purestep:{__version__}"
    return Output(fields, "\n".join([heading, *_format_scores(fields), f"Signature: {fields['signature']}"]))


def _format_scores(fields: dict[str, Any]) -> list[str]:
    width = 2 + max(map(len, fields["scores"]))
    lines = []
    for name, value in fields["scores"].items():
        text = f"unavailable: {fields['unavailable'][name]}" if value is None else f"{value:.6f}"
        if name in fields["intervals"]:
            low, high = fields["intervals"][name]
            text += f"  95%: {low:.4f} to {high:.4f}"
        lines.append(f"{name:{width}}{text}")
    return lines


def _score_captions(arguments: Namespace, settings: ReadingSettings) -> dict[str, Any]:
    from purestep.data.formats.prediction_files import pair_captions
    from purestep.scoring.bootstrap import bootstrap_intervals
    from purestep.scoring.captions import caption_statistics, corpus_scores
    from purestep.scoring.java import JAVA_SCORES, ScoreUnavailableError, compute_java_score

    candidates, entries = pair_captions(
        arguments.predictions, arguments.references, arguments.subset, settings
    )
    references = [entry.items for entry in entries]
    images = len(candidates)
    statistics = caption_statistics(candidates, references, arguments.tokenized)
    scores: dict[str, float | None] = {**corpus_scores(statistics.mean(0), images)}
    unavailable = {}
    if images == 1:
        scores["cider"] = None
        unavailable["cider"] = _NO_CIDER_OF_ONE_IMAGE
    for name in JAVA_SCORES:
        if getattr(arguments, name):
            try:
                scores[name] = compute_java_score(name, candidates, references, arguments.tokenized)
            except ScoreUnavailableError as reason:
                scores[name] = None
                unavailable[name] = str(reason)

    fewest, most = min(map(len, references)), max(map(len, references))
    counts = str(most) if fewest == most else f"{fewest}-{most}"
    tokens = "spaces" if arguments.tokenized else "ptb+unicode+clusters"
    digest = _digest_references((entry.id, entry.items) for entry in entries)
    return {
        "images": images,
        "scores": scores,
        "intervals": bootstrap_intervals(statistics, lambda means: corpus_scores(means, images))
        if images > 1
        else {},
        "unavailable": unavailable,
        "signature": f"images:{images}|references:{counts}|digest:{digest}|tokens:{tokens}|cider:d,corpus",
    }


def _score_answers(arguments: Namespace, settings: ReadingSettings) -> dict[str, Any]:
    import numpy as np

    from purestep.data.formats.prediction_files import pair_answers
    from purestep.scoring.answers import accuracy_by_type, answer_accuracy
    from purestep.scoring.bootstrap import bootstrap_intervals
    from purestep.scoring.java import JAVA_SCORES

    caption_flags = [f"--{name}" for name in ("tokenized", *JAVA_SCORES) if getattr(arguments, name)]
    require(
        not caption_flags,
        f"{' and '.join(caption_flags)}: that is for captions, and {arguments.predictions} holds answers.",
    )
    answers, questions = pair_answers(arguments.predictions, arguments.references, arguments.subset, settings)
    accuracies = [
        answer_accuracy(answer, question["answers"], question.get("options", ()))
        for answer, question in zip(answers, questions, strict=True)
    ]
    digest = _digest_references((question["id"], question["answers"]) for question in questions)
    return {
        "questions": len(answers),
        "scores": accuracy_by_type(accuracies, [question.get("type") for question in questions]),
        "intervals": bootstrap_intervals(np.array(accuracies)[:, None], lambda means: {"accuracy": means[0]}),
        "unavailable": {},
        "signature": f"questions:{len(answers)}|digest:{digest}|tokens:unicode|accuracy:exact+vqa",
    }


def _digest_references(references: Iterable[tuple[object, Sequence[str]]]) -> str:
    """Digests each example's id with its texts. Order, folders and the encoding of accents don't count."""
    from purestep.data.formats.entries import strip_image_suffix
    from purestep.utils.words import UNICODE

    rows = []
    for example_id, texts in references:
        name = strip_image_suffix(str(example_id).rpartition("/")[2])
        rows.append((UNICODE.compose_accents(name), sorted(map(UNICODE.compose_accents, texts))))
    return hash_json(sorted(rows), digits=12)
