"""What a report shows of a stage's final evaluation: each example's score, and a gallery."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from purestep.store.migrations import FORMAT_VERSION
from purestep.tasks.interface import Evaluation, Record

GALLERY_SIZE = 200
_THUMBNAIL_SIDE = 160


def details(evaluation: Evaluation, records: list[Record], split: str, step: int) -> dict[str, Any]:
    """Stored with the run, so that a report needs neither the data nor a model."""

    def named_scores(score_each: Callable[[list[Record]], tuple[str, Sequence[float]]]) -> dict[str, Any]:
        if evaluation.scored is None:
            return _named(*score_each(records))
        name, scores = score_each([records[index] for index in evaluation.scored])
        by_index = dict(zip(evaluation.scored, scores, strict=True))
        return _named(name, [by_index.get(index, math.nan) for index in range(len(records))])

    gallery = []
    for index, record in enumerate(records[:GALLERY_SIZE] if evaluation.sample else ()):
        assert evaluation.sample is not None
        text, pixels, references, prompt = evaluation.sample(index, record)
        gallery.append(
            {"text": text, "references": list(references), "prompt": prompt, "jpeg": _thumbnail(pixels)}
        )
    return {
        "format_version": FORMAT_VERSION,
        "split": split,
        "step": step,
        **(named_scores(evaluation.example_scores) if evaluation.example_scores else _named(None, [])),
        **({"usual": named_scores(evaluation.usual_scores)} if evaluation.usual_scores else {}),
        "gallery": gallery,
    }


def _named(name: str | None, scores: Sequence[float]) -> dict[str, Any]:
    return {"score": name, "scores": [float(score) if math.isfinite(score) else None for score in scores]}


def _thumbnail(pixels: np.ndarray | None) -> str | None:
    if pixels is None:
        return None
    image, jpeg = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(jpeg, "JPEG", quality=85, subsampling=0)
    return base64.b64encode(jpeg.getvalue()).decode()
