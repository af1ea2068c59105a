"""Scores and samples a model's answers, by the fast paths that a run has chosen.

Shapes: B prompts, K answers to each, T answer tokens, N answers that are still being written, V vocabulary.
"""

from collections.abc import Sequence
from typing import Any

import optree
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.adapters import find_language_model
from purestep.core.graphs.loops import LoopGraphs
from purestep.models.linear import DecodingLinear
from purestep.models.pretrained import packed_path, unpacked_path
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.host_overhead import read_window_lengths_once_
from purestep.models.pretrained.introspection import get_plain_attention_limit, get_position_limit
from purestep.models.pretrained.prompts import Answers, ChooseTokens, LogProbs, Prompt, SampledAnswers
from purestep.models.pretrained.shared_prompt_attention import use_shared_prompt_attention_
from purestep.models.pretrained.vision_tower import replace_pixels_by_features
from purestep.models.sampling import NO_CANDIDATE, PLAIN_SAMPLING, Sampling, draw_tokens


def prepare_model_(model: Any, paths: FastPaths, pad_token: int) -> None:
    """Changes a model in place, so that the other functions here can run it.

    The names and the ties of its weights stay as they are.

    Args:
        model: a model of transformers, with its output layer.
        paths: the fast paths that later calls will take.
        pad_token: the id with which prompts are padded.
    """
    from transformers import GenerationConfig

    # A published repetition penalty, and the like, would change the distribution that is sampled.
    published = model.generation_config
    model.generation_config = GenerationConfig(
        pad_token_id=pad_token,
        bos_token_id=published.bos_token_id,
        decoder_start_token_id=published.decoder_start_token_id,
    )
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = DecodingLinear
    if paths.packing:
        use_shared_prompt_attention_(find_language_model(model).config)
    if paths.window_lengths_once:
        read_window_lengths_once_(model)


def encode_images(model: Any, paths: FastPaths, prompts: Sequence[Prompt]) -> list[Prompt]:
    """Returns the `prompts` with the `model`'s features in place of their pixels, if the `paths` allow that.

    Later passes over these prompts then needn't run the vision tower.
    """
    if not paths.tower_once:
        return list(prompts)
    return [replace_pixels_by_features(model, prompt) for prompt in prompts]


def can_pack(model: Any, paths: FastPaths, prompts: Sequence[Prompt], answer_tokens: int) -> bool:
    """Returns whether a batch takes the packed path, on which all its tokens form one sequence.

    Args:
        model: a model that `prepare_model_` has prepared.
        paths: its fast paths.
        prompts: the batch.
        answer_tokens: K · T, the tokens of all answers to one prompt.
    """
    if not paths.packing:
        return False
    total = sum(len(prompt.tokens()) + answer_tokens for prompt in prompts)
    return total <= get_plain_attention_limit(model.config)


def compute_log_probs(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    answers: Answers,
    sampling: Sampling = PLAIN_SAMPLING,
    with_entropy: bool = False,
) -> LogProbs:
    """Returns ln p of the answers' tokens, and of the targets within the prompts. Both have gradients.

    Args:
        model: a model that `prepare_model_` has prepared.
        paths: its fast paths.
        prompts: B prompts.
        answers: K answers to each. If they have candidates, the prompts must have no targets.
        sampling: turns the logits into the distribution p.
        with_entropy: whether to compute the entropy at each position of the answers too.
    """
    prompts = encode_images(model, paths, prompts)
    path = packed_path if can_pack(model, paths, prompts, answers.tokens[0].numel()) else unpacked_path
    return path.compute_log_probs(model, paths, prompts, answers, sampling, with_entropy)


