"""CLIP-Lite: maximises the mutual information of image and caption, with one negative for each pair.

A *pairing* is a kind of pair with its own critic: "cross" is an image and its caption, "visual" two views
of an image, and "textual" two of its captions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from purestep.core.losses import Loss, Mean, WholeBatch
from purestep.data.order import Visit
from purestep.models.contrastive import CRITICS, ContrastiveModel, make_prior_discriminator
from purestep.tasks.clip_lite.contrastive_losses import (
    adversarial_prior_loss,
    differing_examples,
    differs_from_next,
    info_nce,
    jsd,
)
from purestep.tasks.clip_lite.dual_encoder import DualEncoderTask
from purestep.tasks.clip_lite.held_out_loss import HeldOutLoss
from purestep.tasks.clip_lite.negatives import Clusters
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.interface import Evaluation, Setup, Training
from purestep.utils.errors import require, require_choice, require_int


@dataclass(frozen=True)
class ClipLite(DualEncoderTask):
    """CLIP-Lite's contrastive pretraining on images and captions.

    The loss is (1 - `prior_weight`) · (cross + visual + textual) + `prior_weight` · the priors.

    Attributes:
        vision: the image encoder and its preprocessing.
        text: the text encoder and its tokenizer.
        data: how the data is read and split.
        cache_text: whether a pretrained text encoder is frozen, and runs only once per caption.
        pooling: how a text becomes one vector: the "mean" of its tokens, or the encoder's "pooler".
        zero_shot: whether an evaluation classifies labelled images, instead of retrieving captions.
        prompt: the text for each class in that evaluation, with {} where the class's name goes.
        objective: "jsd", with one negative for each pair, or "info_nce".
        critic: what scores a pair: "cosine" or "mlp".
        width: that of a cosine critic's projections, 2048 by default, or of an MLP critic's layers, 512.
        visual: adds a term that pairs two augmentations of an image.
        textual: adds a term that pairs two captions of an image.
        image_prior: adds a term that draws the images' vectors towards a uniform prior.
        text_prior: adds such a term for the texts' vectors.
        prior_weight: the weight of the priors, from 0 to below 1.
        clusters: takes harder negatives from clusters of similar captions.
        validation_loss: whether an evaluation gives the loss and its terms after the recalls.
        whole_batch: whether InfoNCE takes its negatives from the whole batch. Otherwise they come from a
            pair's own shard, which saves a pass.

    Example:
        >>> from purestep.tasks.catalogue import ClipLite, SmallCnn, Text, Vision
        >>> task = ClipLite(Vision(SmallCnn()), Text(layers=2), objective="info_nce", width=256)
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

    def _pairing_names(self) -> list[str]:
        names = ["cross"]
        if self.visual:
            names.append("visual")
        if self.textual:
            names.append("textual")
        return names

    def _prior_names(self) -> list[str]:
        names = []
        if self.image_prior:
            names.append("image_prior")
        if self.text_prior:
            names.append("text_prior")
        return names

    def model(self, setup: Setup) -> ContrastiveModel:
        backbone, image_width = self.dataset(setup).backbone()
        text_network = self.build_text_network(setup)
        text_width = text_network.config.hidden_size
        default_width = 2048 if self.critic == "cosine" else 512
        critic_width = self.width or default_width
        side_widths = {
            "cross": (image_width, text_width),
            "visual": (image_width, image_width),
            "textual": (text_width, text_width),
        }
        prior_widths = {"image_prior": image_width, "text_prior": text_width}
        return ContrastiveModel(
            backbone,
            not self.vision.precomputed_features(),
            None if self.cache_text else text_network,
            {name: CRITICS[self.critic](*side_widths[name], critic_width) for name in self._pairing_names()},
            {name: make_prior_discriminator(prior_widths[name]) for name in self._prior_names()},
        )

    def loss(self, model: ContrastiveModel, batch: dict[str, Any]) -> Loss | WholeBatch:
        """Returns the loss of `model` on a `batch`, or for InfoNCE its part that needs no other shard."""
        image = model.image_vector(batch)
        text = model.text_vector(batch["text"])
        pairs = {"cross": (image, text)}
        if self.visual:
            pairs["visual"] = (image, model.image_vector(batch["other_view"]))
        if self.textual:
            pairs["textual"] = (text, model.text_vector(batch["other_text"]))

        critics = model.critics
        sides = {}
        for name, (left, right) in pairs.items():
            sides[name] = (critics[name].left(left), critics[name].right(right))
        vectors = {"image_prior": image, "text_prior": text}
        priors = {
            name: adversarial_prior_loss(model.priors[name], vectors[name]) for name in self._prior_names()
        }

        outputs = {"example": batch["example"], "sides": sides, "priors": priors}
        if self.objective == "info_nce" and self.whole_batch:
            return WholeBatch(outputs, partial(self._contrast_pairs, critics))
        return self._contrast_pairs(critics, outputs)

    def _contrast_pairs(self, critics: Any, outputs: dict[str, Any]) -> Loss:
        """Returns the loss of pairs that their critics have projected, with negatives from among them."""
        differs = differing_examples(outputs["example"])
        contrast = jsd if self.objective == "jsd" else info_nce
        terms = {}
        for name in self._pairing_names():
            left, right = outputs["sides"][name]
            for part, mean in contrast(left, right, critics[name].tail(), differs).items():
                terms[f"loss_{name}_{part}"] = mean
        weights = dict.fromkeys(terms, 1 - self.prior_weight)
        for name in self._prior_names():
            terms[f"loss_{name}"] = Mean(outputs["priors"][name].sum(), len(differs))
            weights[f"loss_{name}"] = self.prior_weight
        is_negative = differs_from_next(differs) if self.objective == "jsd" else differs
        return Loss(terms, {"negatives": Mean(is_negative.sum(), len(differs))}, weights)

    def count_terms(self, batch: dict[str, Any]) -> dict[str, Tensor | int]:
        """Returns the count that each term of the loss will have for a `batch`, without running the model."""
        pair_count = len(batch["example"])
        negative_count = differs_from_next(differing_examples(batch["example"])).sum()
        counts: dict[str, Tensor | int] = {}
        for name in self._pairing_names():
            if self.objective == "jsd":
                counts[f"loss_{name}_positive"] = pair_count
                counts[f"loss_{name}_negative"] = negative_count
            else:
                counts[f"loss_{name}_nce"] = pair_count
        for name in self._prior_names():
            counts[f"loss_{name}"] = pair_count
        return counts

    def evaluation(self, setup: Setup, model: ContrastiveModel, split: str) -> Evaluation | None:
        retrieval = super().evaluation(setup, model, split)
        if retrieval is None or self.zero_shot or not self.validation_loss:
            return retrieval
        examples = self.dataset(setup).examples(split)
        assert examples is not None
        if self.objective == "jsd":  # In one group, every image has a next one.
            loss = HeldOutLoss(jsd, len(examples), self.prior_weight)
        else:  # InfoNCE grows with the number of negatives, so there are about as many as in training.
            group_size = setup.stage.batch_size // (1 if self.whole_batch else setup.shards)
            loss = HeldOutLoss(info_nce, max(2, group_size), self.prior_weight)
        return loss.add_to(retrieval, setup, model, examples)

    def make_batch_fn(self, setup: Setup) -> Callable[[int, int], dict[str, Any]]:
        """Returns `batch(step, shard)`: images, their "text", and perhaps "other_text" and "other_view"."""
        examples = self.dataset(setup).training_examples()
        split = examples.split
        read_captions = self.make_caption_reader(setup, split, "train")
        pair_up = None
        if self.clusters:
            pair_up = self.clusters.make_pairer(setup, split, self.text.max_length)

        def read_chosen(visits: list[Visit], captions: list[list[str]], choices: list[int]) -> Inputs:
            item_indices = []
            texts = []
            for visit, image_captions, choice in zip(visits, captions, choices, strict=True):
                item_indices.append(split.item_indices(visit.example)[choice])
                texts.append(image_captions[choice])
            return read_captions(item_indices, texts)

        def batch(step: int, shard: int) -> dict[str, Any]:
            visits = setup.sample_examples(step, shard, len(split))
            if pair_up:
                visits = pair_up(visits, step)
            inputs, captions = examples.load_training_inputs(visits)
            orders = [
                visit.rng.permutation(len(image_captions))
                for visit, image_captions in zip(visits, captions, strict=True)
            ]
            shard_batch = {**inputs, "text": read_chosen(visits, captions, [order[0] for order in orders])}
            if self.textual:  # An image with one caption repeats it.
                shard_batch["other_text"] = read_chosen(visits, captions, [order[-1] for order in orders])
            if self.visual:
                shard_batch["other_view"], _ = examples.reader.read_for_training(visits)
            return shard_batch

        return batch

    def training(self, setup: Setup, model: ContrastiveModel) -> Training:
        require(not self.zero_shot, "ClipLite.zero_shot is for `purestep evaluate`, not for training.")
        require(
            not (self.clusters and setup.stage.leave_out),
            "ClipLite.clusters would still pick the examples of Stage.leave_out as negatives.",
        )
        require(
            setup.stage.batch_size >= 2 * setup.shards,
            "A shard needs two pairs, for its negatives and its BatchNorm: make BATCH_SIZE at least twice "
            "SHARDS.",
        )
        self.text_limit(setup).check(*self.measure_lengths(setup))
        batch = self.make_batch_fn(setup)
        # JSD's one negative for each pair is as good from its own shard as from any other.
        train_step = setup.make_train_step(model, self.loss, self.count_terms, loss_per_shard=True)
        return self.usual_training(setup, model, batch, train_step)
