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
from purestep.data.formats.entries import SPLITS
from purestep.data.packed import Split
from purestep.data.splits import Data
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.contrastive import ContrastiveModel, compare_all, sentence_vector
from purestep.models.layouts import CLASSIFIER_LAYOUTS
from purestep.tasks.common.caching import filled_cache
from purestep.tasks.common.dataset import Dataset, Examples, ImageTask, class_names, text_digest
from purestep.tasks.common.terms import padded
from purestep.tasks.common.text import Text, vocabulary_rules
from purestep.tasks.common.text_limits import Lengths, TextLimit, measure_splits, measure_texts
from purestep.tasks.common.vision import Inputs, Vision
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Scores, Setup, Sources
from purestep.utils.errors import require, require_choice

_RECALL_AT = (1, 5, 10)
_PAIRS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class DualEncoderTask(ImageTask):
    """With `cache_text`, a pretrained text encoder is frozen and runs once per caption.

    `pooling` is "mean" or "pooler". With `zero_shot`, an evaluation reads labelled images instead of
    captions, and classifies them by the `prompt` for each class.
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

    def vocabulary(self, setup: Setup) -> Vocabulary:
        return self.text.vocabulary(setup, lambda: self.dataset(setup).train().all_items())

    def _token_counter(self, setup: Setup) -> Callable[[str], int]:
        vocabulary = self.vocabulary(setup)
        return lambda text: len(vocabulary.pieces(text)) + 2

    def measure(self, setup: Setup, splits: Sequence[str] = SPLITS) -> list[Lengths]:
        """Returns the lengths of the captions in these splits."""
        return measure_splits(self.dataset(setup), self._token_counter(setup), splits)

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.text.limit(setup, partial(self.measure, setup))

    def text_network(self, setup: Setup) -> Any:
        setup = replace(setup, new_weights=setup.new_weights or self.cache_text)
        network = self.text.network(setup, self.vocabulary(setup), longest=self.text_limit(setup).longest)
        has_pooler = getattr(network, "pooler", None) is not None
        require(has_pooler or self.pooling == "mean", f"{self.text.name} has no pooler. Use pooling='mean'.")
        if self.pooling == "mean":
            network.pooler = None
        return network

    def tokens(self, setup: Setup, texts: Sequence[str]) -> Inputs:
        vocabulary, limit = self.vocabulary(setup), self.text_limit(setup)
        rows = [vocabulary.sentence(text, limit.most) for text in texts]
        tokens = padded(rows, vocabulary.pad, limit.padded_length(setup.stage, max(map(len, rows))))
        return {"tokens": tokens, "visible": tokens != vocabulary.pad}

    def _frozen_vectors(self, setup: Setup, texts: Sequence[str]) -> Tensor:
        setup = _unpadded(setup)
        network = setup.memoize(
            (self.text, self.pooling, setup.stage.precision),
            lambda: self.text_network(setup).to(setup.device).eval(),
        )
        with torch.no_grad():
            return sentence_vector(
                network, **{n: x.to(setup.device) for n, x in self.tokens(setup, texts).items()}
            )

    def _frozen_identity(self, setup: Setup) -> list[bytes]:
        """Returns all that a text's frozen vector depends on, apart from the text."""
        vocabulary, tokenizer = self.vocabulary(setup), self.text.stored_tokenizer(setup, tuple)
        with torch.device("meta"):  # Only its config is needed.
            config = self.text.network(replace(_unpadded(setup), new_weights=False), vocabulary).config
        conditions = (
            config.to_json_string(use_diff=False), config._attn_implementation, self.text.max_length,
            self.pooling, metadata.version("tokenizers"),
        )  # fmt: skip
        return [self.text.first_weights(setup), tokenizer, repr(conditions).encode()]

    def caption_reader(
        self, setup: Setup, split: Split, title: str
    ) -> Callable[[Sequence[int], Sequence[str]], Inputs]:
        """A function of captions' indices in the split and their texts, to the model's input."""
        if not self.cache_text:
            return lambda item_indices, texts: self.tokens(setup, texts)
        cache = filled_cache(
            setup,
            setup.memoize(
                (self.text, self.pooling, setup.stage.precision, "identity"),
                lambda: self._frozen_identity(setup),
            ),
            [
                text_digest(vocabulary_rules(setup, "text_tokenizer").composed(text))
                for text in split.all_items()
            ],
            lambda item_indices: self._frozen_vectors(
                setup, [split.item(item_index) for item_index in item_indices]
            )[:, None],
            f"{title} caption",
        )
        return lambda item_indices, texts: {
            "vectors": torch.from_numpy(np.concatenate([cache[p] for p in item_indices]))
        }

    def sources(self, setup: Setup) -> Sources:
        dataset, is_for_a_score = self.dataset(setup), len(setup.source_splits) == 1
        return (
            replace(dataset, kind=kinds.LABELS) if self.zero_shot and is_for_a_score else dataset
        ).sources()

    def example_digests(self, setup: Setup, split: str) -> list[list[str]] | None:
        dataset, is_for_a_score = self.dataset(setup), split != "train" or len(setup.source_splits) == 1
        if self.zero_shot and is_for_a_score:
            dataset = replace(dataset, kind=kinds.LABELS)
        return dataset.entry_digests(split)

    def evaluation(self, setup: Setup, model: ContrastiveModel, split: str) -> Evaluation | None:
        dataset = self.dataset(setup)
        examples = (replace(dataset, kind=kinds.LABELS) if self.zero_shot else dataset).examples(split)
        if examples is None:
            return None
        return (
            self._zero_shot(setup, model, examples)
            if self.zero_shot
            else self._retrieval(setup, model, examples, split)
        )

    def _retrieval(self, setup: Setup, model: ContrastiveModel, examples: Examples, title: str) -> Evaluation:
        split = examples.split
        require(split.item_count(), f"Retrieval needs captions, and {setup.data} lists only images.")
        self.text_limit(setup).check(*self.measure(setup, [title]))
        read = self.caption_reader(setup, split, title)

        def batch(indices: range) -> dict[str, Any]:
            item_indices = range(split.item_indices(indices[0]).start, split.item_indices(indices[-1]).stop)
            return {
                **examples.plain(indices),
                "text": read(item_indices, [split.item(item_index) for item_index in item_indices]),
            }

        def records(indices: range, outputs: tuple[Tensor, Tensor, list[Tensor]]) -> list[Record]:
            images, texts, *tail = (x.float().cpu().numpy().copy() for x in (*outputs[:2], *outputs[2]))
            by_image = np.split(texts, np.cumsum([len(split.item_indices(index)) for index in indices])[:-1])
            return [
                {"image_id": split.id(index), "_image": image, "_texts": own, "_tail": [] if index else tail}
                for index, image, own in zip(indices, images, by_image, strict=True)
            ]

        def sample(index: int, record: Record) -> Sample:
            return Sample("", examples.picture(index), split.items(index))

        step = setup.make_eval_step(model, _embedded)
        return Evaluation(len(split), batch, step, records, _recalls, sample, _recall_of_each)

    def _choices(
        self,
        setup: Setup,
        model: ContrastiveModel,
        examples: Examples,
        texts: Sequence[str],
        names: Sequence[str],
        key: str,
    ) -> Evaluation:
        """Picks for each image the one of `texts` that fits it best, and gives that one's name."""
        self.text_limit(setup).check(measure_texts(texts, self._token_counter(setup)))
        inputs = (
            {"vectors": self._frozen_vectors(setup, texts).cpu()}
            if self.cache_text
            else self.tokens(setup, texts)
        )
        step = setup.make_eval_step(
            model, lambda model, batch: compare_all(*_embedded(model, batch)).argmax(1)
        )

        def records(indices: range, best: Tensor) -> list[Record]:
            return [
                {
                    key: examples.split.id(i),
                    "label": names[choice],
                    "_labels": [n for n, _ in examples.content(i)],
                }
                for i, choice in zip(indices, best.tolist(), strict=True)
            ]

        return Evaluation(
            len(examples), lambda indices: {**examples.plain(indices), "text": inputs}, step, records
        )

    def _zero_shot(self, setup: Setup, model: ContrastiveModel, examples: Examples) -> Evaluation:
        names = class_names([examples.split])
        prompts = [self.prompt.replace("{}", name.replace("_", " ")) for name in names]

        def score(records: list[Record]) -> Scores:
            hits = [record["label"] in record["_labels"] for record in records if record["_labels"]]
            return {"accuracy": float(np.mean(hits))}

        return replace(self._choices(setup, model, examples, prompts, names, "image_id"), score=score)

    def prediction(self, setup: Setup, model: ContrastiveModel, query: Query) -> Evaluation:
        require(len(query.texts) > 1, "Give the texts to choose among: --text='a dog' --text='a cat'.")
        examples = self.dataset(setup).new_examples(query, [])
        return self._choices(setup, model, examples, query.texts, query.texts, "image")


