"""Binary classification of an image with its text, by VL-BERT, in the format of Hateful Memes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from purestep.core.losses import Loss
from purestep.data import kinds
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.example_losses import IGNORED, sum_over_examples
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.supervised import BatchEncoder
from purestep.tasks.interface import Query, Setup, Training
from purestep.tasks.vlbert.binary_classification import (
    BinaryClassification,
    binary_cross_entropy_and_accuracy,
    stack_labels,
)
from purestep.tasks.vlbert.model_settings import pad_sentences
from purestep.tasks.vlbert.roc_star import RocStar
from purestep.utils.errors import require

_SPECIAL_TOKENS = 2  # the start and the end


@dataclass(frozen=True)
class Memes(BinaryClassification):
    """Binary classification of an image with its text, as in Hateful Memes.

    Attributes:
        vlbert: the model and its data.
        roc_star: trains on a smooth stand-in for AUROC. Without it, the loss is the binary cross-entropy.

    Example:
        >>> from purestep.tasks.catalogue import Memes, RocStar, SmallCnn, Vision, VlBert
        >>> task = Memes(VlBert(Vision(SmallCnn())), roc_star=RocStar())
    """

    roc_star: RocStar | None = None

    metric = "auroc"
    file_format = "csv"
    example_query = (("path", "meme.png"), ("text", "its words"))

    def __post_init__(self) -> None:
        require(isinstance(self.roc_star, RocStar | None), "Memes.roc_star must be @RocStar() or None.")
        require(not self.vlbert.rows_from_words, "A meme's label has no name: unbind VlBert.rows_from_words.")

    def dataset(self, setup: Setup) -> Dataset:
        return self.vlbert.dataset(setup, kinds.MEMES)

    def item_text(self, item: Any) -> str:
        return " ".join([item["text"], *item["tags"]])

    def make_token_counter(self, setup: Setup) -> Callable[[Any], int]:
        vocabulary = self.vocabulary(setup)
        return lambda item: len(_tokenize_meme(vocabulary, item)) + _SPECIAL_TOKENS

    def model(self, setup: Setup) -> VlBertModel:
        return self.vlbert.build_classifier(
            self.dataset(setup), self.vocabulary(setup), self.text_limit(setup), "verdict", 1
        )

    def make_batch_encoder(self, setup: Setup, examples: Examples) -> BatchEncoder:
        vocabulary = self.vocabulary(setup)
        limit = self.text_limit(setup)

        def encode(inputs: Inputs, items: list[Any], rngs: object) -> Inputs:
            rows = []
            for item in items:
                pieces = _tokenize_meme(vocabulary, item)[: limit.most - _SPECIAL_TOKENS]
                rows.append([vocabulary.cls, *pieces, vocabulary.sep])
            return inputs | pad_sentences(setup, vocabulary, limit, rows) | {"label": stack_labels(items)}

        return encode

    def forward(self, model: VlBertModel, batch: Inputs) -> tuple[Loss, Inputs]:
        words, _ = model(batch, model.regions(model.features(batch), batch))
        logit = self.vlbert.classify(model, "verdict", words[:, 0])[:, 0]
        cross_entropy, accuracy = binary_cross_entropy_and_accuracy(logit, batch["label"])
        return Loss({"loss": cross_entropy}, {"accuracy": accuracy}), {"logit": logit}

    def count_terms(self, batch: Inputs) -> dict[str, Tensor]:
        return {"loss": (batch["label"] != IGNORED).sum()}

    def training(self, setup: Setup, model: VlBertModel) -> Training:
        training = super().training(setup, model)
        roc_star = self.roc_star
        if roc_star is None:
            return training

        def loss(model: VlBertModel, batch: Inputs) -> Loss:
            cross_entropy, outputs = self.forward(model, batch)
            return roc_star.loss(sum_over_examples(cross_entropy), outputs["logit"], batch)

        train_step = setup.make_train_step(model, loss, roc_star.count_terms)
        return replace(
            training,
            init=lambda: training.init().replace(extras=roc_star.init(setup.device)),
            train_step=roc_star.add_history(train_step, setup),
        )

    def query_items(self, query: Query) -> list[Any]:
        require(query.texts, "Give the words that go with the image: --text='...'.")
        return [{"text": text, "tags": [], "label": None} for text in query.texts]


def _tokenize_meme(vocabulary: Vocabulary, item: Any) -> list[int]:
    """Returns the pieces of a meme's text and of its tags, with a separator before each tag."""
    tokens = list(vocabulary.pieces(item["text"]))
    for tag in item["tags"]:
        tokens += [vocabulary.sep, *vocabulary.pieces(tag)]
    return tokens
