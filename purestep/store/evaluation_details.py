"""Collects what a report shows of a stage's final evaluation: each example's score, and a gallery.

The run stores these in `details/`, so that a report needs neither the data nor a model.
"""

import base64
import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from purestep.store.migrations import FORMAT_VERSION
from purestep.task import Evaluation, Record

GALLERY_SIZE = 200
_THUMBNAIL_SIDE = 160


def collect_details(evaluation: Evaluation, records: list[Record], split: str, step: int) -> dict[str, Any]:
    """Returns the content of a file in `details/`.

    Args:
        evaluation: the evaluation that has been run.
        records: its record of each example.
        split: the name of the examples' split.
        step: the step of the state that was evaluated.
    """
    gallery = []
    if evaluation.sample:
        for index, record in enumerate(records[:GALLERY_SIZE]):
            text, pixels, references, prompt = evaluation.sample(index, record)
            jpeg = None if pixels is None else _encode_thumbnail(pixels)
            gallery.append({"text": text, "references": list(references), "prompt": prompt, "jpeg": jpeg})
    details = {"format_version": FORMAT_VERSION, "split": split, "step": step, "score": None, "scores": []}
    if evaluation.example_scores:
        details |= _score_examples(evaluation.example_scores, records, evaluation.scored)
    if evaluation.usual_scores:
        details["usual"] = _score_examples(evaluation.usual_scores, records, evaluation.scored)
    return details | {"gallery": gallery}


def _score_examples(
    score_each: Callable[[list[Record]], tuple[str, Sequence[float]]],
    records: list[Record],
    scored: Sequence[int] | None,
) -> dict[str, Any]:
    """Returns the score's name and each example's score, which is None unless it is `scored` and finite."""
    if scored is None:
        name, scores = score_each(records)
    else:
        name, scores = score_each([records[index] for index in scored])
        by_index = dict(zip(scored, scores, strict=True))
        scores = [by_index.get(index, math.nan) for index in range(len(records))]
    return {"score": name, "scores": [float(score) if math.isfinite(score) else None for score in scores]}


def _encode_thumbnail(pixels: np.ndarray) -> str:
    """Returns a small JPEG of uint8 [height, width, 3], in Base64."""
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85, subsampling=0)
    return base64.b64encode(jpeg.getvalue()).decode()
