"""WGAN: one pure step that updates a critic several times, and then a generator.

Shapes: B images, S image size, C channels, Z noise width.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.losses import Loss, Mean
from purestep.core.optimizers import clip_weights
from purestep.core.shards import Sharded
from purestep.core.state import TrainState
from purestep.core.step import Metrics, TrainStep
from purestep.core.transforms import chain
from purestep.core.trees import Params
from purestep.core.turns import by_part, update_part
from purestep.data import kinds
from purestep.data.images.loading import write_png
from purestep.data.splits import Data
from purestep.models.backbones import Backbone, SmallCnn
from purestep.models.gan import GanSizes, critic, generator
from purestep.scoring.frechet import frechet_distance
from purestep.tasks.common.dataset import Dataset, ImageTask
from purestep.tasks.common.supervised import fixed_rngs
from purestep.tasks.common.vision import Vision
from purestep.tasks.interface import Evaluation, Query, Record, Scores, Setup, Training
from purestep.tasks.wgan.adversaries import all_or_nothing, copied
from purestep.utils.errors import require, require_int

_GRID_SIDE, _THUMBNAIL_SIDE, _JUDGED_SIZE = 5, 8, 96


@dataclass(frozen=True)
class Wgan(ImageTask):
    """A Wasserstein GAN on images.

    The critic's weights are clipped to ±`clip`. A gradient `penalty` above 0 takes the place of that.

    Critic and generator each have a state of their own of the stage's optimizer. The Fréchet distance is
    measured in 8 x 8 thumbnails or, with a pretrained `judge`, in the mean of its features at 96 pixels.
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
        # Only the way in which it reads pixels is used, and never its backbone.
        return Dataset(setup, kinds.IMAGES, self.data, Vision(SmallCnn(), self.sizes.image_size))

    def examples(self, setup: Setup) -> int:
        """A step reads a batch for each update of the critic."""
        return max(1, super().examples(setup) // self.critic_steps)

    def export_files(self, setup: Setup, weights: Params) -> dict[str, bytes]:
        return {}

    def model(self, setup: Setup) -> nn.ModuleDict:
        return nn.ModuleDict(
            {"generator": generator(self.sizes), "critic": critic(self.sizes, not self.penalty)}
        )

    def _images(self, pixels: Tensor) -> Tensor:
        """uint8 [B, S, S, 3] to [B, C, S, S] from -1 to 1."""
        images = pixels.permute(0, 3, 1, 2) / 127.5 - 1
        return images if self.sizes.channels == 3 else images.mean(1, keepdim=True)

    def _fakes(self, model: Any, like: Tensor) -> Tensor:
        return model.generator(torch.randn(len(like), self.sizes.noise_width, device=like.device))

    def critic_loss(self, model: Any, pixels: Tensor) -> Loss:
        """D(G(z)) - D(x), and with a penalty (|∇D| - 1)² at a point between the two."""
        real = self._images(pixels)
        fake = self._fakes(model, real).detach()
        terms = {
            "loss_critic": Mean((model.critic(fake).float() - model.critic(real).float()).sum(), len(real))
        }
        if self.penalty:
            between = real.lerp(fake.float(), torch.rand(len(real), 1, 1, 1, device=real.device))
            slopes = torch.func.grad(lambda images: model.critic(images).float().sum())(between)
            terms["loss_penalty"] = Mean((slopes.flatten(1).norm(dim=1) - 1).square().sum(), len(real))
        return Loss(terms, weights={"loss_penalty": self.penalty} if self.penalty else {})

    def generator_loss(self, model: Any, pixels: Tensor) -> Loss:
        return Loss(
            {"loss_generator": Mean(-model.critic(self._fakes(model, pixels)).float().sum(), len(pixels))}
        )

    def training(self, setup: Setup, model: nn.Module) -> Training:
        stage, examples = setup.stage, self.dataset(setup).training_examples()
        require(stage.precision != "fp16", "Two networks can't share one loss scale. Use 'bf16' or 'fp32'.")
        optimizers = {
            "critic": stage.optimizer if self.penalty else chain([stage.optimizer, clip_weights(self.clip)]),
            "generator": stage.optimizer,
        }
        terms = ["loss_critic", *["loss_penalty"] * bool(self.penalty)]
        update_critic = setup.make_train_step(
            model, self.critic_loss, lambda pixels: dict.fromkeys(terms, len(pixels)), optimizers["critic"]
        )
        update_generator = setup.make_train_step(model, self.generator_loss)

        def batch(step: int, shard: int) -> dict[str, Tensor]:
            """`pixels` is [B, critic_steps, S, S, 3]."""
            turns = range(step * self.critic_steps, (step + 1) * self.critic_steps)
            drawn = [examples.drawn(setup.sample_examples(turn, shard, len(examples)))[0] for turn in turns]
            pixels, numbers = (
                torch.stack([each[name] for each in drawn], 1) for name in ("pixels", "example")
            )
            return {"pixels": pixels, "example": numbers.flatten()}

        def train_step(state: TrainState, batch: Sharded, donate: bool) -> tuple[TrainState, Metrics]:
            # A late NaN undoes the earlier updates, so even a donating step needs one copy.
            old, new = (copied(state), state) if donate else (state, copied(state))
            reports = []
            for turn in range(self.critic_steps):
                real = Sharded([shard["pixels"][:, turn] for shard in batch.shards])
                new, metrics = update_part("critic", update_critic.donating, new, real, turn)
                reports.append(metrics)
            new, metrics = update_part("generator", update_generator.donating, new, real, 0)
            return all_or_nothing(old, new, reports, metrics)

        return Training(
            lambda: setup.init_state(model, by_part(optimizers)),
            batch,
            TrainStep(train_step, is_checked=True),
            lambda i: f"train/{examples.split.names[i]}",
        )

    def _noise(self, indices: Sequence[int]) -> Tensor:
        return torch.from_numpy(
            np.stack([rng.standard_normal(self.sizes.noise_width, np.float32) for rng in fixed_rngs(indices)])
        )

    def _features(self, setup: Setup) -> Callable[[Tensor], Tensor]:
        """From images [B, C, S, S] to the vectors that are compared."""
        if self.judge is None:
            return lambda images: F.adaptive_avg_pool2d(images.float(), _THUMBNAIL_SIDE).flatten(1)
        judge = (
            Vision(self.judge, _JUDGED_SIZE, cache_features=True, role="judge")
            .encoder(setup)
            .to(setup.device)
            .eval()
        )
        return lambda images: (
            judge(_pixels(F.interpolate(images.float(), _JUDGED_SIZE, mode="bilinear", antialias=True)))
            .float()
            .mean(1)
        )

    def evaluation(self, setup: Setup, model: nn.Module, split: str) -> Evaluation | None:
        """As many samples as the split has images, always from the same noise."""
        examples, features = self.dataset(setup).examples(split), self._features(setup)
        if examples is None:
            return None

        def compare(model: Any, batch: dict[str, Tensor]) -> list[Tensor]:
            fake = model.generator(batch["noise"])
            return [features(self._images(batch["pixels"])), features(fake), _pixels(fake)]

        def records(indices: range, outputs: list[Tensor]) -> list[Record]:
            columns = zip(indices, *(output.cpu().numpy() for output in outputs), strict=True)
            return [
                {
                    "sample": i,
                    "_real": real,
                    "_fake": fake,
                    "_pixels": pixels.copy() if i < _GRID_SIDE**2 else None,
                }
                for i, real, fake, pixels in columns
            ]

        def score(records: list[Record]) -> Scores:
            return {
                self.metric: frechet_distance(
                    *(np.stack([r[name] for r in records]) for name in ("_real", "_fake"))
                )
            }

        return Evaluation(
            len(examples),
            lambda indices: examples.plain(indices) | {"noise": self._noise(indices)},
            setup.make_eval_step(model, compare),
            records,
            score,
            figure=lambda records: _grid([record["_pixels"] for record in records[: _GRID_SIDE**2]]),
        )

    def prediction(self, setup: Setup, model: nn.Module, query: Query) -> Evaluation:
        """Draws samples into the folder that is given."""
        require(
            len(query.paths) == 1 and not query.paths[0].is_file(),
            "Give one folder to draw the samples into.",
        )
        files = [
            query.paths[0] / f"sample_{index:05}.png"
            for index in range(_GRID_SIDE**2 if query.count is None else query.count)
        ]
        require(
            not any(file.exists() for file in files),
            f"{query.paths[0]} holds samples already. Give another folder.",
        )

        def records(indices: range, pixels: Tensor) -> list[Record]:
            for index, picture in zip(indices, pixels.cpu().numpy(), strict=True):
                write_png(files[index], picture)
            return [{"image": str(files[index])} for index in indices]

        step = setup.make_eval_step(model, lambda model, noise: _pixels(model.generator(noise)))
        return Evaluation(len(files), self._noise, step, records)


def _pixels(images: Tensor) -> Tensor:
    """[B, C, S, S] from -1 to 1, to uint8 [B, S, S, 3]."""
    return (
        ((images.float() + 1) * 127.5)
        .round()
        .clamp(0, 255)
        .byte()
        .expand(-1, 3, -1, -1)
        .permute(0, 2, 3, 1)
        .contiguous()
    )


def _grid(pictures: list[np.ndarray]) -> np.ndarray:
    side = math.isqrt(len(pictures))
    framed = np.pad(np.stack(pictures[: side * side]), ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)
    return np.concatenate([np.concatenate(row, 1) for row in np.split(framed, side)])
