"""Scores and decodes answers with each prompt read once, however many answers it has, and without padding.

The model's own `forward` makes each prompt's embeddings and positions. Its language model then runs on all
tokens as one sequence, with the attention of `shared_prompt_attention.py`.

Shapes: B prompts, K answers to each, P prompt tokens, T answer tokens, H width, N packed tokens, X axes of a
position (several for rotations in an image's space). Every mask is True for what counts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from purestep.core.adapters import find_language_model
from purestep.core.foreach_kernels import host_can_read
from purestep.core.graphs.loops import LoopGraphs
from purestep.models.layers import Packing
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.host_overhead import use_fewer_kernels
from purestep.models.pretrained.introspection import capture_arguments
from purestep.models.pretrained.joined_layers import can_join_layers, join_layers
from purestep.models.pretrained.key_value_cache import KeysAndValues, KeyValueCache
from purestep.models.pretrained.logits import compute_logits, pick_log_probs_in_chunks
from purestep.models.pretrained.lora_layers import get_compute_dtype
from purestep.models.pretrained.merged_weights import choose_merging_position, use_merged_weights
from purestep.models.pretrained.prompts import Answers, ChooseTokens, LogProbs, Prompt, collate
from purestep.models.pretrained.shared_prompt_attention import (
    Layout,
    NextTokens,
    WholeAnswers,
    make_answer_mask,
)
from purestep.models.sampling import Sampling

# Asking a GPU whether all answers have ended makes the host wait.
_TOKENS_BETWEEN_WAITS = 8

# From packed embeddings [N, H], the model's `position_ids` and a layout, to the last layer [N, H].
RunLayers = Callable[[Tensor, Tensor, Layout], Tensor]


class _EmbeddedPrompts(NamedTuple):
    """Prompts as the language model takes them, padded on the right.

    Attributes:
        embeddings: float [B, P, H].
        visible: bool [B, P], False for padding.
        positions: int64 [B, P, X], and 0 for padding.
    """

    embeddings: Tensor
    visible: Tensor
    positions: Tensor

    def next_position(self) -> Tensor:
        """Returns the position of the token after each prompt, int64 [B, 1, 1]."""
        return self.positions.amax((1, 2), keepdim=True) + 1

    def select_last(self, outputs: Tensor) -> Tensor:
        """Returns each prompt's last token's row of the `outputs` [B, P or more, H], as [B, 1, H]."""
        last = self.visible.sum(1) - 1
        return outputs.gather(1, last[:, None, None].expand(-1, 1, outputs.shape[2]))


def _embed_prompts(model: Any, prompts: Sequence[Prompt]) -> _EmbeddedPrompts:
    embeddings, positions = zip(*(_embed_prompt(model, prompt) for prompt in prompts), strict=True)
    axes = max(x.shape[1] for x in positions)  # A prompt without an image may have only one.
    visible = [torch.ones_like(x[:, 0], dtype=torch.bool) for x in positions]
    on_all_axes = [x.expand(-1, axes) for x in positions]
    return _EmbeddedPrompts(
        pad_sequence(list(embeddings), batch_first=True),
        pad_sequence(visible, batch_first=True),
        pad_sequence(on_all_axes, batch_first=True),
    )


def _embed_prompt(model: Any, prompt: Prompt) -> tuple[Tensor, Tensor]:
    """Returns the embeddings, float [P, H], and positions, int64 [P, X], that the language model gets."""
    decoder = find_language_model(model)
    args, kwargs = capture_arguments(decoder, model, collate([prompt]))
    tokens = kwargs.pop("input_ids", args[0] if args else None)
    embeddings = kwargs.pop("inputs_embeds", None)
    positions = kwargs.pop("position_ids", None)
    mask = kwargs.pop("attention_mask", None)
    further = [name for name, value in kwargs.items() if isinstance(value, Tensor | list | tuple | dict)]
    if further:
        raise NotImplementedError(f"the language model also gets {further}")
    if mask is not None and mask.ndim != 2:
        raise NotImplementedError("the language model also gets a mask of its own")
    if embeddings is None:
        embeddings = decoder.get_input_embeddings()(tokens)
    if positions is None:
        positions = torch.arange(embeddings.shape[1], device=embeddings.device)
    return embeddings[0], positions.reshape(-1, embeddings.shape[1]).T


def compute_log_probs(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    answers: Answers,
    sampling: Sampling,
    with_entropy: bool,
) -> LogProbs:
    """Returns what `answering.compute_log_probs` does, for the same arguments, from one pass."""
    embedded = _embed_prompts(model, prompts)
    _, count, length = answers.tokens.shape
    # An answer's last token predicts nothing, so only the others are read.
    words = find_language_model(model).get_input_embeddings()(answers.tokens[..., :-1].flatten(1))
    offsets = torch.arange(length - 1, device=words.device).repeat(count)
    positions = embedded.next_position() + offsets[:, None].expand(-1, embedded.positions.shape[2])
    is_read = answers.scored[..., 1:].flatten(1)
    positions = positions * is_read[..., None]  # Padding could lie past the end of a table of positions.
    input_packing = Packing.of(torch.cat([embedded.visible, is_read], 1)[:, None])
    config = find_language_model(model).config
    mask = make_answer_mask(config, embedded.visible, count, length - 1, get_compute_dtype(words))
    outputs = _run_packed(
        partial(_run_own_layers, model),
        torch.cat([embedded.embeddings, words], 1),
        torch.cat([embedded.positions, positions], 1),
        WholeAnswers(input_packing, embedded.visible, count, mask=mask),
    )

    # A prompt's last output predicts the first token of each of its answers.
    first = embedded.select_last(outputs)[:, None].expand(-1, count, -1, -1)
    later = outputs[:, embedded.visible.shape[1] :].unflatten(1, (count, length - 1))
    packing = Packing.of(answers.scored)
    places = torch.cat([prompt.places + row * outputs.shape[1] for row, prompt in enumerate(prompts)])
    hidden = [packing.pack(torch.cat([first, later], 2)), outputs.flatten(0, 1).index_select(0, places)]
    targets = [packing.pack(answers.tokens.masked_fill(~answers.scored, -1))]
    targets += [prompt.targets for prompt in prompts]
    candidates = None if answers.candidates is None else packing.pack(answers.candidates)
    log_probs, entropy = pick_log_probs_in_chunks(
        model, paths.squashing, torch.cat(hidden), torch.cat(targets), candidates, sampling, with_entropy
    )
    of_answers, *of_prompts = log_probs.split([len(x) for x in targets])
    entropy = packing.unpack(entropy[: len(of_answers)]) * answers.scored
    return LogProbs(packing.unpack(of_answers), entropy if with_entropy else None, of_prompts)


def decode(
    model: Any,
    paths: FastPaths,
    prompts: Sequence[Prompt],
    stops: Sequence[int],
    choose: ChooseTokens,
    count: int,
    length: int,
    graphs: LoopGraphs | None,
    merging_position: int | None = None,
) -> Tensor:
    """Returns what `answering.decode` does, int64 [B, K, T], for the same arguments.

    On a GPU each token's pass through the language model has the same shapes, so `graphs` may replay it. A
    CPU goes over to merged weights at the `merging_position`, which only a probe has to give.
    """
    outputs, first_positions, cache = _read_prompts(model, prompts, count, length)
    head = model.get_output_embeddings()
    rows = len(prompts)
    device = outputs.device
    run_layers: RunLayers = partial(_run_own_layers, model)
    if merging_position is None:
        merging_position = choose_merging_position(model, length)

    def read_tokens(inputs: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        """Returns the last layer [B, K, H] for tokens [B, K], their positions [B, K, X] and `live` [B, K]."""
        latest, positions, live = inputs
        visible = cache.visible[:, :, : cache.filled] if host_can_read(live) else cache.visible
        layout = NextTokens(Packing.of(live[:, None]), visible, cache)
        words = find_language_model(model).get_input_embeddings()(latest)
        return _run_packed(run_layers, words, positions, layout)

    step = graphs.wrap(read_tokens, device) if graphs else read_tokens
    indices = torch.arange(rows * count, device=device).view(rows, 1, count)
    tokens = torch.zeros(rows, count, length, dtype=torch.int64, device=device)
    live = torch.ones(rows, count, dtype=torch.bool, device=device)  # False once an answer has ended
    with use_fewer_kernels(model, paths.fused_norms), ExitStack() as later_shortcuts:
        for position in range(length):
            if position == merging_position:
                run_layers = later_shortcuts.enter_context(_merge_weights(model, paths, rows * count))
            packing = Packing.of(live[:, None])
            logits = compute_logits(head, paths.squashing, packing.pack(outputs[:, None]))
            latest = packing.unpack(choose(logits, packing.pack(indices), position))[:, 0] * live
            tokens[..., position] = latest
            for stop in stops:
                live = live & (latest != stop)
            may_ask = host_can_read(live) or (position + 1) % _TOKENS_BETWEEN_WAITS == 0
            if position == length - 1 or (may_ask and not live.any()):
                break
            outputs = step((latest * live, first_positions + position, live))
            cache.keep_latest()
    return tokens


@contextmanager
def _merge_weights(model: Any, paths: FastPaths, rows: int) -> Iterator[RunLayers]:
    """Gives a block the fastest way to run the language model on so many rows, and speeds up its head."""
    decoder, head = find_language_model(model), model.get_output_embeddings()
    if paths.joined_layers and can_join_layers(decoder):  # An adapter may have come after the probe.
        with use_merged_weights([head], rows):
            yield join_layers(decoder, rows)
    else:
        with use_merged_weights([*decoder.modules(), head], rows):
            yield partial(_run_own_layers, model)


def _read_prompts(
    model: Any, prompts: Sequence[Prompt], count: int, length: int
) -> tuple[Tensor, Tensor, KeyValueCache]:
    """Returns the last layer before each answer [B, K, H], its first position [B, K, X], and the cache."""
    embedded = _embed_prompts(model, prompts)
    entries: dict[int, KeysAndValues] = {}
    layout = WholeAnswers(Packing.of(embedded.visible[:, None]), embedded.visible, count, entries)
    outputs = embedded.select_last(
        _run_packed(partial(_run_own_layers, model), embedded.embeddings, embedded.positions, layout)
    )
    first_positions = embedded.next_position().expand(-1, count, embedded.positions.shape[2])
    cache = KeyValueCache(entries, embedded.visible, count, length - 1)
    return outputs.expand(-1, count, -1), first_positions, cache


def _run_packed(run_layers: RunLayers, embeddings: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """Returns the last layer, float [B, tokens, H], for embeddings like it and positions [B, tokens, X].

    Padding stays out of the matrix products.
    """
    pack = layout.packing.pack
    axes = pack(positions[:, None]).T  # [X, N]
    outputs = run_layers(pack(embeddings[:, None]), axes if len(axes) == 1 else axes[:, None], layout)
    return layout.packing.unpack(outputs)[:, 0]


def _run_own_layers(model: Any, embeddings: Tensor, position_ids: Tensor, layout: Layout) -> Tensor:
    """The `RunLayers` that calls the model's own language model."""
    outputs = find_language_model(model)(
        inputs_embeds=embeddings[None],
        position_ids=position_ids,
        # transformers passes a mask of four axes on as it is, and so builds none of N · N entries.
        attention_mask=embeddings.new_zeros(1, 1, 1, 1),
        use_cache=False,
        layout=layout,
    )
    return outputs.last_hidden_state[0]