def _unpadded(setup: Setup) -> Setup:
    """Returns the setup for frozen vectors. Runs share them, so they mustn't depend on a run's padding."""
    return replace(setup, stage=replace(setup.stage, pad_to_multiple=None))


def projected(critic: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The two sides [B, P] and [N, P] as the critic compares them, and its tail."""
    return critic.left(a), critic.right(b), critic.tail()


def _embedded(model: ContrastiveModel, batch: dict[str, Any]) -> tuple[Tensor, Tensor, list[Tensor]]:
    return projected(model.critics["cross"], model.image_vector(batch), model.text_vector(batch["text"]))


def _ranks(records: list[Record]) -> tuple[Tensor, Tensor, Tensor]:
    """Each caption's and each image's number of wrong matches before a right one, and each caption's image.

    A tie counts against the right one, and so does a NaN.
    """
    images = torch.from_numpy(np.stack([record["_image"] for record in records]))
    texts = torch.from_numpy(np.concatenate([record["_texts"] for record in records]))
    tail = [torch.from_numpy(weight) for weight in records[0]["_tail"]]
    owner = torch.repeat_interleave(torch.tensor([len(record["_texts"]) for record in records]))
    rows = max(1, _PAIRS_AT_ONCE // len(texts)) if tail else len(images)
    values = torch.cat([compare_all(part, texts, tail) for part in images.split(rows)])
    right = owner == torch.arange(len(images))[:, None]
    own_image = values[owner, torch.arange(len(texts))]
    own_text = values.masked_fill(~right, -torch.inf).amax(1, keepdim=True)
    return (~(values < own_image) & ~right).sum(0), (~(values < own_text) & ~right).sum(1), owner


def _recalls(records: list[Record]) -> Scores:
    directions = dict(zip(("text_to_image", "image_to_text"), _ranks(records), strict=False))
    scores = {
        f"{name}_r{k}": float((ranks < k).double().mean())
        for name, ranks in directions.items()
        for k in _RECALL_AT
    }
    return {"recall": float(np.mean(list(scores.values()))), **scores}


def _recall_of_each(records: list[Record]) -> tuple[str, list[float]]:
    ranks, _, owner = _ranks(records)
    return "text_to_image_r10", (np.bincount(owner, ranks < 10) / np.bincount(owner)).tolist()
