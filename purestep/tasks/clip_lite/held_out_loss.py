"""CLIP-Lite's losses on held-out images, which depend on the weights alone.

Each image's captions, second view and noise are fixed by its index. The terms are computed once, from every
image's projected vectors, so the negatives don't depend on how the evaluation is cut into batches.

Shapes: B images in a batch, P projection width.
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
from purestep.models.contrastive import ContrastiveModel, compute_prior_losses
from purestep.tasks.clip_lite.dual_encoder import Projections, copy_to_numpy, project_pair
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.supervised import make_evaluation_rngs
from purestep.tasks.interface import Evaluation, Record, Scores, Setup


@dataclass(frozen=True)
class HeldOutLoss:
    """How the validation loss is computed.

    Attributes:
        contrast: `jsd` or `info_nce`.
        group_size: an image's negatives come from a group of at most so many images.
        prior_weight: the weight of the priors in the loss.
    """

    contrast: Callable[[Tensor, Tensor, list[Tensor], Tensor], dict[str, Mean]]
    group_size: int
    prior_weight: float

    def add_to(
        self, retrieval: Evaluation, setup: Setup, model: ContrastiveModel, examples: Examples
    ) -> Evaluation:
        """Returns an evaluation with retrieval's scores unchanged, and the losses after them.

        Args:
            retrieval: the task's evaluation of the `examples`.
            setup: what the driver gives the task.
            model: has a critic for each pairing, and a discriminator for each prior.
            examples: the held-out images.
        """
        discriminators: dict[str, Any] = dict(model.priors)
        noise_widths = {name: layers[0].weight.shape[1] for name, layers in discriminators.items()}
        has_views = "visual" in model.critics

        def batch(indices: range) -> dict[str, Any]:
            return retrieval.batch(indices) | _draw_loss_inputs(examples, indices, noise_widths, has_views)

        def make_records(indices: range, outputs: tuple[Projections, dict[str, Any]]) -> list[Record]:
            retrieval_outputs, loss_outputs = outputs
            pairs = {}
            tails = {}
            for name, (left, right, tail) in loss_outputs["pairs"].items():
                pairs[name] = (copy_to_numpy(left), copy_to_numpy(right))
                tails[name] = [copy_to_numpy(weight) for weight in tail]
            priors = {name: losses.tolist() for name, losses in loss_outputs["priors"].items()}

            records = retrieval.records(indices, retrieval_outputs)
            for row, record in enumerate(records):
                record["_pairs"] = {name: (left[row], right[row]) for name, (left, right) in pairs.items()}
                record["_priors"] = {name: losses[row] for name, losses in priors.items()}
                record["_tails"] = tails if indices[row] == 0 else {}
            return records

        return replace(
            retrieval,
            batch=batch,
            eval_step=setup.make_eval_step(model, _project_all_pairings),
            records=make_records,
            score=lambda records: retrieval.score(records) | self._score(records),
        )

    def _score(self, records: list[Record]) -> Scores:
        # Neighbours by name are often alike, and would be harder negatives than those in training.
        order = np.random.default_rng(derive_seed("evaluation", "negatives")).permutation(len(records))
        groups = []
        for members in np.array_split(order, math.ceil(len(order) / self.group_size)):
            groups.append([records[index] for index in members])
        pairings = {
            name: self._pairing_loss(name, groups, tail) for name, tail in records[0]["_tails"].items()
        }
        priors = {
            name: math.fsum(record["_priors"][name] for record in records) / len(records)
            for name in records[0]["_priors"]
        }
        total = (1 - self.prior_weight) * sum(pairings.values()) + self.prior_weight * sum(priors.values())
        return {"loss": total} | {f"loss_{name}": value for name, value in (pairings | priors).items()}

    def _pairing_loss(self, name: str, groups: Sequence[list[Record]], tail: list[np.ndarray]) -> float:
        """Returns the sum of a pairing's terms. Each is its total over all groups, divided by its count."""
        tail_weights = [torch.from_numpy(weight) for weight in tail]
        terms_by_group = []
        for group in groups:
            left = torch.from_numpy(np.stack([record["_pairs"][name][0] for record in group]))
            right = torch.from_numpy(np.stack([record["_pairs"][name][1] for record in group]))
            differs = ~torch.eye(len(group), dtype=torch.bool)
            terms_by_group.append(self.contrast(left, right, tail_weights, differs))
        means = []
        for part in terms_by_group[0]:
            total = math.fsum(float(terms[part].total) for terms in terms_by_group)
            count = sum(int(terms[part].count) for terms in terms_by_group)
            means.append(total / max(1, count))
        return sum(means)


def _draw_loss_inputs(
    examples: Examples, indices: range, noise_widths: Mapping[str, int], has_views: bool
) -> dict[str, Any]:
    """Returns what the losses need beyond retrieval's batch.

    "captions", int64 [B, 2], picks two of each image's rows among the batch's texts, which differ if it has
    two. "uniform" has each prior's noise, and "other_view" another augmentation of the images.
    """
    split = examples.split
    rngs = make_evaluation_rngs(indices)
    first_item = split.item_indices(indices[0]).start
    caption_rows = []
    for index, rng in zip(indices, rngs, strict=True):
        order = rng.permutation(split.item_indices(index))
        caption_rows.append(order[[0, -1]] - first_item)
    noise = {}
    for name, width in noise_widths.items():
        noise[name] = torch.from_numpy(np.stack([rng.random(width, np.float32) for rng in rngs]))
    inputs: dict[str, Any] = {"captions": torch.from_numpy(np.stack(caption_rows)), "uniform": noise}
    if has_views:
        inputs["other_view"], _ = examples.reader.read_for_training(list(map(Visit, indices, rngs)))
    return inputs


def _project_all_pairings(
    model: ContrastiveModel, batch: dict[str, Any]
) -> tuple[Projections, dict[str, Any]]:
    """Returns retrieval's outputs, and then each pairing's projections and each prior's losses [B]."""
    image = model.image_vector(batch)
    all_texts = model.text_vector(batch["text"])
    text, other_text = all_texts[batch["captions"]].unbind(1)
    pairs = {"cross": (image, text), "textual": (text, other_text)}
    if "other_view" in batch:
        pairs["visual"] = (image, model.image_vector(batch["other_view"]))
    vectors = {"image_prior": image, "text_prior": text}
    return project_pair(model.critics["cross"], image, all_texts), {
        "pairs": {name: project_pair(critic, *pairs[name]) for name, critic in model.critics.items()},
        "priors": {
            name: compute_prior_losses(discriminator, vectors[name], batch["uniform"][name])
            for name, discriminator in model.priors.items()
        },
    }
