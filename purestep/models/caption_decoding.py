"""Greedy, sampled and beam decoding of captions, all with a key/value cache.

Shapes: B images, K captions or beams per image, T tokens, V vocabulary, N captions that are still being
written. A decoded caption has no start token, ends with the end token unless it ran out of room, and is
padded with `Alphabet.pad`.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.foreach_kernels import host_can_read
from purestep.models.layers import Packing
from purestep.models.sampling import PLAIN_SAMPLING, Sampling, draw_tokens
from purestep.models.text_decoder import Cache, Memory, TextDecoder
from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class Alphabet:
    """The ids of a tokenizer's special tokens.

    Attributes:
        pad: fills a caption after its end.
        start: the decoder's first input.
        end: closes a caption.
        specials: the number of special ids, which come first. Only `end` is ever decoded.
    """

    pad: int
    start: int
    end: int
    specials: int

    def offsets(self, decoder: TextDecoder) -> Tensor:
        """Returns offsets for the `decoder`'s logits, float32 [V]: -inf for tokens never decoded, else 0."""
        ids = torch.arange(len(decoder.output_bias), device=decoder.output_bias.device)
        return torch.where((ids < self.specials) & (ids != self.end), -math.inf, 0.0)


@dataclass(frozen=True)
class Decoding:
    """How a captioner chooses its tokens: greedily, which is the default, by beam search, or by sampling.

    Attributes:
        beams: the number of captions that beam search keeps, ranked by their summed log-probabilities.
            One beam is greedy.
        temperature: above 0, each token is sampled from the logits divided by it. That needs one beam.
        top_p: sampling keeps only the likeliest tokens that add up to this probability (nucleus sampling).
        per_beam: the most continuations of one beam that compete at each position. None sets no limit.
        allow_repeats: whether a token may come straight after itself. Sampling needs True.

    Example:
        >>> from purestep.tasks.catalogue import Decoding
        >>> beam_search = Decoding(beams=5, per_beam=2)
        >>> nucleus_sampling = Decoding(temperature=1.0, top_p=0.9)
    """

    beams: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    per_beam: int | None = None
    allow_repeats: bool = True

    def __post_init__(self) -> None:
        require_int("Decoding.beams", self.beams)
        if self.per_beam is not None:
            require_int("Decoding.per_beam", self.per_beam)
        require(self.temperature >= 0, "Decoding.temperature can't be negative.")
        require(0 < self.top_p <= 1, "Decoding.top_p must be above 0 and at most 1.")
        require(self.temperature or self.top_p == 1, "Decoding.top_p needs a temperature above 0.")
        require(
            not self.temperature or (self.beams == 1 and self.allow_repeats),
            "Sampling (Decoding.temperature above 0) needs Decoding.beams=1 and allow_repeats=True.",
        )

    def __call__(
        self, decoder: TextDecoder, memories: list[Memory], alphabet: Alphabet, noise: Tensor
    ) -> Tensor:
        """Returns one caption for each image, int64 [B, T].

        Args:
            decoder: predicts each next token.
            memories: what `decoder.precompute_cross_attention` has returned for the images.
            alphabet: the special tokens.
            noise: float [B, T], uniform in [0, 1). Without sampling, it only sets the length.
        """
        if self.temperature:
            sampling = Sampling(self.temperature, top_p=self.top_p)
            return sample_captions(decoder, memories, alphabet, noise[:, None], sampling)[:, 0]
        if self.beams == 1 and self.allow_repeats:
            return sample_captions(decoder, memories, alphabet, noise[:, None], greedy=1)[:, 0]
        return _search_beams(decoder, memories, alphabet, noise.shape[1], self)


