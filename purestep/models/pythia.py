"""Pythia v0.3: an LSTM's question attends to one or two streams of image features.

Shapes: B questions, T words, R regions, D feature width, E embedding width, L LSTM width, J joint width.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder, image_features
from purestep.models.linear import Linear, linear
from purestep.utils.errors import require, require_int

_GLIMPSES = 2
_STREAMS = ("", "second_")


@dataclass(frozen=True)
class PythiaSizes:
    """The sizes of Pythia's layers.

    To `refine` is to pass the first stream through a linear layer and a ReLU.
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


class _Normalised(nn.Module):
    """ReLU of a weight-normalised linear layer, with one gain for the whole matrix."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        plain = nn.Linear(inputs, outputs)
        self.direction, self.bias, self.gain = (
            plain.weight,
            plain.bias,
            nn.Parameter(plain.weight.detach().norm()),
        )

    def forward(self, x: Tensor) -> Tensor:
        return (linear(x, self.direction) * (self.gain / self.direction.norm()) + self.bias).relu()


class Lstm(nn.LSTMCell):
    """Written out, since `nn.LSTM` caches its weights in the module, which a pure step mustn't change."""

    def over(self, inputs: Tensor) -> Tensor:
        """[B, T, E] to [B, T, L]."""
        hidden = memory = inputs.new_zeros(len(inputs), self.hidden_size)
        outputs = []
        for from_input in linear(inputs, self.weight_ih, self.bias_ih + self.bias_hh).unbind(1):
            enter, forget, candidate, leave = (from_input + linear(hidden, self.weight_hh)).chunk(4, 1)
            memory = forget.sigmoid() * memory + enter.sigmoid() * candidate.tanh()
            hidden = leave.sigmoid() * memory.tanh()
            outputs.append(hidden)
        return torch.stack(outputs, 1)


def _attended(values: Tensor, scores: Tensor, visible: Tensor | None) -> Tensor:
    """Values [B, N, W] under the softmax of each of G scores [B, N, G], as [B, G · W]."""
    scores = (
        scores.float() if visible is None else scores.float().masked_fill(~visible[..., None], -torch.inf)
    )
    return (scores.softmax(1).transpose(1, 2).to(values.dtype) @ values).flatten(1)


class _ImageAttention(nn.Module):
    def __init__(self, feature_width: int, question_width: int, joint_width: int) -> None:
        super().__init__()
        self.image, self.question = (
            _Normalised(feature_width, joint_width),
            _Normalised(question_width, joint_width),
        )
        self.score = Linear(joint_width, 1)

    def forward(self, regions: Tensor, visible: Tensor | None, question: Tensor) -> Tensor:
        return _attended(regions, self.score(self.image(regions) * self.question(question)[:, None]), visible)


class PythiaModel(nn.Module):
    """`streams` gives each one's backbone, if any, and its width. With no stream it reads the question
    alone.
    """

    def __init__(
        self, sizes: PythiaSizes, streams: Sequence[tuple[ImageEncoder | None, int]], words: int, answers: int
    ) -> None:
        super().__init__()
        question, joint, widths = (
            _GLIMPSES * sizes.lstm_width,
            sizes.joint_width,
            [width for _, width in streams],
        )
        self.backbone, self.second_backbone, *_ = [*(backbone for backbone, _ in streams), None, None]
        self.words, self.lstm = (
            nn.Embedding(words, sizes.embedding_width),
            Lstm(sizes.embedding_width, sizes.lstm_width),
        )
        self.word_attention = nn.Sequential(
            Linear(sizes.lstm_width, sizes.attention_width),
            nn.ReLU(),
            Linear(sizes.attention_width, _GLIMPSES),
        )
        self.refine = (
            nn.Sequential(Linear(widths[0], widths[0]), nn.ReLU())
            if sizes.refine and widths
            else nn.Identity()
        )
        self.attentions = nn.ModuleList(_ImageAttention(width, question, joint) for width in widths)
        self.joint_image = _Normalised(sum(widths), joint) if widths else None
        self.joint_question, self.dropout = _Normalised(question, joint), nn.Dropout(sizes.dropout)
        self.hidden = nn.ModuleList(_Normalised(joint, width) for width in (sizes.text_head_width, joint))
        self.answers = nn.ModuleList(Linear(width, answers) for width in (sizes.text_head_width, joint))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """Logits for `words`, int64 [B, T] with 0 for padding."""
        read = self.lstm.over(self.dropout(self.words(batch["words"])))
        question = _attended(read, self.word_attention(read), batch["words"] != 0)
        seen = []
        for prefix, backbone, attention in zip(
            _STREAMS, (self.backbone, self.second_backbone), self.attentions, strict=False
        ):
            regions = self.dropout(image_features(backbone, batch, prefix))
            seen.append(
                attention(
                    regions if prefix else self.refine(regions), batch.get(f"{prefix}visible"), question
                )
            )
        joint = self.joint_question(question)
        joint = self.dropout(joint * self.joint_image(torch.cat(seen, 1)) if self.joint_image else joint)
        first, second = (head(hidden(joint)) for head, hidden in zip(self.answers, self.hidden, strict=True))
        return first + second
