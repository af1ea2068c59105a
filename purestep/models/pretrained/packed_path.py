"""Scores and decodes answers with each prompt read once, however many answers it has, and without padding.

The model's own `forward` makes each prompt's embeddings and positions. Its language model then runs on all
tokens as one sequence, with the attention of `attention.py`.

Shapes: B prompts, K answers to each, P prompt tokens, T answer tokens, H width, N packed tokens.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from purestep.core.adapters import language_model
from purestep.core.graphs.loops import LoopGraphs
from purestep.core.trees import host_can_read
from purestep.models.layers import Packing
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.host_overhead import with_fewer_kernels
from purestep.models.pretrained.introspection import arguments_of
from purestep.models.pretrained.key_value_cache import KeysAndValues, KeyValueCache
from purestep.models.pretrained.logits import Squashing, chunked_log_probs, compute_logits
from purestep.models.pretrained.prompts import Answers, Choose, LogProbs, Prompt, collate
from purestep.models.pretrained.shared_prompt_attention import Layout, NextTokens, WholeAnswers

# Asking a GPU whether all answers have ended makes the host wait.
_TOKENS_BETWEEN_WAITS = 8


class _Embedded(NamedTuple):
    """Prompts, padded on the right."""

    embeddings: Tensor  # [B, P, H]
    visible: Tensor  # bool [B, P]
    positions: Tensor  # int64 [B, P, axes], and 0 for padding

    def next_position(self) -> Tensor:
        """Returns int64 [B, 1, 1]."""
        return self.positions.amax((1, 2), keepdim=True) + 1

    def select_last(self, outputs: Tensor) -> Tensor:
        """Returns [B, 1, H] of outputs [B, P or more, H]: those of each prompt's last token."""
        last = self.visible.sum(1) - 1
        return outputs.gather(1, last[:, None, None].expand(-1, 1, outputs.shape[2]))


def _embed(model: Any, prompts: Sequence[Prompt]) -> _Embedded:
    embeddings, positions = zip(*(_embed_one(model, prompt) for prompt in prompts), strict=True)
    axes = max(own.shape[1] for own in positions)  # A prompt without an image may have only one.
    visible = [torch.ones_like(own[:, 0], dtype=torch.bool) for own in positions]
    columns = (list(embeddings), visible, [own.expand(-1, axes) for own in positions])
    return _Embedded(*(pad_sequence(rows, batch_first=True) for rows in columns))


def _embed_one(model: Any, prompt: Prompt) -> tuple[Tensor, Tensor]:
    """Returns the embeddings [P, H] and the positions [P, axes] that `forward` gives the language model."""
    decoder = language_model(model)
    args, kwargs = arguments_of(decoder, model, collate([prompt]))
    tokens, embeddings = kwargs.pop("input_ids", args[0] if args else None), kwargs.pop("inputs_embeds", None)
    positions, mask = kwargs.pop("position_ids", None), kwargs.pop("attention_mask", None)
    further = [name for name, value in kwargs.items() if isinstance(value, Tensor | list | tuple | dict)]
    if further or not (mask is None or mask.ndim == 2):
        raise NotImplementedError(f"the language model also gets {further or 'a mask of its own'}")
    if embeddings is None:
        embeddings = decoder.get_input_embeddings()(tokens)
    if positions is None:
        positions = torch.arange(embeddings.shape[1], device=embeddings.device)
    return embeddings[0], positions.reshape(-1, embeddings.shape[1]).T


