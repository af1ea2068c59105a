import copy
import itertools

import pytest
import torch
from torch import nn

from purestep.models.caption_decoding import Alphabet, Decoding, sample_captions
from purestep.models.layers import Packing, attend, dropout
from purestep.models.sampling import Sampling
from purestep.models.text_decoder import Decoder, TextDecoder
from tests.fake_gpu import pretend_gpu

ALPHABET = Alphabet(pad=0, start=1, end=2, specials=3)
VOCABULARY, LENGTH = 7, 6


@pytest.fixture(params=[False, True], ids=["post-norm", "pre-norm"])
def decoder(request):
    torch.manual_seed(0)
    decoder = TextDecoder(Decoder(2, 16, 2, 24, pre_norm=request.param), 5, VOCABULARY, LENGTH).eval()
    for param in decoder.parameters():
        nn.init.normal_(param, std=0.4)
    return decoder


def features(images=4):
    return torch.randn(images, 3, 5, generator=torch.Generator().manual_seed(1)) * 3


def plain_logits(decoder, image, tokens, visible=None):
    """The same weights in torch's own decoder: one caption, no cache and no packing."""
    config = decoder.config
    layer = nn.TransformerDecoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=config.pre_norm)
    stack = nn.TransformerDecoder(layer, 2)
    stack.layers.load_state_dict(decoder.layers.state_dict())
    x = decoder.embedding_norm(decoder.words(torch.tensor(tokens)) + decoder.positions.weight[: len(tokens)])
    mask = nn.Transformer.generate_square_subsequent_mask(len(tokens))
    image = image if visible is None else image[visible]
    x = decoder.final_norm(stack(x[None], decoder.visual_projection(image)[None], mask))[0]
    return x @ decoder.words.weight.T + decoder.output_bias


def next_probabilities(decoder, image, tokens):
    logits = plain_logits(decoder, image, [ALPHABET.start, *tokens])[-1].detach()
    logits[:2] = -torch.inf
    return logits.softmax(0)


def strip_padding(tokens):
    return [token for token in tokens.tolist() if token]


@pytest.mark.parametrize("both_ways", [False, True])
def test_long_captions_attend_row_by_row_to_the_same_effect(decoder, both_ways, monkeypatch):
    tokens = torch.tensor([[[1, 3, 4, 5], [1, 6, 0, 0]], [[1, 5, 5, 0], [1, 0, 0, 0]]])

    def outputs_and_gradient():
        packing, memories = Packing.of(tokens != 0), decoder.precompute_cross_attention(features(2))
        outputs = packing.unpack(decoder(tokens, packing, memories, both_ways=both_ways))[tokens != 0]
        return outputs, torch.autograd.grad(outputs.square().sum(), decoder.words.weight)

    padded = outputs_and_gradient()
    monkeypatch.setattr("purestep.models.text_decoder._LONGEST_PADDED_ATTENTION", 0)
    torch.testing.assert_close(outputs_and_gradient(), padded)


def test_surprisal_and_its_gradient_match_torchs_decoder(decoder):
    images, visible = features(2), torch.tensor([[True, True, True], [True, False, False]])
    targets = torch.tensor([[[3, 4, 5, 2], [6, 2, 0, 0]], [[5, 5, 2, 0], [0, 0, 0, 0]]])
    inputs, weights = nn.functional.pad(targets[..., :-1], (1, 0), value=1), torch.randn(targets.shape)
    got = decoder.negative_log_likelihood(
        decoder.precompute_cross_attention(images, visible), inputs, targets, targets != 0, temperature=0.7
    )
    expected = torch.zeros_like(got)
    for image, row in itertools.product(range(2), range(2)):
        logits = plain_logits(decoder, images[image], inputs[image, row].tolist(), visible[image]) / 0.7
        expected[image, row] = nn.functional.cross_entropy(
            logits, targets[image, row], reduction="none", ignore_index=0
        )
    torch.testing.assert_close(got, expected)
    shared = [decoder.words.weight, decoder.output_bias, decoder.visual_projection.weight]
    torch.testing.assert_close(
        *(torch.autograd.grad((losses * weights).sum(), shared) for losses in (got, expected))
    )