@torch.no_grad()
def sample_captions(
    decoder: TextDecoder,
    memories: list[Memory],
    alphabet: Alphabet,
    noise: Tensor,
    sampling: Sampling = PLAIN_SAMPLING,
    greedy: int = 0,
) -> Tensor:
    """Returns K captions for each image, int64 [B, K, T].

    A caption is a function of its own image and noise, whatever else is in the batch.

    Args:
        decoder: predicts each next token.
        memories: what `decoder.precompute_cross_attention` has returned for the images.
        alphabet: the special tokens.
        noise: float [B, K, T], uniform in [0, 1): one number for each token that may be drawn.
        sampling: the distribution that they are drawn from.
        greedy: how many of each image's captions, the last ones, take the likeliest token instead.

    Example:
        >>> import torch
        >>> from purestep.models.text_decoder import Decoder, TextDecoder
        >>> decoder = TextDecoder(Decoder(width=16, heads=2), 5, vocabulary=10, positions=8).eval()
        >>> memories = decoder.precompute_cross_attention(torch.randn(2, 4, 5))
        >>> alphabet = Alphabet(pad=0, start=1, end=2, specials=3)
        >>> sample_captions(decoder, memories, alphabet, noise=torch.rand(2, 3, 8)).shape
        torch.Size([2, 3, 8])
    """
    images, captions, length = noise.shape
    caches = [Cache(length) for _ in memories]
    offsets = alphabet.offsets(decoder)
    tokens = torch.full(noise.shape, alphabet.pad, device=noise.device)
    latest = torch.full((images, captions, 1), alphabet.start, device=noise.device)
    live = torch.ones_like(latest, dtype=torch.bool)  # False once a caption has ended
    is_greedy = (torch.arange(captions, device=noise.device) >= captions - greedy)[:, None].expand_as(live)
    for position in range(length):
        packing = Packing.of(live)
        logits = decoder.logits(decoder(latest, packing, memories, caches), offsets).float()
        if greedy == captions:
            chosen = logits.argmax(-1)
        else:
            chosen = draw_tokens(sampling.adjust(logits), packing.pack(noise[:, :, position, None]))
            if greedy:
                chosen = torch.where(packing.pack(is_greedy), logits.argmax(-1), chosen)
        latest = torch.where(live, packing.unpack(chosen), alphabet.pad)
        tokens[:, :, position] = latest[:, :, 0]
        live = live & (latest != alphabet.end)
        if host_can_read(live) and not live.any():
            break
    return tokens


@torch.no_grad()
def _search_beams(
    decoder: TextDecoder, memories: list[Memory], alphabet: Alphabet, length: int, decoding: Decoding
) -> Tensor:
    """Returns the likeliest caption that beam search finds for each image, int64 [B, T] with T = `length`.

    A finished beam goes on competing with its final score.
    """
    images = len(memories[0].keys)
    device = memories[0].keys.device
    beams = decoding.beams
    caches = [Cache(length) for _ in memories]
    offsets = alphabet.offsets(decoder)
    tokens = torch.full((images, beams, 1), alphabet.start, device=device)
    # All beams start alike, so only one of them may count at first.
    scores = torch.where(torch.arange(beams, device=device) == 0, 0.0, -math.inf).expand(images, beams)
    finished = torch.zeros_like(scores, dtype=torch.bool)
    first_rows = torch.arange(images, device=device)[:, None] * beams
    for position in range(length):
        latest = tokens[:, :, -1:]
        packing = Packing.of(~finished[..., None])
        outputs = decoder(latest, packing, memories, caches)
        log_probs = decoder.logits(outputs, offsets).float().log_softmax(-1)
        if not decoding.allow_repeats:
            log_probs = log_probs.scatter(1, packing.pack(latest)[:, None], -math.inf)

        # Each beam offers its `width` likeliest tokens. At first, the one beam that counts must fill all.
        per_beam = decoding.per_beam if position and decoding.per_beam else beams
        width = min(per_beam, len(offsets))
        gains, options = (packing.unpack(top)[:, :, 0] for top in log_probs.topk(width))  # [B, K, width]
        # A finished beam offers only itself, padded and at no cost.
        gains_if_finished = torch.where(torch.arange(width, device=device) == 0, 0.0, -math.inf)
        gains = torch.where(finished[..., None], gains_if_finished, gains)
        options = options.masked_fill(finished[..., None], alphabet.pad)

        scores, best = (scores[..., None] + gains).flatten(1).topk(beams)
        parents = best // width
        chosen = options.flatten(1).gather(1, best)
        tokens = torch.cat([tokens.take_along_dim(parents[..., None], 1), chosen[..., None]], 2)
        finished = finished.gather(1, parents) | (chosen == alphabet.end)
        # Scores only fall, so an image is done once its leading beam has ended.
        finished = finished | finished[:, :1]
        if host_can_read(finished) and finished.all():
            break
        for cache in caches:
            cache.reorder((first_rows + parents).flatten())
    return F.pad(tokens[:, 0, 1:], (0, length + 1 - tokens.shape[2]), value=alphabet.pad)
