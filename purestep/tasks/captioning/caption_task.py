"""What the tasks that write captions share: the model, evaluation and prediction. They differ in training.

Shapes: B images, K captions per image, T tokens.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from purestep.core.keys import derive_seed
from purestep.core.losses import Loss
from purestep.data.tables.reading_settings import SPLITS
from purestep.data.text.tokenizer import END, PAD, START
from purestep.models.backbones import get_image_features
from purestep.models.caption_decoding import sample_captions
from purestep.models.caption_model import CaptionModel
from purestep.models.checkpoint_layouts import VIRTEX_LAYOUTS
from purestep.scoring.captions import caption_statistics, score_captions
from purestep.scoring.java import ScoreUnavailableError, compute_java_score
from purestep.tasks.captioning.captioner import ALPHABET, Captioner, caption_cross_entropy, pad_captions
from purestep.tasks.common.example_losses import mean_scores, sums_per_example
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.image_task import ImageTask
from purestep.tasks.common.reward_calls import Completion, Reward
from purestep.tasks.common.reward_scores import SAMPLED, TextDraws, add_reward_scores
from purestep.tasks.common.text_limits import Lengths, TextLimit, measure_splits
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Scores, Setup
from purestep.utils.errors import require

log = logging.getLogger("purestep")

# What reward functions get as the prompt: an image, and no text.
IMAGE_PROMPT = [{"role": "user", "content": [{"type": "image"}]}]


@dataclass(frozen=True)
class CaptionTask(ImageTask):
    """A task whose model writes a caption for an image. A subclass adds `training`.

    Attributes:
        captioner: the model and its data.
    """

    captioner: Captioner

    metric = "cider"
    maximize = True
    example_query = (("path", "photo.jpg"),)
    layouts = VIRTEX_LAYOUTS
    scores_batches = True
    follows_scoring = True

    def dataset(self, setup: Setup) -> Dataset:
        return self.captioner.dataset(setup)

    def measure_lengths(self, setup: Setup, splits: Sequence[str] = SPLITS) -> list[Lengths]:
        """Returns the lengths of the captions in these `splits`."""
        return measure_splits(self.dataset(setup), self.captioner.make_token_counter(setup), splits)

    def text_limit(self, setup: Setup) -> TextLimit:
        """Returns how many tokens a caption may have."""
        return self.captioner.text_limit(setup, partial(self.measure_lengths, setup))

    def model(self, setup: Setup) -> CaptionModel:
        return self.captioner.build_model(setup, self.text_limit(setup).most)

    def loss_per_image(self, model: CaptionModel, batch: Inputs) -> Loss:
        """Returns the per-example cross-entropy of `model` for `batch["targets"]`, int64 [B, K, T]."""
        features, visible = model.regions(batch)
        cross_entropy = caption_cross_entropy(model.decoder, features, visible, batch["targets"], START)
        return Loss({"loss": cross_entropy})

    def get_rewards(self) -> tuple[Sequence[Reward], Sequence[float]]:
        """Returns the task's own reward functions and their weights."""
        return (), ()

    def evaluation(self, setup: Setup, model: CaptionModel, split: str) -> Evaluation | None:
        evaluation = self._make_usual_evaluation(setup, model, split)
        scoring = setup.stage.scoring
        functions, weights = self.get_rewards()
        if scoring and scoring.rewards:
            functions, weights = scoring.rewards, scoring.reward_weights
        if not (evaluation and (functions or scoring)):
            return evaluation
        dataset = self.dataset(setup)
        data = replace(dataset, kind=dataset.kind._replace(with_columns=True)).split(split)
        assert data is not None
        if not data.item_count():
            require(
                not scoring, "A captioner's texts are sampled or rewarded only where the data has captions."
            )
            return evaluation
        rewards = Rewards.from_functions(functions, weights, setup, dataset.train_split)

        def make_completion(index: int, record: Record) -> Completion:
            example = rewards.describe_example(
                split, data, index, IMAGE_PROMPT, data.items(index), data.image_columns(index)
            )
            tokens = [token for token in record["_tokens"] if token != PAD]
            return Completion(example, record["caption"], tokens, END in tokens)

        return add_reward_scores(evaluation, rewards, make_completion, scoring)

    def _make_usual_evaluation(self, setup: Setup, model: CaptionModel, split: str) -> Evaluation | None:
        draws = TextDraws.of(setup)
        examples = self.dataset(setup).examples(split)
        tokenizer = self.captioner.tokenizer(setup)
        if examples is None:
            return None
        data = examples.split
        limit = self.text_limit(setup)
        limit.check(*self.measure_lengths(setup, [split]))
        if not data.item_count():
            return self._caption_images(setup, model, examples, lambda index: {"image_id": data.id(index)})

        def tokenize_references(index: int) -> list[list[int]]:
            return [
                tokenizer.encode(tokenizer.rules.plain_words(text), limit.most) for text in data.items(index)
            ]

        def batch(indices: range) -> Inputs:
            targets = pad_captions([tokenize_references(index) for index in indices])
            if draws:
                noise = draws.make_noise(indices, limit.most)
            else:
                noise = self._decoding_noise(setup, [data.names[index] for index in indices])
            return examples.load_inputs(indices) | {"targets": targets, "noise": noise}

        def decode_and_score(model: CaptionModel, batch: Inputs) -> tuple[Tensor, Loss]:
            batch = batch | {"features": get_image_features(model.backbone, batch)}  # The backbone runs once.
            if draws:
                captions = sample_captions(
                    model.decoder, model.encode(batch), ALPHABET, batch["noise"], draws.sampling
                )
            else:
                captions = self._decode(model, batch)
            return captions, self.loss_per_image(model, batch)

        def make_record(index: int, tokens: list[int], sums: object) -> Record:
            return {
                "image_id": data.id(index),
                "caption": tokenizer.caption(tokens),
                "_references": data.items(index),
                "_sums": sums,
                "_tokens": tokens,
            }

        def make_records(indices: range, outputs: tuple[Tensor, Loss]) -> list[Record]:
            captions, loss = outputs
            records = []
            for index, tokens, sums in zip(indices, captions.tolist(), sums_per_example(loss), strict=True):
                if draws:
                    sampled = [make_record(index, sample, sums) for sample in tokens]
                    records.append(sampled[0] | {SAMPLED: sampled})
                else:
                    records.append(make_record(index, tokens, sums))
            return records

        def show_example(index: int, record: Record) -> Sample:
            return Sample(record["caption"], examples.picture(index), record["_references"])

        return Evaluation(
            len(data),
            batch,
            setup.make_eval_step(model, decode_and_score),
            make_records,
            score=self._score,
            sample=show_example,
            example_scores=_cider_per_image,
        )

    def prediction(self, setup: Setup, model: CaptionModel, query: Query) -> Evaluation:
        require(not query.texts, "A captioner takes no --text.")
        examples = self.dataset(setup).new_examples(query, [])
        paths = examples.split.names
        return self._caption_images(setup, model, examples, lambda index: {"image": paths[index]})

    def _caption_images(
        self, setup: Setup, model: CaptionModel, examples: Examples, identify: Callable[[int], Record]
    ) -> Evaluation:
        """Returns an evaluation without scores, for images that have no references."""
        tokenizer = self.captioner.tokenizer(setup)
        paths = examples.split.names

        def batch(indices: range) -> Inputs:
            file_names = [Path(paths[index]).name for index in indices]
            return examples.load_inputs(indices) | {"noise": self._decoding_noise(setup, file_names)}

        def make_records(indices: range, tokens: Tensor) -> list[Record]:
            captions = map(tokenizer.caption, tokens.tolist())
            return [
                identify(index) | {"caption": caption}
                for index, caption in zip(indices, captions, strict=True)
            ]

        return Evaluation(len(examples), batch, setup.make_eval_step(model, self._decode), make_records)

    def _decoding_noise(self, setup: Setup, names: Sequence[str]) -> Tensor:
        """Returns uniform noise [B, T] by the images' names, so that no caption depends on its batch."""
        rngs = (np.random.default_rng(derive_seed(setup.seed, "decoding", name)) for name in names)
        length = self.text_limit(setup).most
        return torch.from_numpy(np.stack([rng.random(length, np.float32) for rng in rngs]))

    def _decode(self, model: CaptionModel, batch: Inputs) -> Tensor:
        """Returns a caption for each image, as int64 [B, T]."""
        return self.captioner.decoding(model.decoder, model.encode(batch), ALPHABET, batch["noise"])

    def _score(self, records: list[Record]) -> Scores:
        captions, references = _captions_and_references(records)
        scores = score_captions(captions, references)
        for name in self.captioner.java_scores:
            try:
                scores[name] = compute_java_score(name, captions, references)
            except ScoreUnavailableError as reason:
                log.warning(f"{name} is unavailable: {reason}.")
        return scores | mean_scores(records)


def _captions_and_references(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    return [record["caption"] for record in records], [record["_references"] for record in records]


def _cider_per_image(records: list[Record]) -> tuple[str, list[float]]:
    return "cider", caption_statistics(*_captions_and_references(records))[:, 0].tolist()
