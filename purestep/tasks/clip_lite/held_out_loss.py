"""CLIP-Lite's losses on held-out images, which depend on the weights alone.

Each image's captions, second view and noise are fixed by its index. The terms are computed once, from every
image's projected vectors, so the negatives don't depend on how the evaluation is cut into batches.

Shapes: B images in a batch, N in the split, P projection width.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep.core.keys import derive_seed
from purestep.core.losses import Mean
from purestep.data.order import Visit
from purestep.models.contrastive import ContrastiveModel, prior_losses
from purestep.tasks.clip_lite.dual_encoder import projected
from purestep.tasks.common.dataset import Examples
from purestep.tasks.common.supervised import fixed_rngs
from purestep.tasks.interface import Evaluation, Record, Scores, Setup


@dataclass(frozen=True)
class HeldOutLoss:
    """`contrast` is `jsd` or `info_nce`. An image's negatives come from a group of at most `group_size`."""

    contrast: Callable[[Tensor, Tensor, list[Tensor], Tensor], dict[str, Mean]]
    group_size: int
    prior_weight: float

    def added_to(
        self, retrieval: Evaluation, setup: Setup, model: ContrastiveModel, examples: Examples
    ) -> Evaluation:
        """Retrieval with its own scores unchanged, and the losses after them."""
        widths = {name: layers[0].weight.shape[1] for name, layers in dict[str, Any](model.priors).items()}
        has_views = "visual" in model.critics

        def batch(indices: range) -> dict[str, Any]:
            return retrieval.batch(indices) | _drawn(examples, indices, widths, has_views)

        def records(indices: range, outputs: tuple[Any, dict[str, Any]]) -> list[Record]:
            pairs = {name: (_array(a), _array(b)) for name, (a, b, _) in outputs[1]["pairs"].items()}
            tails = {name: list(map(_array, tail)) for name, (_, _, tail) in outputs[1]["pairs"].items()}
            priors = {name: losses.tolist() for name, losses in outputs[1]["priors"].items()}
            return [
                record
                | {
                    "_pairs": {name: (a[row], b[row]) for name, (a, b) in pairs.items()},
                    "_priors": {name: losses[row] for name, losses in priors.items()},
                    "_tails": {} if indices[row] else tails,
                }
                for row, record in enumerate(retrieval.records(indices, outputs[0]))
            ]

        return replace(
            retrieval,
            batch=batch,
            eval_step=setup.make_eval_step(model, _step),
            records=records,
            score=lambda records: retrieval.score(records) | self._scores(records),
        )

    def _scores(self, records: list[Record]) -> Scores:
        # Neighbours by name are often alike, and would be harder negatives than those in training.
        order = np.random.default_rng(derive_seed("evaluation", "negatives")).permutation(len(records))
        groups = [
            [records[i] for i in own]
            for own in np.array_split(order, math.ceil(len(order) / self.group_size))
        ]
        pairings = {name: self._pairing(name, groups, tail) for name, tail in records[0]["_tails"].items()}
        priors = {
            name: math.fsum(record["_priors"][name] for record in records) / len(records)
            for name in records[0]["_priors"]
        }
        total = (1 - self.prior_weight) * sum(pairings.values()) + self.prior_weight * sum(priors.values())
        return {"loss": total} | {f"loss_{name}": value for name, value in (pairings | priors).items()}

    def _pairing(self, name: str, groups: Sequence[list[Record]], tail: list[np.ndarray]) -> float:
        """The sum of its terms, each of which is its total over all groups, divided by its count."""
        weights = [torch.from_numpy(each) for each in tail]
        means = []
        for group in groups:
            a, b = (
                torch.from_numpy(np.stack([record["_pairs"][name][side] for record in group]))
                for side in (0, 1)
            )
            means.append(self.contrast(a, b, weights, ~torch.eye(len(group), dtype=torch.bool)))
        return sum(
            math.fsum(float(each[part].total) for each in means)
            / max(1, sum(int(each[part].count) for each in means))
            for part in means[0]
        )


def _drawn(examples: Examples, indices: range, widths: Mapping[str, int], has_views: bool) -> dict[str, Any]:
    """`captions` [B, 2] picks two of each image's rows among the batch's texts. They differ if it has two."""
    split, rngs = examples.split, fixed_rngs(indices)
    first = split.item_indices(indices[0]).start
    rows = [
        rng.permutation(split.item_indices(i))[[0, -1]] - first for i, rng in zip(indices, rngs, strict=True)
    ]
    drawn: dict[str, Any] = {"captions": torch.from_numpy(np.stack(rows)), "uniform": {}}
    for name, width in widths.items():
        drawn["uniform"][name] = torch.from_numpy(np.stack([rng.random(width, np.float32) for rng in rngs]))
    if has_views:
        drawn["other_view"] = examples.reader.for_training(list(map(Visit, indices, rngs)))[0]
    return drawn


def _step(model: ContrastiveModel, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Retrieval's outputs. And each pairing's two sides [B, P] and tail, and each prior's losses [B]."""
    image, texts = model.image_vector(batch), model.text_vector(batch["text"])
    text, other_text = texts[batch["captions"]].unbind(1)
    pairs = {"cross": (image, text), "textual": (text, other_text)}
    if "other_view" in batch:
        pairs["visual"] = (image, model.image_vector(batch["other_view"]))
    return projected(model.critics["cross"], image, texts), {
        "pairs": {name: projected(critic, *pairs[name]) for name, critic in model.critics.items()},
        "priors": {
            name: prior_losses(layers, image if name == "image_prior" else text, batch["uniform"][name])
            for name, layers in model.priors.items()
        },
    }


def _array(x: Tensor) -> np.ndarray:
    return x.float().cpu().numpy().copy()
