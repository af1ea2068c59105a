"""Scores and decodes answers through the model's own `forward` and `generate`, a whole sequence for each.

A sequence is a prompt with one of its answers.

Shapes: B prompts, K answers to each, T answer tokens, M targets of a sequence, N targets of a batch.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.introspection import (
    call_forward,
    capture_arguments,
    cast_pixels,
    get_rescaling_length,
    preserve_attributes,
)
from purestep.models.pretrained.logits import pick_log_probs, pick_log_probs_in_chunks
from purestep.models.pretrained.prompts import (
    Answers,
    ChooseTokens,
    Inputs,
    LogProbs,
    Prompt,
    append_answer,
    collate,
    group_alike,
)
from purestep.models.sampling import Sampling


def compute_log_probs(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    answers: Answers,
    sampling: Sampling,
    with_entropy: bool,
) -> LogProbs:
    """Returns what `answering.compute_log_probs` does, for the same arguments."""
    lengths = answers.scored.sum(-1).tolist()
    sequences = _make_sequences(prompts, answers, lengths, model.config.is_encoder_decoder)
    candidates = None
    if answers.candidates is not None:
        candidates = [answers.candidates[place][: len(x.targets)] for place, x in sequences.items()]
    scores = _score_sequences(model, paths, list(sequences.values()), candidates, sampling, with_entropy)
    results = dict(zip(sequences, scores, strict=True))

    # A sequence's results are those of its prompt's targets, and then those of its answer.
    nothing = torch.zeros(2, 0, device=answers.tokens.device)
    padded = []
    for row, prompt in enumerate(prompts):
        for column, length in enumerate(lengths[row]):
            of_answer = results.get((row, column), nothing)[:, len(prompt.targets) :][:, :length]
            padded.append(F.pad(of_answer, (0, answers.tokens.shape[2] - length)))
    log_probs, entropy = torch.stack(padded, 1).view(2, *answers.tokens.shape)
    of_prompts = [
        results.get((row, 0), nothing)[0, : len(prompt.targets)] for row, prompt in enumerate(prompts)
    ]
    return LogProbs(log_probs, entropy.detach() if with_entropy else None, of_prompts)


def _make_sequences(
    prompts: Sequence[Prompt], answers: Answers, lengths: list[list[int]], is_encoder_decoder: bool
) -> dict[tuple[int, int], Prompt]:
    """Returns the sequences that have targets, by the indices of their prompt and their answer."""
    sequences = {}
    for row, prompt in enumerate(prompts):
        for column, length in enumerate(lengths[row]):
            if length:
                answer = answers.tokens[row, column, :length]
                sequences[row, column] = append_answer(prompt, answer, is_encoder_decoder)
        if len(prompt.targets):  # These are scored also without any answer.
            sequences.setdefault((row, 0), prompt)
    if not sequences:  # A shard without any target must still give a loss that can be differentiated.
        sequences[0, 0] = append_answer(prompts[0], answers.tokens[0, 0, :1], is_encoder_decoder)
    return sequences


def _group_into_batches(
    model: Any, paths: FastPaths, sequences: Sequence[Prompt], growth: int = 0
) -> list[list[int]]:
    """Returns the indices of the sequences in each batch. Each sequence may get `growth` further tokens."""
    longest = max(len(sequence.tokens()) for sequence in sequences) + growth
    if paths.batching and longest <= get_rescaling_length(model.config):
        return group_alike(sequences)
    return [[index] for index in range(len(sequences))]


def _score_sequences(
    model: Any,
    paths: FastPaths,
    sequences: list[Prompt],
    candidates: list[Tensor] | None,
    sampling: Sampling,
    with_entropy: bool,
) -> list[Tensor]:
    """Returns for each sequence float32 [2, M]: its targets' log-probabilities, and the entropies."""
    results: dict[int, Tensor] = {}
    for indices in _group_into_batches(model, paths, sequences):
        batch = [sequences[index] for index in indices]
        inputs = collate(batch, pad_token=model.generation_config.pad_token_id)
        targets = torch.cat([sequence.targets for sequence in batch])
        allowed = None if candidates is None else torch.cat([candidates[index] for index in indices])
        if paths.answer_logits:
            (hidden,), _ = capture_arguments(model.get_output_embeddings(), model, inputs)
            hidden = _select_places(hidden, inputs, batch)
            scores = pick_log_probs_in_chunks(
                model, paths.squashing, hidden, targets, allowed, sampling, with_entropy
            )
        else:
            logits = _select_places(call_forward(model, inputs).logits, inputs, batch).float()
            scores = pick_log_probs(logits, targets, allowed, sampling, with_entropy)
        by_sequence = torch.stack(scores).split([len(sequence.targets) for sequence in batch], 1)
        results.update(zip(indices, by_sequence, strict=True))
    return [results[index] for index in range(len(sequences))]


def _select_places(outputs: Tensor, inputs: Inputs, batch: list[Prompt]) -> Tensor:
    """Returns the outputs that predict the batch's targets, [N, ...] of [sequences, positions, ...]."""
    tokens = inputs["labels"] if "labels" in inputs else inputs["input_ids"]
    offset = outputs.shape[1] - tokens.shape[1]  # A model may have put its image before the tokens.
    places = [sequence.places + offset + row * outputs.shape[1] for row, sequence in enumerate(batch)]
    return outputs.flatten(0, 1).index_select(0, torch.cat(places))


def decode(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    stops: Sequence[int],
    choose: ChooseTokens,
    count: int,
    length: int,
) -> Tensor:
    """Returns what `answering.decode` does, int64 [B, K, T], for the same arguments."""
    sequences = [prompt for prompt in prompts for _ in range(count)]
    device = prompts[0].places.device
    tokens = torch.zeros(len(sequences), length, dtype=torch.int64, device=device)
    if paths.key_value_cache:
        for indices in _group_into_batches(model, paths, sequences, length):
            rows = torch.tensor(indices, device=device)
            generated = _generate(model, [sequences[index] for index in indices], rows, stops, choose, length)
            tokens[rows, : generated.shape[1]] = generated
        return tokens.unflatten(0, (-1, count))

    # The reference: each token takes a whole forward pass.
    for index, prompt in enumerate(sequences):
        for position in range(length):
            sequence = append_answer(prompt, tokens[index, : position + 1], model.config.is_encoder_decoder)
            logits = call_forward(model, collate([sequence])).logits[:, -1].float()
            tokens[index, position] = choose(logits, torch.tensor([index], device=device), position)[0]
            if int(tokens[index, position]) in stops:
                break
    return tokens.unflatten(0, (-1, count))


def _generate(
    model: Any, batch: list[Prompt], rows: Tensor, stops: Sequence[int], choose: ChooseTokens, length: int
) -> Tensor:
    """Returns int64 [sequences, up to T]. `generate` keeps the cache, while `choose` picks each token.

    `rows`, int64 [sequences], are the indices in B · K of the batch's answers.
    """
    chosen: list[Tensor] = []

    def allow_only_the_choice(earlier_tokens: Tensor, logits: Tensor) -> Tensor:
        chosen.append(choose(logits, rows, len(chosen)))
        return torch.full_like(logits, -math.inf).scatter(1, chosen[-1][:, None], 0.0)

    with preserve_attributes(model):
        model.generate(
            **cast_pixels(model, collate(batch, "left", model.generation_config.pad_token_id)),
            logits_processor=[allow_only_the_choice],
            max_new_tokens=length,
            eos_token_id=list(stops) if stops else None,
        )
    return torch.stack(chosen, 1)
