"""Scores and decodes answers through the model's own `forward` and `generate`, a whole sequence for each.

Shapes: B prompts, K answers to each, T answer tokens, N tokens, V vocabulary.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.introspection import (
    arguments_of,
    call_forward,
    in_dtype_of,
    keeping_attributes,
    rescaling_length,
)
from purestep.models.pretrained.logits import chunked_log_probs, pick_log_probs
from purestep.models.pretrained.prompts import (
    Answers,
    Choose,
    Inputs,
    LogProbs,
    Prompt,
    append_answer,
    collate,
    group_alike,
)


def log_probabilities(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    answers: Answers,
    temperature: float,
    with_entropy: bool,
) -> LogProbs:
    lengths, sequences = answers.scored.sum(-1).tolist(), {}
    for row, prompt in enumerate(prompts):
        for column, length in enumerate(lengths[row]):
            if length:
                answer = answers.tokens[row, column, :length]
                sequences[row, column] = append_answer(prompt, answer, model.config.is_encoder_decoder)
        sequences.setdefault((row, 0), prompt)
    # A shard without any target must still give a loss that can be differentiated.
    if not any(len(sequence.targets) for sequence in sequences.values()):
        sequences[0, 0] = append_answer(prompts[0], answers.tokens[0, 0, :1], model.config.is_encoder_decoder)
    keys = [key for key, sequence in sequences.items() if len(sequence.targets)]
    results = dict(
        zip(
            keys,
            _score(model, paths, [sequences[key] for key in keys], temperature, with_entropy),
            strict=True,
        )
    )

    nothing = torch.zeros(2, 0, device=answers.tokens.device)
    padded = []
    for row, prompt in enumerate(prompts):
        for column, length in enumerate(lengths[row]):
            result = results.get((row, column), nothing)[:, len(prompt.targets) :][:, :length]
            padded.append(torch.nn.functional.pad(result, (0, answers.tokens.shape[2] - length)))
    log_probs, entropy = torch.stack(padded, 1).view(2, *answers.tokens.shape)
    of_prompts = [results.get((row, 0), nothing)[0, : len(x.targets)] for row, x in enumerate(prompts)]
    return LogProbs(log_probs, entropy.detach() if with_entropy else None, of_prompts)


def _batches(model: Any, paths: FastPaths, sequences: Sequence[Prompt], growth: int = 0) -> list[list[int]]:
    """Returns the indices of the sequences in each batch. Each may get `growth` further tokens."""
    longest = max(len(sequence.tokens()) for sequence in sequences) + growth
    if paths.batching and longest <= rescaling_length(model.config):
        return group_alike(sequences)
    return [[index] for index in range(len(sequences))]


def _score(
    model: Any, paths: FastPaths, sequences: list[Prompt], temperature: float, with_entropy: bool
) -> list[Tensor]:
    """Returns for each sequence [2, n]: its targets' log-probabilities, and the entropies."""
    results: dict[int, Tensor] = {}
    for indices in _batches(model, paths, sequences):
        members = [sequences[index] for index in indices]
        inputs, targets = (
            collate(members, pad_token=_pad_token(model)),
            torch.cat([x.targets for x in members]),
        )
        if paths.answer_logits:
            (hidden,), _ = arguments_of(model.get_output_embeddings(), model, inputs)
            hidden = _at_places(hidden, inputs, members)
            scores = chunked_log_probs(model, paths.squashing, hidden, targets, temperature, with_entropy)
        else:
            logits = _at_places(call_forward(model, inputs).logits, inputs, members).float()
            scores = pick_log_probs(logits, targets, temperature, with_entropy)
        results |= zip(indices, torch.stack(scores).split([len(x.targets) for x in members], 1), strict=True)
    return [results[index] for index in range(len(sequences))]


def _at_places(outputs: Tensor, inputs: Inputs, members: list[Prompt]) -> Tensor:
    """Returns [N, ...] of outputs [rows, positions, ...], in which a model may have put its image first."""
    offset = outputs.shape[1] - inputs["labels" if "labels" in inputs else "input_ids"].shape[1]
    places = [member.places + offset + row * outputs.shape[1] for row, member in enumerate(members)]
    return outputs.flatten(0, 1).index_select(0, torch.cat(places))


def _pad_token(model: Any) -> int:
    return model.generation_config.pad_token_id


def decode(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    stops: Sequence[int],
    choose: Choose,
    count: int,
    length: int,
) -> Tensor:
    """Returns `count` answers to each prompt, int64 [B, K, T]. What follows a stop has no meaning."""
    sequences, device = [prompt for prompt in prompts for _ in range(count)], prompts[0].places.device
    tokens = torch.zeros(len(sequences), length, dtype=torch.int64, device=device)
    if paths.key_value_cache:
        for indices in _batches(model, paths, sequences, length):
            rows = torch.tensor(indices, device=device)
            generated = _generate(model, [sequences[index] for index in indices], rows, stops, choose, length)
            tokens[rows, : generated.shape[1]] = generated
        return tokens.unflatten(0, (-1, count))

    for index, prompt in enumerate(sequences):
        for position in range(length):
            sequence = append_answer(prompt, tokens[index, : position + 1], model.config.is_encoder_decoder)
            logits = call_forward(model, collate([sequence])).logits[:, -1].float()
            tokens[index, position] = choose(logits, torch.tensor([index], device=device), position)[0]
            if int(tokens[index, position]) in stops:
                break
    return tokens.unflatten(0, (-1, count))


def _generate(
    model: Any, members: list[Prompt], rows: Tensor, stops: Sequence[int], choose: Choose, length: int
) -> Tensor:
    """Lets `generate` keep the cache, while `choose` picks each token. Returns int64 [rows, up to T]."""
    chosen: list[Tensor] = []

    def allow_only_the_choice(earlier_tokens: Tensor, logits: Tensor) -> Tensor:
        chosen.append(choose(logits, rows, len(chosen)))
        return torch.full_like(logits, -math.inf).scatter(1, chosen[-1][:, None], 0.0)

    with keeping_attributes(model):
        model.generate(
            **in_dtype_of(model, collate(members, "left", _pad_token(model))),
            logits_processor=[allow_only_the_choice],
            max_new_tokens=length,
            eos_token_id=list(stops) or None,
        )
    return torch.stack(chosen, 1)
