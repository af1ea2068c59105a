"""CLIP-Lite's clustered negatives: every second example is a similar partner of the one before."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import safetensors.numpy
import torch

from purestep.core.run_lengths import Length, check_length, to_steps
from purestep.data.order import Visit
from purestep.data.packed_split import Split
from purestep.data.text.clusters import cluster_vectors, word_vectors
from purestep.models.classifier import pool_features
from purestep.models.published_weights import explain_loading_errors, load_published
from purestep.tasks.common.text_encoder import count_positions
from purestep.tasks.common.text_limits import CEILING, Lengths, TextLimit
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, require_int
from purestep.utils.words import UNICODE

_FEWEST_CLUSTERS = 2
_CAPTIONS_AT_ONCE = 64


@dataclass(frozen=True)
class Clusters:
    """Harder negatives for CLIP-Lite, from clusters of similar captions.

    Each image is clustered by its first caption. The number of clusters grows, and changes between epochs.

    Attributes:
        start: when the clusters come into use, such as 0.5 of the stage, a step or "3 epochs".
        most: the number of clusters grows from 2 at `start` to this at the stage's end.
        sentence_model: a Hugging Face model that embeds the captions. Without one, their words are compared.

    Example:
        >>> from purestep.tasks.catalogue import ClipLite, Clusters, SmallCnn, Vision
        >>> task = ClipLite(Vision(SmallCnn()), clusters=Clusters(start=0.25, most=20))
    """

    start: Length = 0.5
    most: int = 10
    sentence_model: str | None = None

    def __post_init__(self) -> None:
        check_length("Clusters.start", self.start)
        require_int("Clusters.most", self.most, minimum=_FEWEST_CLUSTERS)

    def make_pairer(
        self, setup: Setup, split: Split, max_length: int | None = None
    ) -> Callable[[list[Visit], int], list[Visit]]:
        """Returns a function of a shard's visits and the step, which puts a partner in every second position.

        Args:
            setup: what the driver gives the task.
            split: the train split. Its clusters are computed once, as an asset of the run.
            max_length: the limit that the user has bound for the captions, if any.
        """
        batch_size = setup.stage.batch_size
        require(
            batch_size % (2 * setup.shards) == 0,
            f"Clustered negatives come in pairs: make BATCH_SIZE a multiple of {2 * setup.shards}.",
        )

        def cluster_captions() -> bytes:
            vectors = self._embed_first_captions(split, setup.device, max_length)
            labels = cluster_vectors(vectors, range(_FEWEST_CLUSTERS, self.most + 1), setup.seed)
            return safetensors.numpy.save({"labels": labels})

        settings = f"{self.most} {self.sentence_model}"
        stored = setup.assets.get("clusters.safetensors", cluster_captions, settings=settings)
        # A row for each number of clusters, with each image's cluster.
        labels = safetensors.numpy.load(stored)["labels"]
        total_steps = setup.count_steps()
        start = to_steps(self.start, total_steps)

        def count_clusters(step: int) -> int:
            epoch = step * batch_size // len(split)
            epoch_start = (epoch * len(split) + batch_size - 1) // batch_size  # the epoch's first whole step
            count = round(self.most * (epoch_start - start) / max(1, total_steps - start))
            return min(self.most, max(_FEWEST_CLUSTERS, count))

        @cache
        def find_members(cluster_count: int, label: int) -> np.ndarray:
            return np.flatnonzero(labels[cluster_count - _FEWEST_CLUSTERS] == label)

        def draw_partner(anchor: int, visit: Visit, cluster_count: int) -> Visit:
            """Returns a visit to another image of the anchor's cluster, or `visit` if there is none."""
            members = find_members(cluster_count, int(labels[cluster_count - _FEWEST_CLUSTERS, anchor]))
            if len(members) == 1:
                return visit
            position = np.searchsorted(members, anchor) + visit.rng.integers(1, len(members))
            return Visit(int(members[position % len(members)]), visit.rng)

        def pair_up(visits: list[Visit], step: int) -> list[Visit]:
            if step < start:
                return visits
            cluster_count = count_clusters(step)
            paired = list(visits)
            for row in range(1, len(visits), 2):
                paired[row] = draw_partner(visits[row - 1].example, visits[row], cluster_count)
            return paired

        return pair_up

    def _embed_first_captions(self, split: Split, device: torch.device, max_length: int | None) -> np.ndarray:
        """Returns a vector for each image."""
        texts = [split.items(index)[0] for index in range(len(split))]
        if self.sentence_model is None:
            return word_vectors(list(map(UNICODE.words_to_compare, texts)))
        from transformers import AutoModel, AutoTokenizer

        with explain_loading_errors(self.sentence_model):
            tokenizer = AutoTokenizer.from_pretrained(self.sentence_model)
        remedy = "Choose another Clusters.sentence_model."
        network = load_published(AutoModel, self.sentence_model, remedy).to(device)

        texts = list(map(UNICODE.compose_accents, texts))
        most_tokens = min(count_positions(network.config) or CEILING, max_length or CEILING)
        lengths = [len(tokenizer(text, verbose=False)["input_ids"]) for text in texts]
        limit = TextLimit("Text.max_length", most_tokens, most_tokens, cuts=max_length is not None)
        limit.check(
            Lengths("captions for Clusters.sentence_model", lengths, lambda index: split.names[index])
        )

        vectors = []
        for first in range(0, len(texts), _CAPTIONS_AT_ONCE):
            inputs = tokenizer(
                texts[first : first + _CAPTIONS_AT_ONCE],
                padding=True,
                truncation=True,
                max_length=most_tokens,
                return_tensors="pt",
            ).to(device)
            with torch.inference_mode():
                vectors.append(
                    pool_features(network(**inputs).last_hidden_state, inputs["attention_mask"]).cpu()
                )
        return torch.cat(vectors).numpy()
