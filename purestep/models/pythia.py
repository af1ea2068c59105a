"""Pythia v0.3: an LSTM reads a question, which then attends to one or two streams of image features.

Shapes: B questions, T words, S image size, R regions, D feature width, E embedding width, L LSTM width,
Q question width, C answers. A `visible` mask is False for padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder, get_image_features
from purestep.models.linear import Linear, linear
from purestep.utils.errors import require, require_int

_GLIMPSES = 2  # The question's vector joins so many weighted means of its words.
_STREAM_PREFIXES = ("", "second_")  # of each stream's keys in a batch


@dataclass(frozen=True)
class PythiaSizes:
    """The sizes of Pythia's layers.

    Attributes:
        embedding_width: the width of a word's embedding.
        lstm_width: the width of the LSTM that reads the question.
        attention_width: the hidden width of the MLP that weighs the question's words.
        joint_width: the width at which the question and the image are multiplied.
        text_head_width: the hidden width of the first of the two heads that score the answers. The second's
            is `joint_width`.
        refine: whether the first stream's features pass through a linear layer and a ReLU.
        dropout: the rate on the words' embeddings, the image's features and their product.

    Example:
        >>> from purestep.tasks.catalogue import PythiaSizes
        >>> sizes = PythiaSizes(lstm_width=128, joint_width=256, dropout=0.1)
    """

    embedding_width: int = 300
    lstm_width: int = 1024
    attention_width: int = 512
    joint_width: int = 5000
    text_head_width: int = 300
    refine: bool = True
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("width"):
                require_int(f"PythiaSizes.{name}", value)
        require(0 <= self.dropout < 1, "PythiaSizes.dropout must be from 0 to below 1.")


class _WeightNormLayer(nn.Module):
    """A weight-normalised linear layer, with one gain for the whole matrix, and a ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        plain = nn.Linear(inputs, outputs)
        self.direction = plain.weight
        self.bias = plain.bias
        self.gain = nn.Parameter(plain.weight.detach().norm())

    def forward(self, x: Tensor) -> Tensor:
        """Returns float [..., outputs] for `x`, float [..., inputs]."""
        return (linear(x, self.direction) * (self.gain / self.direction.norm()) + self.bias).relu()


class Lstm(nn.LSTMCell):
    """An LSTM that is written out. `nn.LSTM` caches its weights, and a pure step mustn't change a module."""

    def read_sequence(self, inputs: Tensor) -> Tensor:
        """Returns the output after each word, float [B, T, L], for the `inputs`, float [B, T, E]."""
        hidden = memory = inputs.new_zeros(len(inputs), self.hidden_size)
        outputs = []
        for from_input in linear(inputs, self.weight_ih, self.bias_ih + self.bias_hh).unbind(1):
            gates = from_input + linear(hidden, self.weight_hh)
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
            memory = forget_gate.sigmoid() * memory + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * memory.tanh()
            outputs.append(hidden)
        return torch.stack(outputs, 1)


def _average_by_scores(values: Tensor, scores: Tensor, visible: Tensor | None) -> Tensor:
    """Returns weighted means of the values, one for each glimpse, joined as float [B, glimpses · width].

    Args:
        values: float [B, items, width], where the items are words or regions.
        scores: float [B, items, glimpses], whose softmax over the items gives the weights.
        visible: bool [B, items], or None if there is no padding.
    """
    scores = scores.float()
    if visible is not None:
        scores = scores.masked_fill(~visible[..., None], -torch.inf)
    return (scores.softmax(1).transpose(1, 2).to(values.dtype) @ values).flatten(1)


class _ImageAttention(nn.Module):
    """The attention of a question to one stream's regions."""

    def __init__(self, feature_width: int, question_width: int, joint_width: int) -> None:
        super().__init__()
        self.image = _WeightNormLayer(feature_width, joint_width)
        self.question = _WeightNormLayer(question_width, joint_width)
        self.score = Linear(joint_width, 1)

    def forward(self, regions: Tensor, visible: Tensor | None, question: Tensor) -> Tensor:
        """Returns float [B, D] for `regions` [B, R, D], `visible`, bool [B, R], and the `question` [B, Q]."""
        scores = self.score(self.image(regions) * self.question(question)[:, None])
        return _average_by_scores(regions, scores, visible)


class PythiaModel(nn.Module):
    """A model that scores each of a fixed list of answers to a question about an image.

    Args:
        sizes: the sizes of its layers.
        streams: for each of up to two streams, its backbone and its D. A stream without a backbone reads
            features that were computed beforehand. With no stream, the model reads the question alone.
        words: the size of the questions' vocabulary.
        answers: C.
    """

    def __init__(
        self, sizes: PythiaSizes, streams: Sequence[tuple[ImageEncoder | None, int]], words: int, answers: int
    ) -> None:
        super().__init__()
        question_width = _GLIMPSES * sizes.lstm_width
        joint_width = sizes.joint_width
        feature_widths = [width for _, width in streams]
        head_widths = (sizes.text_head_width, joint_width)

        self.backbone = streams[0][0] if len(streams) > 0 else None
        self.second_backbone = streams[1][0] if len(streams) > 1 else None
        self.words = nn.Embedding(words, sizes.embedding_width)
        self.lstm = Lstm(sizes.embedding_width, sizes.lstm_width)
        self.word_attention = nn.Sequential(
            Linear(sizes.lstm_width, sizes.attention_width),
            nn.ReLU(),
            Linear(sizes.attention_width, _GLIMPSES),
        )
        self.refine: nn.Module
        if sizes.refine and streams:
            self.refine = nn.Sequential(Linear(feature_widths[0], feature_widths[0]), nn.ReLU())
        else:
            self.refine = nn.Identity()
        self.attentions = nn.ModuleList(
            _ImageAttention(width, question_width, joint_width) for width in feature_widths
        )
        self.joint_image = _WeightNormLayer(sum(feature_widths), joint_width) if streams else None
        self.joint_question = _WeightNormLayer(question_width, joint_width)
        self.dropout = nn.Dropout(sizes.dropout)
        self.hidden = nn.ModuleList(_WeightNormLayer(joint_width, width) for width in head_widths)
        self.answers = nn.ModuleList(Linear(width, answers) for width in head_widths)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """Returns the answers' logits, float [B, C].

        Args:
            batch: has "words", int64 [B, T] with 0 for padding. For each stream it has "pixels", uint8
                [B, S, S, 3], or "features", float [B, R, D], and perhaps "visible", bool [B, R]. The second
                stream's keys start with "second_".
        """
        word_outputs = self.lstm.read_sequence(self.dropout(self.words(batch["words"])))
        question = _average_by_scores(word_outputs, self.word_attention(word_outputs), batch["words"] != 0)
        image_vectors = []
        backbones = (self.backbone, self.second_backbone)
        for index, attention in enumerate(self.attentions):
            prefix = _STREAM_PREFIXES[index]
            regions = self.dropout(get_image_features(backbones[index], batch, prefix))
            if index == 0:
                regions = self.refine(regions)
            image_vectors.append(attention(regions, batch.get(f"{prefix}visible"), question))
        joint = self.joint_question(question)
        if self.joint_image is not None:
            joint = joint * self.joint_image(torch.cat(image_vectors, 1))
        joint = self.dropout(joint)
        first, second = (head(hidden(joint)) for head, hidden in zip(self.answers, self.hidden, strict=True))
        return first + second
