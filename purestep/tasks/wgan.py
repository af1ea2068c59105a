"""WGAN: one pure step that updates a critic several times, and then a generator.

Shapes: B images, S image size, C channels, Z noise width.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optree
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.conditional_updates import assign_if_
from purestep.core.losses import Loss, Mean
from purestep.core.model_parts import combine_part_optimizers, update_part
from purestep.core.optimizers import clip_weights
from purestep.core.shards import Sharded, pairwise_sum
from purestep.core.state import TrainState
from purestep.core.step import Metrics, TrainStep
from purestep.core.transforms import chain
from purestep.core.trees import Params, clone
from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.images.png import write_png
from purestep.models.backbones import Backbone, SmallCnn
from purestep.models.gan import GanSizes, make_critic, make_generator
from purestep.scoring.frechet import frechet_distance
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_task import ImageTask
from purestep.tasks.common.supervised import make_evaluation_rngs
from purestep.tasks.common.vision import Vision
from purestep.tasks.interface import Evaluation, Query, Record, Scores, Setup, Training
from purestep.utils.errors import require, require_int

_FIGURE_SAMPLES = 25  # a grid of 5 x 5
_THUMBNAIL_SIZE = 8
_JUDGED_SIZE = 96


@dataclass(frozen=True)
class Wgan(ImageTask):
    """A Wasserstein GAN on images.

    The critic and the generator each have their own state of the stage's optimizer.

    Attributes:
        sizes: those of the images, the noise and the two networks.
        data: how the data is read and split.
        critic_steps: how often the critic is updated, each time on a new batch, before the generator is.
        clip: after each update, the critic's weights are clipped to ±`clip`.
        penalty: the weight of a gradient penalty. Above 0, it takes the place of the clipping.
        judge: a pretrained backbone. The Fréchet distance is measured in the mean of its features at 96
            pixels or, without one, in 8 x 8 thumbnails.

    Example:
        >>> from purestep.tasks.catalogue import GanSizes, Wgan
        >>> wgan_gp = Wgan(GanSizes(image_size=32), penalty=10.0)
    """

    sizes: GanSizes = field(default_factory=GanSizes)
    data: Data = field(default_factory=Data)
    critic_steps: int = 5
    clip: float = 0.01
    penalty: float = 0.0
    judge: Backbone | None = None

    metric = "frechet_distance"
    example_query = (("path", "samples/"), ("count", 25))

    def __post_init__(self) -> None:
        require_int("Wgan.critic_steps", self.critic_steps)
        require(self.penalty >= 0 and self.clip > 0, "Wgan.penalty must be 0 or more, and Wgan.clip above 0.")
        require(
            isinstance(self.judge, Backbone | None), "Wgan.judge must be a backbone like @Timm(), or None."
        )

    def dataset(self, setup: Setup) -> Dataset:
        # Only the way in which this Vision reads pixels is used, and never its backbone.
        return Dataset(setup, kinds.IMAGES, self.data, Vision(SmallCnn(), self.sizes.image_size))

    def examples(self, setup: Setup) -> int:
        """Returns the images over `critic_steps`, since a step reads a batch for each of those updates."""
        return max(1, super().examples(setup) // self.critic_steps)

    def export_files(self, setup: Setup, weights: Params) -> dict[str, bytes]:
        return {}

    def model(self, setup: Setup) -> nn.ModuleDict:
        return nn.ModuleDict(
            {"generator": make_generator(self.sizes), "critic": make_critic(self.sizes, not self.penalty)}
        )

    def _pixels_to_images(self, pixels: Tensor) -> Tensor:
        """Turns uint8 [B, S, S, 3] into float32 [B, C, S, S] from -1 to 1."""
        images = pixels.permute(0, 3, 1, 2) / 127.5 - 1
        return images if self.sizes.channels == 3 else images.mean(1, keepdim=True)

    def _generate_fakes(self, model: Any, real: Tensor) -> Tensor:
        """Returns as many images [B, C, S, S] as `real` has, from new noise."""
        return model.generator(torch.randn(len(real), self.sizes.noise_width, device=real.device))

    def critic_loss(self, model: Any, pixels: Tensor) -> Loss:
        """Returns D(G(z)) - D(x) and, with a penalty, (|∇D| - 1)² at a point between G(z) and x.

        Args:
            model: holds the critic D and the generator G.
            pixels: uint8 [B, S, S, 3], the real images x.
        """
        real = self._pixels_to_images(pixels)
        fake = self._generate_fakes(model, real).detach()
        differences = model.critic(fake).float() - model.critic(real).float()
        terms = {"loss_critic": Mean(differences.sum(), len(real))}
        weights = {}
        if self.penalty:
            between = real.lerp(fake.float(), torch.rand(len(real), 1, 1, 1, device=real.device))
            slopes = torch.func.grad(lambda images: model.critic(images).float().sum())(between)
            terms["loss_penalty"] = Mean((slopes.flatten(1).norm(dim=1) - 1).square().sum(), len(real))
            weights["loss_penalty"] = self.penalty
        return Loss(terms, weights=weights)

    def generator_loss(self, model: Any, pixels: Tensor) -> Loss:
        """Returns -D(G(z)) of `model`, for as many fakes as there are real images in `pixels`."""
        verdicts = model.critic(self._generate_fakes(model, pixels))
        return Loss({"loss_generator": Mean(-verdicts.float().sum(), len(pixels))})

    def training(self, setup: Setup, model: nn.Module) -> Training:
        stage = setup.stage
        examples = self.dataset(setup).training_examples()
        require(stage.precision != "fp16", "Two networks can't share one loss scale. Use 'bf16' or 'fp32'.")
        if self.penalty:
            critic_optimizer = stage.optimizer
            critic_terms = ["loss_critic", "loss_penalty"]
        else:
            critic_optimizer = chain([stage.optimizer, clip_weights(self.clip)])
            critic_terms = ["loss_critic"]
        update_critic = setup.make_train_step(
            model, self.critic_loss, lambda pixels: dict.fromkeys(critic_terms, len(pixels)), critic_optimizer
        )
        update_generator = setup.make_train_step(model, self.generator_loss)

        def batch(step: int, shard: int) -> dict[str, Tensor]:
            """Returns "pixels" as uint8 [B, critic_steps, S, S, 3]: a batch for each update of D."""
            turns = []
            for turn in range(step * self.critic_steps, (step + 1) * self.critic_steps):
                inputs, _ = examples.load_training_inputs(setup.sample_examples(turn, shard, len(examples)))
                turns.append(inputs)
            return {
                "pixels": torch.stack([inputs["pixels"] for inputs in turns], 1),
                "example": torch.stack([inputs["example"] for inputs in turns], 1).flatten(),
            }

        def train_step(state: TrainState, batch: Sharded, donate: bool) -> tuple[TrainState, Metrics]:
            # A late NaN undoes the earlier updates, so even a donating step needs one copy.
            copy = state.replace(params=clone(state.params), opt_state=clone(state.opt_state))
            old, new = (copy, state) if donate else (state, copy)
            all_metrics: list[Any] = []
            for turn in range(self.critic_steps):
                real = Sharded([shard["pixels"][:, turn] for shard in batch.shards])
                new, metrics = update_part("critic", update_critic.donating, new, real, turn)
                all_metrics.append(metrics)
            new, metrics = update_part("generator", update_generator.donating, new, real, 0)
            all_metrics.append(metrics)

            # If any update wasn't finite, none counts.
            skipped = torch.stack([metrics["skipped"] for metrics in all_metrics]).any()
            assign_if_(skipped, _updated_tensors(new), _updated_tensors(old))
            return new.replace(step=old.step + 1), _merge_metrics(all_metrics, skipped)

        optimizers = {"critic": critic_optimizer, "generator": stage.optimizer}
        return Training(
            lambda: setup.init_state(model, combine_part_optimizers(optimizers)),
            batch,
            TrainStep(train_step, is_checked=True),
            lambda example: f"train/{examples.split.names[example]}",
        )

    def _fixed_noise(self, indices: Sequence[int]) -> Tensor:
        """Returns noise [B, Z] that depends only on the samples' indices."""
        rows = [
            rng.standard_normal(self.sizes.noise_width, np.float32) for rng in make_evaluation_rngs(indices)
        ]
        return torch.from_numpy(np.stack(rows))

    def _make_feature_fn(self, setup: Setup) -> Callable[[Tensor], Tensor]:
        """Returns a function from images [B, C, S, S] to the vectors that the Fréchet distance compares."""
        if self.judge is None:
            return lambda images: F.adaptive_avg_pool2d(images.float(), _THUMBNAIL_SIZE).flatten(1)
        vision = Vision(self.judge, _JUDGED_SIZE, cache_features=True, role="judge")
        judge = vision.build_encoder(setup).to(setup.device).eval()

        def judge_features(images: Tensor) -> Tensor:
            resized = F.interpolate(images.float(), _JUDGED_SIZE, mode="bilinear", antialias=True)
            return judge(_images_to_pixels(resized)).float().mean(1)

        return judge_features

    def evaluation(self, setup: Setup, model: nn.Module, split: str) -> Evaluation | None:
        """Compares the split's images with as many samples, which always come from the same noise."""
        examples = self.dataset(setup).examples(split)
        compute_features = self._make_feature_fn(setup)
        if examples is None:
            return None

        def batch(indices: range) -> dict[str, Tensor]:
            return examples.load_inputs(indices) | {"noise": self._fixed_noise(indices)}

        def generate_and_embed(model: Any, batch: dict[str, Tensor]) -> list[Tensor]:
            fake = model.generator(batch["noise"])
            real = self._pixels_to_images(batch["pixels"])
            return [compute_features(real), compute_features(fake), _images_to_pixels(fake)]

        def make_records(indices: range, outputs: list[Tensor]) -> list[Record]:
            arrays = (output.cpu().numpy() for output in outputs)
            return [
                {
                    "sample": index,
                    "_real": real,
                    "_fake": fake,
                    "_pixels": pixels.copy() if index < _FIGURE_SAMPLES else None,
                }
                for index, real, fake, pixels in zip(indices, *arrays, strict=True)
            ]

        def score(records: list[Record]) -> Scores:
            real = np.stack([record["_real"] for record in records])
            fake = np.stack([record["_fake"] for record in records])
            return {self.metric: frechet_distance(real, fake)}

        def draw_figure(records: list[Record]) -> np.ndarray:
            return _arrange_in_grid([record["_pixels"] for record in records[:_FIGURE_SAMPLES]])

        eval_step = setup.make_eval_step(model, generate_and_embed)
        return Evaluation(len(examples), batch, eval_step, make_records, score, figure=draw_figure)

    def prediction(self, setup: Setup, model: nn.Module, query: Query) -> Evaluation:
        """Draws samples into the folder that the query names."""
        require(
            len(query.paths) == 1 and not query.paths[0].is_file(),
            "Give one folder to draw the samples into.",
        )
        folder = query.paths[0]
        count = _FIGURE_SAMPLES if query.count is None else query.count
        files = [folder / f"sample_{index:05}.png" for index in range(count)]
        require(
            not any(file.exists() for file in files), f"{folder} holds samples already. Give another folder."
        )

        def write_samples(indices: range, pixels: Tensor) -> list[Record]:
            for index, picture in zip(indices, pixels.cpu().numpy(), strict=True):
                write_png(files[index], picture)
            return [{"image": str(files[index])} for index in indices]

        eval_step = setup.make_eval_step(
            model, lambda model, noise: _images_to_pixels(model.generator(noise))
        )
        return Evaluation(len(files), self._fixed_noise, eval_step, write_samples)


