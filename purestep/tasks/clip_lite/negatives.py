"""CLIP-Lite's clustered negatives: every second example is a similar partner of the one before."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import safetensors.numpy
import torch

from purestep.core.lengths import Length, check_length, in_steps
from purestep.data.order import Visit
from purestep.data.packed import Split
from purestep.data.text.clusters import clusterings, word_vectors
from purestep.models.classifier import pooled
from purestep.models.first_weights import fetching, load_published
from purestep.tasks.common.text import count_positions
from purestep.tasks.common.text_limits import CEILING, Lengths, TextLimit
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, require_int
from purestep.utils.words import UNICODE

_CHUNK = 64


@dataclass(frozen=True)
class Clusters:
    """Harder negatives for CLIP-Lite, from clusters of similar captions.

    From `start` on, the number of clusters grows from 2 to `most`, and changes between epochs.

    Each image's first caption is clustered: by a Hugging Face `sentence_model`, or else by its words.
    """

    start: Length = 0.5
    most: int = 10
    sentence_model: str | None = None

    def __post_init__(self) -> None:
        check_length("Clusters.start", self.start)
        require_int("Clusters.most", self.most, minimum=2)

    def count(self, step: int, setup: Setup, size: int) -> int | None:
        """The number of clusters for the batch of `step`, if they are in use by then."""
        total, batch_size = setup.stage.steps, setup.stage.batch_size
        start = in_steps(self.start, total)
        if step < start:
            return None
        epoch_start = -(-(step * batch_size // size * size) // batch_size)
        return min(self.most, max(2, round(self.most * (epoch_start - start) / max(1, total - start))))

    def pairing(
        self, setup: Setup, split: Split, max_length: int | None = None
    ) -> Callable[[list[Visit], int], list[Visit]]:
        """A function of a shard's visits and the step, which puts a partner in every second position.

        `max_length` is the limit that the user has bound for the captions, if any.
        """
        require(
            setup.stage.batch_size % (2 * setup.shards) == 0,
            f"Clustered negatives come in pairs: make BATCH_SIZE a multiple of {2 * setup.shards}.",
        )

        def build() -> bytes:
            vectors = self._vectors(split, setup.device, max_length)
            return safetensors.numpy.save(
                {"labels": clusterings(vectors, range(2, self.most + 1), setup.seed)}
            )

        stored = setup.assets.get(
            "clusters.safetensors", build, settings=f"{self.most} {self.sentence_model}"
        )
        labels = safetensors.numpy.load(stored)["labels"]

        @cache
        def members(count: int, label: int) -> np.ndarray:
            return np.flatnonzero(labels[count - 2] == label)

        def partner(anchor: int, visit: Visit, count: int) -> Visit:
            group = members(count, int(labels[count - 2, anchor]))
            if len(group) == 1:
                return visit
            position = np.searchsorted(group, anchor) + visit.rng.integers(1, len(group))
            return Visit(int(group[position % len(group)]), visit.rng)

        def paired(visits: list[Visit], step: int) -> list[Visit]:
            count = self.count(step, setup, len(split))
            return [
                partner(visits[row - 1].example, visit, count) if count and row % 2 else visit
                for row, visit in enumerate(visits)
            ]

        return paired

    def _vectors(self, split: Split, device: torch.device, max_length: int | None) -> np.ndarray:
        texts = [split.items(index)[0] for index in range(len(split))]
        if self.sentence_model is None:
            return word_vectors(list(map(UNICODE.compared, texts)))
        from transformers import AutoModel, AutoTokenizer

        with fetching(self.sentence_model):
            tokenizer = AutoTokenizer.from_pretrained(self.sentence_model)
        remedy = "Choose another Clusters.sentence_model."
        network = load_published(AutoModel, self.sentence_model, remedy).to(device)
        texts = list(map(UNICODE.composed, texts))
        most = min(count_positions(network.config) or CEILING, max_length or CEILING)
        tokens = [len(tokenizer(text, verbose=False)["input_ids"]) for text in texts]
        TextLimit("Text.max_length", most, most, cuts=max_length is not None).check(
            Lengths("captions for Clusters.sentence_model", tokens, split.names.__getitem__)
        )
        vectors = []
        for start in range(0, len(texts), _CHUNK):
            inputs = tokenizer(
                texts[start : start + _CHUNK],
                padding=True,
                truncation=True,
                max_length=most,
                return_tensors="pt",
            ).to(device)
            with torch.inference_mode():
                vectors.append(pooled(network(**inputs).last_hidden_state, inputs["attention_mask"]).cpu())
        return torch.cat(vectors).numpy()
