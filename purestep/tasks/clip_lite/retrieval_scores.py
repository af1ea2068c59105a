"""The recalls of retrieval between all of a split's images and captions.

An image's record holds its projected "_image" [P] and the "_texts" [captions, P] of its captions. The first
record also holds the critic's "_tail". Shapes: B images, N captions, P projection width.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from purestep.models.contrastive import compare_all
from purestep.tasks.interface import Record, Scores

_RECALL_AT = (1, 5, 10)
_PAIRS_AT_ONCE = 1 << 16  # An MLP critic holds a hidden vector for each pair.


class _Ranks(NamedTuple):
    """How many wrong matches come before the first right one.

    Attributes:
        text_to_image: int64 [N], for each caption.
        image_to_text: int64 [B], for each image.
        image_of_caption: int64 [N], the image that each caption belongs to.
    """

    text_to_image: Tensor
    image_to_text: Tensor
    image_of_caption: Tensor


def score_retrieval(records: list[Record]) -> Scores:
    """Returns the recalls of the `records` at 1, 5 and 10 in both directions, and their mean as "recall"."""
    ranks = _rank_matches(records)
    directions = {"text_to_image": ranks.text_to_image, "image_to_text": ranks.image_to_text}
    scores = {}
    for direction, direction_ranks in directions.items():
        for k in _RECALL_AT:
            scores[f"{direction}_r{k}"] = float((direction_ranks < k).double().mean())
    return {"recall": float(np.mean(list(scores.values()))), **scores}


def recall_per_image(records: list[Record]) -> tuple[str, list[float]]:
    """Returns a score's name, and for each of the `records` the share of its captions that find it in 10."""
    ranks = _rank_matches(records)
    hits = np.bincount(ranks.image_of_caption, ranks.text_to_image < 10)
    return "text_to_image_r10", (hits / np.bincount(ranks.image_of_caption)).tolist()


def _rank_matches(records: list[Record]) -> _Ranks:
    """Compares every image with every caption."""
    images = torch.from_numpy(np.stack([record["_image"] for record in records]))
    texts = torch.from_numpy(np.concatenate([record["_texts"] for record in records]))
    tail = [torch.from_numpy(weight) for weight in records[0]["_tail"]]
    image_of_caption = torch.repeat_interleave(torch.tensor([len(record["_texts"]) for record in records]))

    images_at_once = max(1, _PAIRS_AT_ONCE // len(texts)) if tail else len(images)
    scores = torch.cat([compare_all(part, texts, tail) for part in images.split(images_at_once)])  # [B, N]
    is_right = image_of_caption == torch.arange(len(images))[:, None]
    right_image_scores = scores[image_of_caption, torch.arange(len(texts))]
    best_right_text_scores = scores.masked_fill(~is_right, -torch.inf).amax(1, keepdim=True)
    # With "not less", a tie counts against the right match, and so does a NaN.
    return _Ranks(
        text_to_image=(~(scores < right_image_scores) & ~is_right).sum(0),
        image_to_text=(~(scores < best_right_text_scores) & ~is_right).sum(1),
        image_of_caption=image_of_caption,
    )
