"""Greedy, sampled and beam decoding, all with a key/value cache.

Shapes: B images, K captions per image, T tokens, V vocabulary. A decoded caption has no start
token, ends with the end token unless it ran out of room, and is padded with `Alphabet.pad`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from purestep.core.trees import host_can_read
from purestep.models.layers import Packing
from purestep.models.text_decoder import Cache, Memory, TextDecoder
from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class Alphabet:
    """The special token ids. The first `specials` ids are never decoded, except for `end`."""

    pad: int
    start: int
    end: int
    specials: int

    def offsets(self, decoder: TextDecoder) -> Tensor:
        """[V]: -inf for the tokens that are never decoded, else 0."""
        ids = torch.arange(len(decoder.output_bias), device=decoder.output_bias.device)
        return torch.where((ids < self.specials) & (ids != self.end), -math.inf, 0.0)


@dataclass(frozen=True)
class Decoding:
    """Beam search over summed log-probabilities. One beam is greedy, and a `temperature` samples.

    `top_p` keeps the likeliest tokens that add up to that probability (nucleus sampling).
    `per_beam` limits each beam's continuations. `allow_repeats=False` forbids a token straight after itself.
    """

    beams: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    per_beam: int | None = None
    allow_repeats: bool = True

    def __post_init__(self) -> None:
        require_int("Decoding.beams", self.beams)
        require_int("Decoding.per_beam", 1 if self.per_beam is None else self.per_beam)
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
        """One caption per image, [B, T]. `noise` [B, T] is uniform in [0, 1), and sets the length."""
        if self.temperature:
            return sample(decoder, memories, alphabet, noise[:, None], self.temperature, self.top_p)[:, 0]
        if self.beams == 1 and self.allow_repeats:
            return sample(decoder, memories, alphabet, noise[:, None], greedy=1)[:, 0]
        return beam_search(decoder, memories, alphabet, noise.shape[1], self)


@torch.no_grad()
def sample(
    decoder: TextDecoder,
    memories: list[Memory],
    alphabet: Alphabet,
    noise: Tensor,
    temperature: float = 1.0,
    top_p: float = 1.0,
    greedy: int = 0,
) -> Tensor:
    """Captions [B, K, T] from uniform `noise` [B, K, T]. Each image's last `greedy` ones are greedy.

    A caption is a function of its own image and noise, whatever else is in the batch.
    """
    images, captions, length = noise.shape
    caches = [Cache(length) for _ in memories]
    offsets = alphabet.offsets(decoder)
    tokens = torch.full(noise.shape, alphabet.pad, device=noise.device)
    latest = torch.full((images, captions, 1), alphabet.start, device=noise.device)
    live = torch.ones_like(latest, dtype=torch.bool)
    is_greedy = (torch.arange(captions, device=noise.device) >= captions - greedy)[:, None].expand_as(live)
    for position in range(length):
        packing = Packing.of(live)
        logits = decoder.logits(decoder(latest, packing, memories, caches), offsets).float()
        if greedy == captions:
            chosen = logits.argmax(-1)
        else:
            chosen = draw(logits, packing.pack(noise[:, :, position, None]), temperature, top_p)
            if greedy:
                chosen = torch.where(packing.pack(is_greedy), logits.argmax(-1), chosen)
        latest = torch.where(live, packing.unpack(chosen), alphabet.pad)
        tokens[:, :, position] = latest[:, :, 0]
        live = live & (latest != alphabet.end)
        if host_can_read(live) and not live.any():
            break
    return tokens


def draw(logits: Tensor, noise: Tensor, temperature: float, top_p: float = 1.0) -> Tensor:
    """Inverts each row's distribution function: [N, V] and [N] to token ids [N]."""
    probabilities = (logits if temperature == 1 else logits / temperature).softmax(-1)
    if top_p < 1:
        ranked, order = probabilities.sort(descending=True, stable=True)
        probabilities = probabilities.scatter(1, order, ranked * (ranked.cumsum(-1) - ranked < top_p))
    cumulative = probabilities.cumsum(-1)
    # The threshold lies in (0, total], so the first sum that reaches it belongs to a possible token.
    threshold = (1 - noise[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, threshold)[:, 0].clamp(max=logits.shape[1] - 1)


@torch.no_grad()
def beam_search(
    decoder: TextDecoder, memories: list[Memory], alphabet: Alphabet, length: int, decoding: Decoding
) -> Tensor:
    """The likeliest caption found for each image, [B, T]. A finished beam competes with its final score."""
    images, beams, device = len(memories[0].keys), decoding.beams, memories[0].keys.device
    caches = [Cache(length) for _ in memories]
    offsets = alphabet.offsets(decoder)
    tokens = torch.full((images, beams, 1), alphabet.start, device=device)
    # All beams start alike, so only one of them may count at first.
    scores = torch.where(torch.arange(beams, device=device) == 0, 0.0, -math.inf).expand(images, beams)
    finished = torch.zeros_like(scores, dtype=torch.bool)
    first_rows = torch.arange(images, device=device)[:, None] * beams
    for position in range(length):
        latest, packing = tokens[:, :, -1:], Packing.of(~finished[..., None])
        log_probs = (
            decoder.logits(decoder(latest, packing, memories, caches), offsets).float().log_softmax(-1)
        )
        if not decoding.allow_repeats:
            log_probs = log_probs.scatter(1, packing.pack(latest)[:, None], -math.inf)
        width = min(decoding.per_beam if position and decoding.per_beam else beams, len(offsets))
        gains, options = (packing.unpack(top)[:, :, 0] for top in log_probs.topk(width))
        stay = torch.where(torch.arange(width, device=device) == 0, 0.0, -math.inf)
        gains = torch.where(finished[..., None], stay, gains)
        options = options.masked_fill(finished[..., None], alphabet.pad)

        scores, best = (scores[..., None] + gains).flatten(1).topk(beams)
        parents, chosen = best // width, options.flatten(1).gather(1, best)
        tokens = torch.cat([tokens.take_along_dim(parents[..., None], 1), chosen[..., None]], 2)
        finished = finished.gather(1, parents) | (chosen == alphabet.end)
        # Scores only fall, so an image is done once its leading beam has ended.
        finished = finished | finished[:, :1]
        if host_can_read(finished) and finished.all():
            break
        for cache in caches:
            cache.reorder((first_rows + parents).flatten())
    return torch.nn.functional.pad(tokens[:, 0, 1:], (0, length + 1 - tokens.shape[2]), value=alphabet.pad)
