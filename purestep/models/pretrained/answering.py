"""Scores and samples a model's answers, by the fast paths that a run has chosen.

Shapes: B prompts, K answers to each, T answer tokens, N answers that are still being written, V vocabulary.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.adapters import find_language_model
from purestep.core.graphs.loops import LoopGraphs
from purestep.models.caption_decoding import draw_tokens
from purestep.models.linear import DecodingLinear
from purestep.models.pretrained import packed_path, unpacked_path
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.host_overhead import read_window_lengths_once_
from purestep.models.pretrained.introspection import get_plain_attention_limit, get_position_limit
from purestep.models.pretrained.prompts import Answers, ChooseTokens, LogProbs, Prompt
from purestep.models.pretrained.shared_prompt_attention import use_shared_prompt_attention_
from purestep.models.pretrained.vision_tower import replace_pixels_by_features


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
    for layer in (*find_language_model(model).modules(), model.get_output_embeddings()):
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
    temperature: float = 1.0,
    with_entropy: bool = False,
) -> LogProbs:
    """Returns ln p of the answers' tokens, and of the targets within the prompts. Both have gradients.

    Args:
        model: a model that `prepare_model_` has prepared.
        paths: its fast paths.
        prompts: B prompts.
        answers: K answers to each.
        temperature: divides the logits.
        with_entropy: whether to compute the entropy at each position of the answers too.
    """
    prompts = encode_images(model, paths, prompts)
    path = packed_path if can_pack(model, paths, prompts, answers.tokens[0].numel()) else unpacked_path
    return path.compute_log_probs(model, paths, prompts, answers, temperature, with_entropy)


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
    temperature: float = 1.0,
    greedy: int = 0,
    graphs: LoopGraphs | None = None,
) -> Answers:
    """Returns K answers to each prompt. Each ends at a stop, after T tokens, or at the model's last position.

    Args:
        model: a model that `prepare_model_` has prepared.
        paths: its fast paths.
        prompts: B prompts.
        stops: the tokens that end an answer.
        noise: float [B, K, T], uniform in [0, 1): one number for each token that may be drawn.
        temperature: divides the logits.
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
            sample_answers(model, paths, [prompt], stops, prompt_noise, temperature, greedy, graphs)
            for prompt, prompt_noise in zip(prompts, noise.split(1), strict=True)
        ]
        return Answers(torch.cat([x.tokens for x in alone]), torch.cat([x.scored for x in alone]))

    def choose(logits: Tensor, indices: Tensor, position: int) -> Tensor:
        if greedy == count:
            return logits.argmax(-1)
        drawn = draw_tokens(logits, noise[:, :, position].flatten()[indices], temperature)
        if not greedy:
            return drawn
        return torch.where(indices % count >= count - greedy, logits.argmax(-1), drawn)

    tokens = decode(model, paths, prompts, stops, choose, count, room, graphs)
    is_stop = is_among(tokens, stops).long()
    scored = is_stop.cumsum(-1) == is_stop  # No stop comes before these tokens.
    return Answers(F.pad(tokens * scored, (0, length - room)), F.pad(scored, (0, length - room)))


def is_among(tokens: Tensor, wanted: Sequence[int]) -> Tensor:
    """Returns bool in the shape of `tokens`, True for the `wanted` ids.

    Unlike `torch.isin`, it copies nothing to the device.
    """
    return torch.stack([tokens == token for token in wanted]).any(0)