def _updated_tensors(state: TrainState) -> list[Tensor]:
    """Returns the tensors that an update may change."""
    trees: Any = (state.params, state.buffers, state.opt_state)
    return optree.tree_leaves(trees)


def _merge_metrics(all_metrics: list[Any], skipped: Tensor) -> Metrics:
    """Returns a whole step's metrics. The critic's losses and norm are means over its turns."""
    *critic_metrics, generator_metrics = all_metrics
    term_names = [name for name in critic_metrics[0] if name.startswith("loss_")]
    terms = pairwise_sum({name: turn[name] for name in term_names} for turn in critic_metrics)
    return {
        **critic_metrics[-1],
        **generator_metrics,
        **terms,
        "critic_grad_norm": torch.stack([turn["grad_norm"] for turn in critic_metrics]).mean(),
        "skipped": skipped,
        "loss": torch.stack([turn["loss"] for turn in critic_metrics]).mean(),
    }


def _images_to_pixels(images: Tensor) -> Tensor:
    """Turns [B, C, S, S] from -1 to 1 into uint8 [B, S, S, 3]."""
    pixels = ((images.float() + 1) * 127.5).round().clamp(0, 255).byte()
    return pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous()


def _arrange_in_grid(pictures: list[np.ndarray]) -> np.ndarray:
    """Returns one picture of as many as fill a square, each in a white frame."""
    side = math.isqrt(len(pictures))
    framed = np.pad(np.stack(pictures[: side * side]), ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)
    return np.concatenate([np.concatenate(row, 1) for row in np.split(framed, side)])
