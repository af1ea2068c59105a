"""Binary classification of an image with its text, by VL-BERT, in the format of Hateful Memes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from purestep.core.losses import Loss
from purestep.data import kinds
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.dataset import Dataset, Examples
from purestep.tasks.common.supervised import Encode
from purestep.tasks.common.terms import IGNORED, summed
from purestep.tasks.common.vision import Inputs
from purestep.tasks.interface import Query, Setup, Training
from purestep.tasks.vlbert.binary_classification import BinaryClassification, binary_terms, labels_of
from purestep.tasks.vlbert.roc_star import RocStar
from purestep.utils.errors import require


@dataclass(frozen=True)
class Memes(BinaryClassification):
    """Classifies an image with its text by binary cross-entropy or, with `roc_star`, by a smooth AUROC."""

    roc_star: RocStar | None = None

    metric = "auroc"
    file_format = "csv"
    example_query = (("path", "meme.png"), ("text", "its words"))

    def __post_init__(self) -> None:
        require(isinstance(self.roc_star, RocStar | None), "Memes.roc_star must be @RocStar() or None.")
        require(not self.vlbert.rows_from_words, "A meme's label has no name: unbind VlBert.rows_from_words.")

    def dataset(self, setup: Setup) -> Dataset:
        return self.vlbert.dataset(setup, kinds.MEMES)

    def statement(self, item: Any) -> str:
        return " ".join([item["text"], *item["tags"]])

    def token_counter(self, setup: Setup) -> Callable[[Any], int]:
        vocabulary = self.vocabulary(setup)
        return lambda item: len(_joined_pieces(vocabulary, item)) + 2

    def model(self, setup: Setup) -> VlBertModel:
        return self.vlbert.with_head(
            self.dataset(setup), self.vocabulary(setup), self.text_limit(setup), "verdict", 1
        )

    def encoder(self, setup: Setup, examples: Examples) -> Encode:
        vocabulary, limit = self.vocabulary(setup), self.text_limit(setup)

        def row(item: Any) -> list[int]:
            return [vocabulary.cls, *_joined_pieces(vocabulary, item)[: limit.most - 2], vocabulary.sep]

        def encode(inputs: Inputs, items: list[Any], rngs: object) -> Inputs:
            return (
                inputs
                | self.vlbert.tensors(setup, vocabulary, limit, list(map(row, items)))
                | {"label": labels_of(items)}
            )

        return encode

    def forward(self, model: VlBertModel, batch: Inputs) -> tuple[Loss, Inputs]:
        words, _ = model(batch, model.regions(model.features(batch), batch))
        logit = self.vlbert.classify(model, "verdict", words[:, 0])[:, 0]
        bce, accuracy = binary_terms(logit, batch["label"])
        return Loss({"loss": bce}, {"accuracy": accuracy}), {"logit": logit}

    def counts(self, batch: Inputs) -> dict[str, Tensor]:
        return {"loss": (batch["label"] != IGNORED).sum()}

    def training(self, setup: Setup, model: VlBertModel) -> Training:
        training = self.vlbert.checked(super().training(setup, model), self.dataset(setup), model)
        roc_star = self.roc_star
        if roc_star is None:
            return training

        def loss(model: VlBertModel, batch: Inputs) -> Loss:
            bce, outputs = self.forward(model, batch)
            return roc_star.loss(summed(bce), outputs["logit"], batch)

        return replace(
            training,
            init=lambda: training.init().replace(extras=roc_star.init(setup.device)),
            train_step=roc_star.remembering(setup.make_train_step(model, loss, roc_star.counts), setup),
        )

    def new_items(self, query: Query) -> list[Any]:
        require(query.texts, "Give the words that go with the image: --text='...'.")
        return [{"text": text, "tags": [], "label": None} for text in query.texts]


def _joined_pieces(vocabulary: Vocabulary, item: Any) -> list[int]:
    """Returns the pieces of a meme's text and of its tags, with a separator between each two."""
    parts = ([*vocabulary.pieces(text), vocabulary.sep] for text in (item["text"], *item["tags"]))
    return [token for part in parts for token in part][:-1]
