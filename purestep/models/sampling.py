"""The distribution from which a text's next token is drawn, and the draw itself.

Shapes: N rows, V vocabulary, C candidates.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from purestep.core.foreach_kernels import host_can_read

NO_CANDIDATE = -1
_IMPOSSIBLE = -1e30  # As a logit, -inf would make the entropy NaN.
_USUAL_NUCLEUS = 256  # Most have fewer tokens, and so need no sorting of the whole vocabulary.


@dataclass(frozen=True)
class Sampling:
    """How logits become a distribution. As in transformers, the three settings apply in this order.

    Attributes:
        temperature: divides the logits.
        top_k: only so many of the likeliest tokens are candidates. None allows all.
        top_p: of those, only the likeliest that add up to this probability are.

    Example:
        >>> import torch
        >>> logits = torch.tensor([[0.1, 0.6, 0.3]]).log()
        >>> Sampling(top_k=3, top_p=0.8).find_candidates(logits)
        tensor([[ 1,  2, -1]])
        >>> Sampling(top_k=2).adjust(logits).softmax(-1).round(decimals=2)
        tensor([[0.0000, 0.6700, 0.3300]])
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def find_candidates(self, logits: Tensor) -> Tensor | None:
        """Returns the tokens that may be drawn for `logits`, float32 [N, V], or None if all may.

        The result is int64 [N, C], padded with `NO_CANDIDATE`. With a `top_k`, C is that or V, whichever is
        less.
        """
        if self.top_k is None and self.top_p == 1:
            return None
        logits = logits.detach() / self.temperature
        vocabulary = logits.shape[1]
        if self.top_k:
            highest, tokens = logits.topk(min(self.top_k, vocabulary))
            if self.top_p == 1:
                return tokens
            ranked = highest.softmax(-1)
        else:
            probabilities = logits.softmax(-1)
            ranked, tokens = probabilities.topk(min(_USUAL_NUCLEUS, vocabulary))
            if not host_can_read(ranked) or ranked.sum(-1).min() < self.top_p:
                ranked, tokens = probabilities.sort(descending=True, stable=True)
        return tokens.masked_fill(ranked.cumsum(-1) - ranked >= self.top_p, NO_CANDIDATE)

    def adjust(self, logits: Tensor, candidates: Tensor | None = None) -> Tensor:
        """Returns logits, float32 [N, V], whose softmax is the distribution.

        Args:
            logits: the model's, float32 [N, V].
            candidates: int64 [N, C], the tokens to allow. By default `find_candidates` gives them.
        """
        if candidates is None:
            candidates = self.find_candidates(logits)
        if self.temperature != 1:
            logits = logits / self.temperature
        if candidates is None:
            return logits
        # The padding goes to a further column, which is then dropped.
        is_allowed = logits.new_zeros(len(logits), logits.shape[1] + 1, dtype=torch.bool)
        is_allowed.scatter_(1, candidates - NO_CANDIDATE, True)
        return logits.masked_fill(~is_allowed[:, 1:], _IMPOSSIBLE)


PLAIN_SAMPLING = Sampling()


def draw_tokens(logits: Tensor, noise: Tensor) -> Tensor:
    """Returns a token for each row, int64 [N], by inverting the row's distribution function.

    Args:
        logits: float32 [N, V], from `Sampling.adjust`.
        noise: float [N], uniform in [0, 1).
    """
    cumulative = logits.softmax(-1).cumsum(-1)
    # The threshold lies in (0, total], so the first sum that reaches it belongs to a possible token.
    threshold = (1 - noise[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, threshold)[:, 0].clamp(max=logits.shape[1] - 1)
