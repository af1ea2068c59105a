"""What surrounds CLIP-Lite's loss: the two encoders, retrieval, and zero-shot classification.

Shapes: B images, N texts, T tokens, H text width, P projection width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.packed_split import Split
from purestep.data.tables.reading_settings import SPLITS
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.checkpoint_layouts import CLASSIFIER_LAYOUTS
from purestep.models.contrastive import ContrastiveModel, compare_all, encode_sentences
from purestep.tasks.clip_lite.retrieval_scores import recall_per_image, score_retrieval
from purestep.tasks.common.feature_cache import cache_features
from purestep.tasks.common.image_dataset import Dataset, list_class_names
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.image_task import ImageTask
from purestep.tasks.common.sequences import pad_rows
from purestep.tasks.common.task_splits import text_digest
from purestep.tasks.common.text_encoder import Text, vocabulary_rules
from purestep.tasks.common.text_limits import Lengths, TextLimit, measure_splits, measure_texts
from purestep.tasks.common.vision import Vision
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Scores, Setup, Sources
from purestep.utils.errors import require, require_choice

# Takes some captions' indices in a split and their texts. Returns the text side's input.
CaptionReader = Callable[[Sequence[int], Sequence[str]], Inputs]
# The two sides [B, P] and [N, P] as a critic compares them, and the critic's remaining weights.
Projections = tuple[Tensor, Tensor, list[Tensor]]


@dataclass(frozen=True)
class DualEncoderTask(ImageTask):
    """A task with an image encoder and a text encoder whose vectors a critic compares.

    Attributes:
        vision: the image encoder and its preprocessing.
        text: the text encoder and its tokenizer.
        data: how the data is read and split.
        cache_text: whether a pretrained text encoder is frozen, and runs only once per caption.
        pooling: how a text becomes one vector: the "mean" of its tokens, or the encoder's "pooler".
        zero_shot: whether an evaluation classifies labelled images, instead of retrieving captions.
        prompt: the text for each class in that evaluation, with {} where the class's name goes.
    """

    vision: Vision
    text: Text = field(default_factory=Text)
    data: Data = field(default_factory=Data)
    cache_text: bool = False
    pooling: str = "mean"
    zero_shot: bool = False
    prompt: str = "a picture of a {}."

    metric = "recall"
    maximize = True
    example_query = (("path", "photo.jpg"), ("text", ["a dog", "a cat"]))
    layouts = CLASSIFIER_LAYOUTS

    def __post_init__(self) -> None:
        self.vision.require_no_boxes("ClipLite")
        require_choice("pooling", self.pooling, ("mean", "pooler"))
        require("{}" in self.prompt, "The prompt needs {} where the class's name goes.")
        require(
            not self.cache_text or (self.text.name and self.text.pretrained),
            "cache_text needs a pretrained encoder: bind Text.name.",
        )
        require(
            not (self.cache_text and self.vision.augmentation and self.vision.augmentation.flip),
            "Cached captions can't follow a mirrored image. Bind Augmentation.flip=0.0.",
        )

    def dataset(self, setup: Setup) -> Dataset:
        vision = self.vision.with_default_flip(0.0) if self.cache_text else self.vision
        return Dataset(setup, kinds.CAPTIONS, self.data, vision)

    def _labelled_dataset(self, setup: Setup) -> Dataset:
        """Returns the data as a zero-shot evaluation reads it."""
        return replace(self.dataset(setup), kind=kinds.LABELS)

    def vocabulary(self, setup: Setup) -> Vocabulary:
        """Returns the text encoder's tokenizer."""
        return self.text.vocabulary(setup, lambda: self.dataset(setup).train_split().all_items())

    def _make_token_counter(self, setup: Setup) -> Callable[[str], int]:
        vocabulary = self.vocabulary(setup)
        return lambda text: len(vocabulary.pieces(text)) + 2  # the start and the end

    def measure_lengths(self, setup: Setup, splits: Sequence[str] = SPLITS) -> list[Lengths]:
        """Returns the lengths of the captions in these `splits`."""
        return measure_splits(self.dataset(setup), self._make_token_counter(setup), splits)

    def text_limit(self, setup: Setup) -> TextLimit:
        """Returns how many tokens a text may have."""
        return self.text.text_limit(setup, partial(self.measure_lengths, setup))

    def build_text_network(self, setup: Setup) -> Any:
        """Returns the text encoder with its first weights, and with a pooler only if that is used."""
        if self.cache_text:  # The encoder lies outside the model, so no checkpoint supplies its weights.
            setup = replace(setup, new_weights=True)
        vocabulary = self.vocabulary(setup)
        network = self.text.build_network(setup, vocabulary, longest=self.text_limit(setup).longest)
        has_pooler = getattr(network, "pooler", None) is not None
        require(has_pooler or self.pooling == "mean", f"{self.text.name} has no pooler. Use pooling='mean'.")
        if self.pooling == "mean":
            network.pooler = None
        return network

    def tokenize(self, setup: Setup, texts: Sequence[str]) -> Inputs:
        """Returns the `texts` as "tokens", int64 [N, T], with "visible", which is False for padding."""
        vocabulary = self.vocabulary(setup)
        limit = self.text_limit(setup)
        rows = [vocabulary.sentence(text, limit.most) for text in texts]
        tokens = pad_rows(rows, vocabulary.pad, limit.padded_length(setup.stage, max(map(len, rows))))
        return {"tokens": tokens, "visible": tokens != vocabulary.pad}

    def _compute_frozen_vectors(self, setup: Setup, texts: Sequence[str]) -> Tensor:
        """Returns the frozen encoder's vectors [N, H], on the device."""
        setup = _without_padding(setup)
        network = setup.memoize(
            (self.text, self.pooling, setup.stage.precision),
            lambda: self.build_text_network(setup).to(setup.device).eval(),
        )
        inputs = {name: tensor.to(setup.device) for name, tensor in self.tokenize(setup, texts).items()}
        with torch.no_grad():
            return encode_sentences(network, **inputs)

    def _identify_frozen_encoder(self, setup: Setup) -> list[bytes]:
        """Returns all that a text's frozen vector depends on, apart from the text."""
        vocabulary = self.vocabulary(setup)
        tokenizer = self.text.tokenizer_asset(setup, tuple)
        with torch.device("meta"):  # Only the network's config is needed.
            without_weights = replace(_without_padding(setup), new_weights=False)
            config = self.text.build_network(without_weights, vocabulary).config
        conditions = (
            config.to_json_string(use_diff=False), config._attn_implementation, self.text.max_length,
            self.pooling, metadata.version("tokenizers"),
        )  # fmt: skip
        return [self.text.first_weights(setup), tokenizer, repr(conditions).encode()]

    def make_caption_reader(self, setup: Setup, split: Split, split_name: str) -> CaptionReader:
        """Returns a function that gives captions as tokens or, with `cache_text`, as "vectors" [N, H].

        Args:
            setup: what the driver gives the task.
            split: has the captions. With `cache_text`, those that the cache lacks are encoded now.
            split_name: such as "train", for the progress bar.
        """
        if not self.cache_text:
            return lambda item_indices, texts: self.tokenize(setup, texts)
        identity = setup.memoize(
            (self.text, self.pooling, setup.stage.precision, "identity"),
            lambda: self._identify_frozen_encoder(setup),
        )
        rules = vocabulary_rules(setup, "text_tokenizer")
        digests = [text_digest(rules.compose_accents(text)) for text in split.all_items()]

        def encode(item_indices: range) -> Tensor:
            return self._compute_frozen_vectors(setup, [split.item(index) for index in item_indices])[:, None]

        cache = cache_features(setup, identity, digests, encode, f"{split_name} caption")

        def read_vectors(item_indices: Sequence[int], texts: Sequence[str]) -> Inputs:
            return {"vectors": torch.from_numpy(np.concatenate([cache[index] for index in item_indices]))}

        return read_vectors

    def sources(self, setup: Setup) -> Sources:
        """Returns digests of the examples, by which a resume notices other data."""
        is_for_a_score = len(setup.source_splits) == 1
        if self.zero_shot and is_for_a_score:
            return self._labelled_dataset(setup).sources()
        return self.dataset(setup).sources()

    def example_digests(self, setup: Setup, split: str) -> list[list[str]] | None:
        is_for_a_score = split != "train" or len(setup.source_splits) == 1
        if self.zero_shot and is_for_a_score:
            return self._labelled_dataset(setup).entry_digests(split)
        return self.dataset(setup).entry_digests(split)

    def evaluation(self, setup: Setup, model: ContrastiveModel, split: str) -> Evaluation | None:
        dataset = self._labelled_dataset(setup) if self.zero_shot else self.dataset(setup)
        examples = dataset.examples(split)
        if examples is None:
            return None
        if self.zero_shot:
            return self._make_zero_shot_evaluation(setup, model, examples)
        return self._make_retrieval_evaluation(setup, model, examples, split)

    def _make_retrieval_evaluation(
        self, setup: Setup, model: ContrastiveModel, examples: Examples, split_name: str
    ) -> Evaluation:
        split = examples.split
        require(split.item_count(), f"Retrieval needs captions, and {setup.data} lists only images.")
        self.text_limit(setup).check(*self.measure_lengths(setup, [split_name]))
        read_captions = self.make_caption_reader(setup, split, split_name)

        def batch(indices: range) -> dict[str, Any]:
            item_indices = range(split.item_indices(indices[0]).start, split.item_indices(indices[-1]).stop)
            captions = [split.item(index) for index in item_indices]
            return {**examples.load_inputs(indices), "text": read_captions(item_indices, captions)}

        def make_records(indices: range, outputs: Projections) -> list[Record]:
            image_side, text_side, tail_weights = outputs
            caption_counts = [len(split.item_indices(index)) for index in indices]
            texts_by_image = np.split(copy_to_numpy(text_side), np.cumsum(caption_counts)[:-1])
            tail = [copy_to_numpy(weight) for weight in tail_weights]
            return [
                {
                    "image_id": split.id(index),
                    "_image": image,
                    "_texts": texts,
                    "_tail": tail if index == 0 else [],
                }
                for index, image, texts in zip(
                    indices, copy_to_numpy(image_side), texts_by_image, strict=True
                )
            ]

        def show_example(index: int, record: Record) -> Sample:
            return Sample("", examples.picture(index), split.items(index))

        return Evaluation(
            len(split),
            batch,
            setup.make_eval_step(model, _project_images_and_texts),
            make_records,
            score=score_retrieval,
            sample=show_example,
            example_scores=recall_per_image,
        )

    def _choose_among_texts(
        self,
        setup: Setup,
        model: ContrastiveModel,
        examples: Examples,
        texts: Sequence[str],
        labels: Sequence[str],
        id_key: str,
    ) -> Evaluation:
        """Returns an evaluation that gives each image the label of the text which fits it best."""
        self.text_limit(setup).check(measure_texts(texts, self._make_token_counter(setup)))
        if self.cache_text:
            text_inputs = {"vectors": self._compute_frozen_vectors(setup, texts).cpu()}
        else:
            text_inputs = self.tokenize(setup, texts)

        def batch(indices: range) -> dict[str, Any]:
            return {**examples.load_inputs(indices), "text": text_inputs}

        def find_best_texts(model: ContrastiveModel, batch: dict[str, Any]) -> Tensor:
            return compare_all(*_project_images_and_texts(model, batch)).argmax(1)

        def make_records(indices: range, best_texts: Tensor) -> list[Record]:
            return [
                {
                    id_key: examples.split.id(index),
                    "label": labels[best],
                    "_labels": [name for name, _ in examples.content(index)],
                }
                for index, best in zip(indices, best_texts.tolist(), strict=True)
            ]

        return Evaluation(len(examples), batch, setup.make_eval_step(model, find_best_texts), make_records)

    def _make_zero_shot_evaluation(
        self, setup: Setup, model: ContrastiveModel, examples: Examples
    ) -> Evaluation:
        names = list_class_names([examples.split])
        prompts = [self.prompt.replace("{}", name.replace("_", " ")) for name in names]

        def score(records: list[Record]) -> Scores:
            hits = [record["label"] in record["_labels"] for record in records if record["_labels"]]
            return {"accuracy": float(np.mean(hits))}

        choices = self._choose_among_texts(setup, model, examples, prompts, names, "image_id")
        return replace(choices, score=score)

    def prediction(self, setup: Setup, model: ContrastiveModel, query: Query) -> Evaluation:
        require(len(query.texts) > 1, "Give the texts to choose among: --text='a dog' --text='a cat'.")
        examples = self.dataset(setup).new_examples(query, [])
        return self._choose_among_texts(setup, model, examples, query.texts, query.texts, "image")


def project_pair(critic: Any, left: Tensor, right: Tensor) -> Projections:
    """Returns the vectors `left` and `right` as the `critic` compares them, and the critic's tail."""
    return critic.left(left), critic.right(right), critic.tail()


def copy_to_numpy(tensor: Tensor) -> np.ndarray:
    """Returns a `tensor` as a float32 array with memory of its own, for a record to keep."""
    return tensor.float().cpu().numpy().copy()


def _project_images_and_texts(model: ContrastiveModel, batch: dict[str, Any]) -> Projections:
    return project_pair(model.critics["cross"], model.image_vector(batch), model.text_vector(batch["text"]))


def _without_padding(setup: Setup) -> Setup:
    """Returns the setup for frozen vectors. Runs share them, so they mustn't depend on a run's padding."""
    return replace(setup, stage=replace(setup.stage, pad_to_multiple=None))
