"""The captioning model's settings, and captions as tensors.

Shapes: B images, K captions per image, T tokens, R regions, D feature width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Mean
from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.text.tokenizer import END, PAD, SPECIALS, START, Tokenizer, train_tokenizer
from purestep.models.caption_decoding import Alphabet, Decoding
from purestep.models.caption_model import CaptionModel
from purestep.models.text_decoder import Decoder, TextDecoder
from purestep.scoring.java import JAVA_SCORES
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.text_encoder import vocabulary_rules
from purestep.tasks.common.text_limits import Lengths, TextLimit, find_limit
from purestep.tasks.common.vision import Vision
from purestep.tasks.interface import Setup
from purestep.utils.errors import require_choice, require_int

ALPHABET = Alphabet(pad=PAD, start=START, end=END, specials=SPECIALS)

# The tensors with a row for each token. A run that starts from them takes the tokenizer along.
_TOKEN_TABLES = "decoder.words.* decoder.output_bias head.*"


@dataclass(frozen=True)
class Captioner:
    """The captioning model and its data, which the captioning tasks share.

    The decoder has a position for each token of the data's longest caption with its end token, and at least
    `min_positions`.

    Attributes:
        vision: the image encoder and its preprocessing.
        decoder: the sizes of the text decoder.
        vocabulary_size: the most tokens that the tokenizer learns from the training captions.
        max_length: if it is set, the decoder has so many positions, and longer captions are cut.
        decoding: how evaluation and prediction write a caption.
        data: how the data is read and split.
        java_scores: adds "meteor" or "spice" to each evaluation, where they can be computed.
        min_positions: the fewest positions that the decoder has if `max_length` is unset.

    Example:
        >>> from purestep.tasks.catalogue import Captioner, Decoder, SmallCnn, Vision
        >>> captioner = Captioner(Vision(SmallCnn(), image_size=64), Decoder(width=128, heads=4))
    """

    vision: Vision
    decoder: Decoder = field(default_factory=Decoder)
    vocabulary_size: int = 10_000
    max_length: int | None = None
    decoding: Decoding = field(default_factory=Decoding)
    data: Data = field(default_factory=Data)
    java_scores: Sequence[str] = ()
    min_positions: int = 30

    def __post_init__(self) -> None:
        require_int("Captioner.vocabulary_size", self.vocabulary_size)
        require_int("Captioner.min_positions", self.min_positions, minimum=2)
        if self.max_length is not None:
            require_int("Captioner.max_length", self.max_length, minimum=2)
        for name in self.java_scores:
            require_choice("Each of Captioner.java_scores", name, JAVA_SCORES)

    def dataset(self, setup: Setup) -> Dataset:
        """Returns the images with their captions. An example is an image."""
        return Dataset(setup, kinds.CAPTIONS, self.data, self.vision)

    def tokenizer(self, setup: Setup) -> Tokenizer:
        """Returns the run's tokenizer, which is trained once on the training captions."""

        def train() -> bytes:
            rules = vocabulary_rules(setup, "tokenizer.model")
            captions = map(rules.plain_words, self.dataset(setup).train_split().all_items())
            return train_tokenizer(captions, self.vocabulary_size)

        settings = f"vocabulary_size={self.vocabulary_size}"
        stored = setup.assets.get("tokenizer.model", train, _TOKEN_TABLES, settings, is_vocabulary=True)
        return setup.memoize(
            "tokenizer", lambda: Tokenizer(stored, vocabulary_rules(setup, "tokenizer.model"))
        )

    def make_token_counter(self, setup: Setup, with_start: bool = False) -> Callable[[str], int]:
        """Returns a function that counts a caption's tokens with its end and, if `with_start`, its start."""
        tokenizer = self.tokenizer(setup)
        start_tokens = 1 if with_start else 0
        return lambda caption: start_tokens + len(tokenizer.encode(tokenizer.rules.plain_words(caption)))

    def text_limit(self, setup: Setup, measure: Callable[[], list[Lengths]]) -> TextLimit:
        """Returns the limit on a caption's tokens, whose `most` is the number of the decoder's positions.

        Args:
            setup: what the driver gives the task.
            measure: returns the captions' lengths in all splits.
        """
        limit = find_limit(setup, "Captioner.max_length", self.max_length, measure)
        if limit.cuts:
            return limit
        positions = max(limit.longest, self.min_positions)
        return replace(limit, longest=positions, most=positions)

    def build_model(self, setup: Setup, positions: int) -> CaptionModel:
        """Returns a new model whose decoder has so many `positions`."""
        token_count = len(self.tokenizer(setup))
        backbone, feature_width = self.dataset(setup).backbone()
        return CaptionModel(backbone, TextDecoder(self.decoder, feature_width, token_count, positions))


def pad_captions(captions: Sequence[Sequence[list[int]]], shape: tuple[int, int] = (0, 0)) -> Tensor:
    """Returns tokenized captions as int64 [B, K, T], filled up with PAD.

    Args:
        captions: for each of B images, the tokens of each of its captions.
        shape: the least K and the least T.

    Example:
        >>> from purestep.tasks.captioning.captioner import pad_captions
        >>> pad_captions([[[7, 8, 2], [9, 2]], [[7, 2]]]).tolist()
        [[[7, 8, 2], [9, 2, 0]], [[7, 2, 0], [0, 0, 0]]]
    """
    most_captions = max(map(len, captions))
    longest = max(len(tokens) for image_captions in captions for tokens in image_captions)
    padded = np.full((len(captions), max(most_captions, shape[0]), max(longest, shape[1])), PAD)
    for image, image_captions in enumerate(captions):
        for index, tokens in enumerate(image_captions):
            padded[image, index, : len(tokens)] = tokens
    return torch.from_numpy(padded)


def previous_tokens(targets: Tensor, first: int = START) -> Tensor:
    """Returns the decoder's input for `targets` [B, K, T]: the `first` token, then all but their last."""
    return F.pad(targets[..., :-1], (1, 0), value=first)


def caption_cross_entropy(
    decoder: TextDecoder, features: Tensor, visible: Tensor | None, targets: Tensor, first: int
) -> Mean:
    """Returns for each image the summed cross-entropy [B] of its captions' tokens, and their number [B].

    Args:
        decoder: predicts each token from those before it.
        features: [B, R, D], of the images' regions.
        visible: bool [B, R], False for regions that are padding. None if there are none.
        targets: int64 [B, K, T], the captions. PAD isn't scored.
        first: the token that the decoder reads before a caption's first.
    """
    scored = targets != PAD
    memories = decoder.precompute_cross_attention(features, visible)
    losses = decoder.negative_log_likelihood(memories, previous_tokens(targets, first), targets, scored)
    return Mean(losses.sum((1, 2)), scored.sum((1, 2)))
