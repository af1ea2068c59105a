"""CLIP-Lite: maximises the mutual information of image and caption, with one negative for each pair.

Shapes: B pairs in a shard, D and H the widths of image and text vectors. sp is the softplus.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.losses import Loss, Mean, WholeBatch
from purestep.data.order import Visit
from purestep.models.contrastive import (
    CRITICS,
    ContrastiveModel,
    compare,
    compare_all,
    prior_discriminator,
    prior_losses,
)
from purestep.tasks.clip_lite.dual_encoder import DualEncoderTask
from purestep.tasks.clip_lite.negatives import Clusters
from purestep.tasks.clip_lite.validation import HeldOutLoss
from purestep.tasks.interface import Evaluation, Setup, Training
from purestep.utils.errors import require, require_choice, require_int


def jsd(left: Tensor, right: Tensor, tail: Sequence[Tensor], differs: Tensor) -> dict[str, Mean]:
    """sp(-T(aᵢ, bᵢ)) and sp(T(aᵢ, bᵢ₊₁)), from a critic's two sides [B, P] and its tail.

    `differs` [B, B] is False where two rows are of one image.
    """
    usable = _next_differs(differs)
    return {
        "positive": Mean(F.softplus(-compare(left, right, tail)).sum(), len(left)),
        "negative": Mean((F.softplus(compare(left, right.roll(-1, 0), tail)) * usable).sum(), usable.sum()),
    }


def info_nce(left: Tensor, right: Tensor, tail: Sequence[Tensor], differs: Tensor) -> dict[str, Mean]:
    """The cross-entropy of finding bᵢ among all b and aᵢ among all a, halved."""
    allowed = differs | torch.eye(len(left), dtype=torch.bool, device=left.device)
    logits = compare_all(left, right, tail).masked_fill(~allowed, -torch.inf)
    both = logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()
    return {"nce": Mean(-both.sum() / 2, len(left))}


def prior(discriminator: nn.Module, x: Tensor) -> Tensor:
    """-ln D(u) - ln(1 - D(x)) [B] for uniform u. The reversed gradient into x draws it to the prior."""
    uniform, reversed_x = torch.rand(x.shape, device=x.device), 2 * x.detach() - x
    return prior_losses(discriminator, reversed_x, uniform)


def _differs(examples: Tensor) -> Tensor:
    return examples[:, None] != examples


def _next_differs(differs: Tensor) -> Tensor:
    return differs.roll(-1, 1).diagonal()


@dataclass(frozen=True)
class ClipLite(DualEncoderTask):
    """CLIP-Lite's contrastive pretraining on images and captions.

    The loss is (1 - `prior_weight`) · (cross + visual + textual) + `prior_weight` · the priors.

    The `visual` term pairs two augmentations of an image, and the `textual` one two of its captions.
    `width` is that of a cosine critic's projections, 2048 by default, or of an MLP critic's layers, 512.
    With `validation_loss`, an evaluation gives the loss and its terms after the recalls.
    InfoNCE takes its negatives from the `whole_batch`, or else from a pair's own shard, which saves a pass.
    """

    objective: str = "jsd"
    critic: str = "cosine"
    width: int | None = None
    visual: bool = False
    textual: bool = False
    image_prior: bool = True
    text_prior: bool = True
    prior_weight: float = 0.1
    clusters: Clusters | None = None
    validation_loss: bool = False
    whole_batch: bool = True

    MUTABLE_ON_RESUME = ("validation_loss",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("ClipLite.objective", self.objective, ("jsd", "info_nce"))
        require_choice("ClipLite.critic", self.critic, CRITICS)
        require_int("ClipLite.width", self.width or 1)
        require(0 <= self.prior_weight < 1, "ClipLite.prior_weight must be from 0 to below 1.")
        require(isinstance(self.clusters, Clusters | None), "ClipLite.clusters must be @Clusters() or None.")
        require(not self.visual or self.vision.augmentation, "ClipLite.visual needs a Vision.augmentation.")

    def _pairings(self) -> list[str]:
        return ["cross", *["visual"] * self.visual, *["textual"] * self.textual]

    def _priors(self) -> list[str]:
        return ["image_prior"] * self.image_prior + ["text_prior"] * self.text_prior

    def model(self, setup: Setup) -> ContrastiveModel:
        (backbone, image), network = self.dataset(setup).backbone(), self.text_network(setup)
        text, width = network.config.hidden_size, self.width or (2048 if self.critic == "cosine" else 512)
        sides = {"cross": (image, text), "visual": (image, image), "textual": (text, text)}
        return ContrastiveModel(
            backbone,
            not self.vision.precomputed(),
            None if self.cache_text else network,
            {name: CRITICS[self.critic](*sides[name], width) for name in self._pairings()},
            {name: prior_discriminator(image if name == "image_prior" else text) for name in self._priors()},
        )

    def _has_all_negatives(self) -> bool:
        return self.objective == "info_nce" and self.whole_batch

    def loss(self, model: ContrastiveModel, batch: dict[str, Any]) -> Loss | WholeBatch:
        image, text = model.image_vector(batch), model.text_vector(batch["text"])
        pairs = {"cross": (image, text)}
        if self.visual:
            pairs["visual"] = (image, model.image_vector(batch["other_view"]))
        if self.textual:
            pairs["textual"] = (text, model.text_vector(batch["other_text"]))
        critics = model.critics
        outputs = {
            "example": batch["example"],
            "sides": {
                name: (critics[name].left(a), critics[name].right(b)) for name, (a, b) in pairs.items()
            },
            "priors": {
                x: prior(model.priors[x], image if x == "image_prior" else text) for x in self._priors()
            },
        }
        contrast = partial(self._contrast, critics)
        return WholeBatch(outputs, contrast) if self._has_all_negatives() else contrast(outputs)

    def _contrast(self, critics: Any, outputs: dict[str, Any]) -> Loss:
        """Returns the loss of pairs that their critics have projected, with negatives from among them."""
        differs, sides = _differs(outputs["example"]), outputs["sides"]
        contrast = jsd if self.objective == "jsd" else info_nce
        terms = {
            f"loss_{name}_{part}": mean
            for name in self._pairings()
            for part, mean in contrast(sides[name][0], sides[name][1], critics[name].tail(), differs).items()
        }
        weights = dict.fromkeys(terms, 1 - self.prior_weight)
        for name in self._priors():
            terms[f"loss_{name}"] = Mean(outputs["priors"][name].sum(), len(differs))
            weights[f"loss_{name}"] = self.prior_weight
        negatives = (_next_differs(differs) if self.objective == "jsd" else differs).sum()
        return Loss(terms, {"negatives": Mean(negatives, len(differs))}, weights)

    def counts(self, batch: dict[str, Any]) -> dict[str, Tensor | int]:
        rows, negatives = len(batch["example"]), _next_differs(_differs(batch["example"])).sum()
        parts: dict[str, Tensor | int] = (
            {"positive": rows, "negative": negatives} if self.objective == "jsd" else {"nce": rows}
        )
        counts = {f"loss_{name}_{part}": count for name in self._pairings() for part, count in parts.items()}
        return counts | {f"loss_{name}": rows for name in self._priors()}

    def evaluation(self, setup: Setup, model: ContrastiveModel, split: str) -> Evaluation | None:
        retrieval = super().evaluation(setup, model, split)
        if retrieval is None or self.zero_shot or not self.validation_loss:
            return retrieval
        examples = self.dataset(setup).examples(split)
        assert examples is not None
        if self.objective == "jsd":  # In one group, every image has a next one.
            loss = HeldOutLoss(jsd, len(examples), self.prior_weight)
        else:  # It grows with the number of negatives, so there are about as many as in training.
            group_size = setup.stage.batch_size // (1 if self.whole_batch else setup.shards)
            loss = HeldOutLoss(info_nce, max(2, group_size), self.prior_weight)
        return loss.added_to(retrieval, setup, model, examples)

    def training(self, setup: Setup, model: ContrastiveModel) -> Training:
        require(not self.zero_shot, "ClipLite.zero_shot is for `purestep evaluate`, not for training.")
        require(
            setup.stage.batch_size >= 2 * setup.shards,
            "A shard needs two pairs, for its negatives and its BatchNorm: make BATCH_SIZE at least twice "
            "SHARDS.",
        )
        self.text_limit(setup).check(*self.measure(setup))
        examples = self.dataset(setup).training_examples()
        split, read = examples.split, self.caption_reader(setup, examples.split, "train")
        paired = (
            self.clusters.pairing(setup, split, self.text.max_length)
            if self.clusters
            else lambda visits, step: visits
        )

        def captions(visits: list[Visit], texts: list[list[str]], rows: list[int]) -> dict[str, Tensor]:
            item_indices = [
                split.item_indices(visit.example)[row] for visit, row in zip(visits, rows, strict=True)
            ]
            return read(item_indices, [own[row] for own, row in zip(texts, rows, strict=True)])

        def batch(step: int, shard: int) -> dict[str, Any]:
            visits = paired(setup.sample_examples(step, shard, len(split)), step)
            inputs, texts = examples.drawn(visits)
            orders = [visit.rng.permutation(len(own)) for visit, own in zip(visits, texts, strict=True)]
            shard_batch = {**inputs, "text": captions(visits, texts, [order[0] for order in orders])}
            if self.textual:  # An image with one caption repeats it.
                shard_batch["other_text"] = captions(visits, texts, [order[-1] for order in orders])
            if self.visual:
                shard_batch["other_view"] = examples.reader.for_training(visits)[0]
            return shard_batch

        # JSD's one negative for each pair is as good from its own shard as from any other.
        train_step = setup.make_train_step(model, self.loss, self.counts, loss_per_shard=True)
        return self.usual_training(setup, model, batch, train_step)
