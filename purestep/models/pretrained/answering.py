"""Scores and samples a model's answers, by the fast paths that a run has chosen.

Shapes: B prompts, K answers to each, T answer tokens, N tokens, V vocabulary.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.adapters import language_model
from purestep.core.graphs.loops import LoopGraphs
from purestep.models.caption_decoding import draw_tokens
from purestep.models.linear import DecodingLinear
from purestep.models.pretrained import packed_path, shared_prompt_attention, unpacked_path
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.host_overhead import read_window_lengths_once_
from purestep.models.pretrained.introspection import plain_attention_limit, position_limit, with_features
from purestep.models.pretrained.prompts import Answers, Choose, LogProbs, Prompt


def prepare_model_(model: Any, paths: FastPaths, pad_token: int) -> None:
    """Readies the model for the functions here. The names and the ties of its weights stay as they are."""
    from transformers import GenerationConfig

    # A published repetition penalty, and the like, would change the distribution that is sampled.
    published = model.generation_config
    model.generation_config = GenerationConfig(
        pad_token_id=pad_token,
        bos_token_id=published.bos_token_id,
        decoder_start_token_id=published.decoder_start_token_id,
    )
    for layer in (*language_model(model).modules(), model.get_output_embeddings()):
        if type(layer) is nn.Linear:
            layer.__class__ = DecodingLinear
    if paths.packing:
        shared_prompt_attention.switch_on_(language_model(model).config)
    if paths.window_lengths_once:
        read_window_lengths_once_(model)


def encode_images(model: Any, paths: FastPaths, prompts: Sequence[Prompt]) -> list[Prompt]:
    """Returns the prompts with features for their pixels, so that later passes needn't run the tower."""
    return [with_features(model, prompt) if paths.tower_once else prompt for prompt in prompts]


def can_pack(model: Any, paths: FastPaths, prompts: Sequence[Prompt], answer_tokens: int) -> bool:
    """Returns whether a batch takes the packed path. `answer_tokens` are those of all answers to a prompt."""
    if not paths.packing:
        return False
    return sum(len(x.tokens()) + answer_tokens for x in prompts) <= plain_attention_limit(model.config)


def log_probabilities(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    answers: Answers,
    temperature: float = 1.0,
    with_entropy: bool = False,
) -> LogProbs:
    """Returns ln p of the answers' tokens, and of the prompts' own targets."""
    prompts = encode_images(model, paths, prompts)
    if can_pack(model, paths, prompts, answers.tokens[0].numel()):
        return packed_path.log_probabilities(
            model, paths.squashing, prompts, answers, temperature, with_entropy
        )
    return unpacked_path.log_probabilities(model, paths, prompts, answers, temperature, with_entropy)


@torch.no_grad()
def decode(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    stops: Sequence[int],
    choose: Choose,
    count: int,
    length: int,
    graphs: LoopGraphs | None = None,
) -> Tensor:
    """Returns `count` answers to each prompt, int64 [B, K, T], with the tokens that `choose` picks."""
    prompts = encode_images(model, paths, prompts)
    if can_pack(model, paths, prompts, count * length):
        return packed_path.decode(model, paths, prompts, stops, choose, count, length, graphs)
    return unpacked_path.decode(model, paths, prompts, stops, choose, count, length)


def sample(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    stops: Sequence[int],
    noise: Tensor,
    temperature: float = 1.0,
    greedy: int = 0,
    graphs: LoopGraphs | None = None,
) -> Answers:
    """Returns answers from uniform `noise` [B, K, T]. The last `greedy` of each prompt's are greedy.

    An answer ends at any of the `stops`, after T tokens, or at the model's last position.
    With `graphs`, the packed path replays each token's pass as a CUDA graph.
    """
    _, count, length = noise.shape
    limit = None if model.config.is_encoder_decoder else position_limit(model.config)
    room = min(length, limit + 1 - max(len(prompt.tokens()) for prompt in prompts)) if limit else length
    if room < length and len(prompts) > 1:  # The longest prompt mustn't shorten the others' answers.
        pairs = zip(prompts, noise.split(1), strict=True)
        parts = [sample(model, paths, [x], stops, rows, temperature, greedy, graphs) for x, rows in pairs]
        return Answers(*map(torch.cat, zip(*parts, strict=True)))

    def choose(logits: Tensor, indices: Tensor, position: int) -> Tensor:
        if greedy == count:
            return logits.argmax(-1)
        drawn = draw_tokens(logits, noise[:, :, position].flatten()[indices], temperature)
        return torch.where(indices % count >= count - greedy, logits.argmax(-1), drawn) if greedy else drawn

    tokens = decode(model, paths, prompts, stops, choose, count, room, graphs)
    is_stop = is_among(tokens, stops).long()
    scored = is_stop.cumsum(-1) == is_stop
    return Answers(F.pad(tokens * scored, (0, length - room)), F.pad(scored, (0, length - room)))


def is_among(tokens: Tensor, wanted: Sequence[int]) -> Tensor:
    """Returns bool like `tokens`. Unlike `torch.isin`, it copies nothing to the device."""
    return torch.stack([tokens == token for token in wanted]).any(0)