def log_probabilities(
    model: Any,
    squashing: Squashing,
    prompts: Sequence[Prompt],
    answers: Answers,
    temperature: float,
    with_entropy: bool,
) -> LogProbs:
    embedded, (count, length) = _embed(model, prompts), answers.tokens.shape[1:]
    words = language_model(model).get_input_embeddings()(answers.tokens[..., :-1].flatten(1))
    offsets = torch.arange(length - 1, device=words.device).repeat(count)
    positions = embedded.next_position() + offsets[:, None].expand(-1, embedded.positions.shape[2])
    is_read = answers.scored[..., 1:].flatten(1)  # An answer's last token predicts nothing.
    positions = positions * is_read[..., None]  # Padding could lie past the end of a table of positions.
    packing = Packing.of(torch.cat([embedded.visible, is_read], 1)[:, None])
    outputs = _run_language_model(
        model,
        torch.cat([embedded.embeddings, words], 1),
        torch.cat([embedded.positions, positions], 1),
        WholeAnswers(packing, embedded.visible, count),
    )

    first = embedded.select_last(outputs)[:, None].expand(-1, count, -1, -1)
    later = outputs[:, embedded.visible.shape[1] :].unflatten(1, (count, length - 1))
    packing = Packing.of(answers.scored)
    places = torch.cat([prompt.places + row * outputs.shape[1] for row, prompt in enumerate(prompts)])
    hidden = [packing.pack(torch.cat([first, later], 2)), outputs.flatten(0, 1).index_select(0, places)]
    targets = [packing.pack(answers.tokens.masked_fill(~answers.scored, -1)), *(x.targets for x in prompts)]
    log_probs, entropy = chunked_log_probs(
        model, squashing, torch.cat(hidden), torch.cat(targets), temperature, with_entropy
    )
    of_answers, *of_prompts = log_probs.split(list(map(len, targets)))
    entropy = packing.unpack(entropy[: len(of_answers)]) * answers.scored
    return LogProbs(packing.unpack(of_answers), entropy if with_entropy else None, of_prompts)


def decode(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    stops: Sequence[int],
    choose: Choose,
    count: int,
    length: int,
    graphs: LoopGraphs | None,
) -> Tensor:
    """Returns `count` answers to each prompt, int64 [B, K, T]. What follows a stop has no meaning.

    On a GPU each token's pass through the language model has the same shapes, and `graphs` may replay it.
    """
    outputs, starts, cache = _read_prompts(model, prompts, count, length)
    head, rows, device = model.get_output_embeddings(), len(prompts), outputs.device

    def read_tokens(inputs: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        """Tokens [B, K], positions [B, K, axes] and which answers go on, to the last layer [B, K, H]."""
        latest, positions, live = inputs
        visible = cache.visible[:, :, : cache.filled] if host_can_read(live) else cache.visible
        layout = NextTokens(Packing.of(live[:, None]), visible, cache)
        words = language_model(model).get_input_embeddings()(latest)
        return _run_language_model(model, words, positions, layout)

    step = graphs.wrap(read_tokens, device) if graphs else read_tokens
    indices = torch.arange(rows * count, device=device).view(rows, 1, count)
    tokens = torch.zeros(rows, count, length, dtype=torch.int64, device=device)
    live = torch.ones(rows, count, dtype=torch.bool, device=device)
    with with_fewer_kernels(model, paths.fused_norms):
        for position in range(length):
            packing = Packing.of(live[:, None])
            logits = compute_logits(head, paths.squashing, packing.pack(outputs[:, None]))
            latest = packing.unpack(choose(logits, packing.pack(indices), position))[:, 0] * live
            tokens[..., position] = latest
            for stop in stops:
                live = live & (latest != stop)
            may_ask = host_can_read(live) or (position + 1) % _TOKENS_BETWEEN_WAITS == 0
            if position == length - 1 or (may_ask and not live.any()):
                break
            outputs = step((latest * live, starts + position, live))
            cache.keep_latest()
    return tokens


def _read_prompts(
    model: Any, prompts: Sequence[Prompt], count: int, length: int
) -> tuple[Tensor, Tensor, KeyValueCache]:
    """Returns the last layer before each answer [B, K, H], its first position [B, K, axes], and the cache."""
    embedded, entries = _embed(model, prompts), dict[int, KeysAndValues]()
    layout = WholeAnswers(Packing.of(embedded.visible[:, None]), embedded.visible, count, entries)
    outputs = embedded.select_last(
        _run_language_model(model, embedded.embeddings, embedded.positions, layout)
    )
    starts = embedded.next_position().expand(-1, count, embedded.positions.shape[2])
    return outputs.expand(-1, count, -1), starts, KeyValueCache(entries, embedded.visible, count, length - 1)


def _run_language_model(model: Any, embeddings: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """Returns its last layer, [B, tokens, H]. Padding stays out of the matrix products."""
    pack = layout.packing.pack
    axes = pack(positions[:, None]).T
    outputs = language_model(model)(
        inputs_embeds=pack(embeddings[:, None])[None],
        position_ids=axes if len(axes) == 1 else axes[:, None],
        # transformers passes a mask of four axes on as it is, and so builds none of N · N entries.
        attention_mask=embeddings.new_zeros(1, 1, 1, 1),
        use_cache=False,
        layout=layout,
    )
    return layout.packing.unpack(outputs.last_hidden_state[0])[:, 0]