@torch.no_grad()
def decode(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    stops: Sequence[int],
    choose: ChooseTokens,
    count: int,
    length: int,
    graphs: LoopGraphs | None = None,
) -> Tensor:
    """Returns the tokens of answers, int64 [B, K, T]. What follows a stop has no meaning.

    Args:
        model: a model that `prepare_model_` has prepared.
        paths: its fast paths.
        prompts: B prompts.
        stops: the tokens that end an answer.
        choose: picks each token from its logits.
        count: K.
        length: T.
        graphs: lets the packed path replay each token's pass as a CUDA graph.
    """
    prompts = encode_images(model, paths, prompts)
    if can_pack(model, paths, prompts, count * length):
        return packed_path.decode(model, paths, prompts, stops, choose, count, length, graphs)
    return unpacked_path.decode(model, paths, prompts, stops, choose, count, length)


def sample_answers(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    stops: Sequence[int],
    noise: Tensor,
    sampling: Sampling = PLAIN_SAMPLING,
    greedy: int = 0,
    graphs: LoopGraphs | None = None,
) -> SampledAnswers:
    """Returns K answers to each prompt. Each ends at a stop, after T tokens, or at the model's last position.

    Args:
        model: a model that `prepare_model_` has prepared.
        paths: its fast paths.
        prompts: B prompts.
        stops: the tokens that end an answer.
        noise: float [B, K, T], uniform in [0, 1): one number for each token that may be drawn.
        sampling: the distribution that they are drawn from.
        greedy: how many of each prompt's answers, the last ones, take the likeliest token instead.
        graphs: lets the packed path replay each token's pass as a CUDA graph.
    """
    _, count, length = noise.shape
    room = length  # the tokens that fit after the longest prompt
    positions = None if model.config.is_encoder_decoder else get_position_limit(model.config)
    if positions:
        room = min(length, positions + 1 - max(len(prompt.tokens()) for prompt in prompts))
    if room < length and len(prompts) > 1:  # The longest prompt mustn't shorten the others' answers.
        alone = [
            sample_answers(model, paths, [prompt], stops, prompt_noise, sampling, greedy, graphs)
            for prompt, prompt_noise in zip(prompts, noise.split(1), strict=True)
        ]
        return optree.tree_map(lambda *parts: torch.cat(parts), *alone)  # type: ignore[arg-type,return-value]

    log_probs = torch.zeros_like(noise).flatten(0, 1)
    candidates = None
    if sampling.top_k:
        candidates = torch.full((*log_probs.shape, sampling.top_k), NO_CANDIDATE, device=noise.device)

    def choose(logits: Tensor, indices: Tensor, position: int) -> Tensor:
        if greedy == count:
            return logits.argmax(-1)
        allowed = sampling.find_candidates(logits)
        adjusted = sampling.adjust(logits, allowed)
        chosen = draw_tokens(adjusted, noise[:, :, position].flatten()[indices])
        if greedy:
            chosen = torch.where(indices % count >= count - greedy, logits.argmax(-1), chosen)
        log_probs[:, position].index_copy_(
            0, indices, adjusted.log_softmax(-1).gather(1, chosen[:, None])[:, 0]
        )
        if candidates is not None and allowed is not None:
            candidates[:, position, : allowed.shape[1]].index_copy_(0, indices, allowed)
        return chosen

    tokens = decode(model, paths, prompts, stops, choose, count, room, graphs)
    is_stop = is_among(tokens, stops).long()
    scored = F.pad(is_stop.cumsum(-1) == is_stop, (0, length - room))  # No stop comes before these tokens.
    if candidates is not None:
        candidates = candidates.unflatten(0, (-1, count)).masked_fill(~scored[..., None], NO_CANDIDATE)
    tokens = F.pad(tokens, (0, length - room)) * scored
    return SampledAnswers(tokens, scored, candidates, log_probs.view_as(noise).masked_fill(~scored, 0))


def is_among(tokens: Tensor, wanted: Sequence[int]) -> Tensor:
    """Returns bool in the shape of `tokens`, True for the `wanted` ids.

    Unlike `torch.isin`, it copies nothing to the device.
    """
    return torch.stack([tokens == token for token in wanted]).any(0)