def test_cached_sampling_and_greedy_equal_uncached(decoder):
    images, noise = features(), torch.rand(4, 3, LENGTH, generator=torch.Generator().manual_seed(2))
    drawn = sample_captions(decoder, decoder.precompute_cross_attention(images), ALPHABET, noise, greedy=1)
    assert len({len(strip_padding(row)) for row in drawn.flatten(0, 1)}) > 1
    for image, row in itertools.product(range(4), range(3)):
        tokens = []
        while len(tokens) < LENGTH and ALPHABET.end not in tokens:
            p = next_probabilities(decoder, images[image], tokens)
            tokens.append(
                int(p.argmax() if row == 2 else (p.cumsum(0) < 1 - noise[image, row, len(tokens)]).sum())
            )
        assert strip_padding(drawn[image, row]) == tokens


@pytest.mark.parametrize("decoding", [Decoding(3), Decoding(4, per_beam=2, allow_repeats=False)])
def test_beam_search_equals_a_plain_one(decoder, decoding):
    images = features()
    captions = decoding(decoder, decoder.precompute_cross_attention(images), ALPHABET, torch.zeros(4, LENGTH))
    for image, tokens in zip(images, captions, strict=True):
        beams = [(0.0, [])]
        for place in range(LENGTH):
            grown = [beam for beam in beams if ALPHABET.end in beam[1]]
            for score, prefix in (beam for beam in beams if ALPHABET.end not in beam[1]):
                gains = next_probabilities(decoder, image, prefix).log().tolist()
                options = [t for t in range(2, VOCABULARY) if decoding.allow_repeats or [t] != prefix[-1:]]
                options = sorted(options, key=lambda t: -gains[t])[: decoding.per_beam if place else None]
                grown += [(score + gains[t], [*prefix, t]) for t in options]
            beams = sorted(grown, reverse=True)[: decoding.beams]
        assert strip_padding(tokens) == beams[0][1]


@pytest.mark.parametrize("decoding", [Decoding(), Decoding(3), Decoding(temperature=1.3, top_p=0.8)])
def test_a_caption_does_not_depend_on_its_neighbours(decoder, decoding):
    images, noise = features(8), torch.rand(8, LENGTH)
    together = decoding(decoder, decoder.precompute_cross_attention(images), ALPHABET, noise)
    alone = [
        decoding(decoder, decoder.precompute_cross_attention(images[i, None]), ALPHABET, noise[i, None])
        for i in range(8)
    ]
    assert torch.equal(together, torch.cat(alone))
    with pretend_gpu():  # There, finished rows stay in the batch.
        on_gpu = copy.deepcopy(decoder).cuda()
        memories = on_gpu.precompute_cross_attention(images.cuda())
        assert torch.equal(together, decoding(on_gpu, memories, ALPHABET, noise.cuda()).cpu())


def test_temperature_and_nucleus_give_the_stated_distribution(decoder):
    p = next_probabilities(decoder, features(1)[0], []) ** (1 / 2.0)
    p, nucleus = p / p.sum(), torch.zeros(VOCABULARY)
    for token in p.argsort(descending=True):
        nucleus[token] = p[token] if nucleus.sum() < 0.7 else 0
    noise = (torch.arange(1000) / 1000).view(1, 1000, 1)
    drawn = sample_captions(
        decoder, decoder.precompute_cross_attention(features(1)), ALPHABET, noise, Sampling(2.0, top_p=0.7)
    )
    shares = drawn.flatten().bincount(minlength=VOCABULARY) / 1000
    torch.testing.assert_close(shares, nucleus / nucleus.sum(), atol=2e-3, rtol=0)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = dropout(torch.ones(400_001), 0.3)
    assert ((dropped == 0).float().mean().item(), dropped.mean().item()) == pytest.approx(
        (0.3, 1.0), abs=5e-3
    )


@pytest.mark.parametrize("causal", [True, False])
def test_attention_with_dropout_is_the_same_attention(causal):
    q, k, v = torch.randn(3, 2, 2, 4, 8)
    visible = None if causal else torch.tensor([[True] * 4, [True, True, False, False]])
    torch.testing.assert_close(
        *(attend(q, k, v, causal=causal, visible=visible, rate=rate) for rate in (0, 1e-9))
    )


def test_packing_round_trip():
    keep, x = torch.rand(2, 3, 4) < 0.5, torch.randn(2, 3, 4, 5)
    packing = Packing.of(keep)
    assert len(packing.pack(x)) < keep.sum() + 4
    assert torch.equal(packing.unpack(packing.pack(x))[keep], x[keep])
