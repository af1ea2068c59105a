"""Scores and samples a model's answers. Each prompt is read once, however many answers it has.

Shapes: B prompts, K answers to each, P prompt tokens, T answer tokens, R image tokens, H width,
V vocabulary, N packed tokens.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from purestep.base.errors import require
from purestep.core.trees import host_can_read
from purestep.models.decoding import draw
from purestep.models.layers import Packing
from purestep.models.linear import DecodingLinear
from purestep.models.pretrained import attention
from purestep.models.pretrained.attention import KeyValueCache, Layout, NextTokens, WholeAnswers
from purestep.models.pretrained.families import language_model

# Asking a GPU whether all answers have ended makes the host wait.
_TOKENS_BETWEEN_WAITS = 8


class Prompts(NamedTuple):
    """Padded on the right. The model's image tokens stand for the rows of `features`, in order."""

    tokens: Tensor  # int64 [B, P]
    visible: Tensor  # bool [B, P]
    positions: Tensor  # int64 [B, P, axes], and 0 for padding
    features: Tensor  # [B, R, H]


class Pixels(NamedTuple):
    """One image."""

    inputs: dict[str, Tensor]  # the vision tower's arguments
    tokens: int  # R


class Answers(NamedTuple):
    tokens: Tensor  # int64 [B, K, T]
    scored: Tensor  # bool [B, K, T]: True up to and with the end token


def prepare_for_answers_(model: Any) -> None:
    """Switches the language model to the attention that the functions here need, and to faster layers."""
    from transformers import AttentionInterface

    AttentionInterface.register(attention.NAME, attention.attend)
    language_model(model).config._attn_implementation = attention.NAME
    for layer in (*language_model(model).modules(), model.lm_head):
        if type(layer) is nn.Linear:
            layer.__class__ = DecodingLinear  # Names and tied weights stay as they are.


def image_features(model: Any, images: Sequence[Pixels]) -> Tensor:
    """[B, R, H], padded with 0. The tower sees one image at a time, so its bits don't depend on the batch."""
    each = []
    for inputs, tokens in images:
        parts = model.model.get_image_features(**inputs, return_dict=True).pooler_output
        each.append(torch.cat([part.flatten(0, -2) for part in parts]))
        require(
            len(each[-1]) == tokens,
            f"The processor gives an image {tokens} tokens, but the vision tower gives it {len(each[-1])} "
            "features. Check Vlm.image_options, and that the processor belongs to this model.",
        )
    return pad_sequence(each, batch_first=True)


def answer_logits(model: Any, prompts: Prompts, answers: Answers) -> tuple[Tensor, Packing]:
    """float32 [N, V] for the scored tokens alone, and the packing of [B, K, T] that they are in."""
    count, length = answers.tokens.shape[1:]
    embedded = language_model(model).get_input_embeddings()(answers.tokens[..., :-1].flatten(1))
    offsets = torch.arange(length - 1, device=embedded.device).repeat(count)
    positions = _next_position(prompts) + offsets[:, None].expand(-1, prompts.positions.shape[2])
    # An answer's last token predicts nothing, so it isn't read.
    packing = Packing.of(torch.cat([prompts.visible, answers.scored[..., 1:].flatten(1)], 1)[:, None])
    outputs = _outputs(
        model,
        torch.cat([_embedded(model, prompts), embedded], 1),
        torch.cat([prompts.positions, positions], 1),
        WholeAnswers(packing, prompts.visible, count),
    )
    first = _last_of_prompt(outputs, prompts)[:, None].expand(-1, count, -1, -1)
    later = outputs[:, prompts.tokens.shape[1] :].unflatten(1, (count, length - 1))
    packing = Packing.of(answers.scored)
    return model.lm_head(packing.pack(torch.cat([first, later], 2))).float(), packing


def log_probabilities(
    model: Any, prompts: Prompts, answers: Answers, temperature: float = 1.0, with_entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """ln p(token), and perhaps the entropy at its position: [B, K, T], and 0 where not scored."""
    logits, packing = answer_logits(model, prompts, answers)
    everything = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    targets = packing.pack(answers.tokens.masked_fill(~answers.scored, -1))
    log_probs = -packing.unpack(F.nll_loss(everything, targets, reduction="none", ignore_index=-1))
    if not with_entropy:
        return log_probs, None
    entropy = -torch.linalg.vecdot(everything.detach().exp(), everything.detach())
    return log_probs, packing.unpack(entropy) * answers.scored


@torch.no_grad()
def sample(
    model: Any,
    prompts: Prompts,
    ends: Sequence[int],
    noise: Tensor,
    temperature: float = 1.0,
    greedy: int = 0,
) -> Answers:
    """Answers from uniform `noise` [B, K, T], which stop at any of `ends`. The last `greedy` are greedy."""
    (rows, count, length), prompt, device = noise.shape, prompts.tokens.shape[1], noise.device
    cache = KeyValueCache(prompt + (length - 1) * count)
    layout = WholeAnswers(Packing.of(prompts.visible[:, None]), prompts.visible, count, cache)
    outputs = _outputs(model, _embedded(model, prompts), prompts.positions, layout)
    outputs = _last_of_prompt(outputs, prompts).expand(-1, count, -1)

    own = torch.eye(count, dtype=torch.bool, device=device).repeat(rows, 1, length - 1)
    visible = torch.cat([prompts.visible[:, None].expand(-1, count, -1), own], 2)
    starts = _next_position(prompts).expand(-1, count, prompts.positions.shape[2])
    is_greedy = (torch.arange(count, device=device) >= count - greedy).expand(rows, 1, -1)
    answers = Answers(torch.zeros_like(noise, dtype=torch.int64), torch.zeros_like(noise, dtype=torch.bool))
    live = torch.ones(rows, count, dtype=torch.bool, device=device)
    packing = Packing.of(live[:, None])
    for position in range(length):
        logits = model.lm_head(packing.pack(outputs[:, None])).float()
        chosen = logits.argmax(-1)
        if greedy < count:
            drawn = draw(logits, packing.pack(noise[:, None, :, position]), temperature)
            chosen = torch.where(packing.pack(is_greedy), chosen, drawn)
        latest = packing.unpack(chosen)[:, 0] * live
        answers.tokens[..., position], answers.scored[..., position] = latest, live
        for end in ends:
            live = live & (latest != end)
        may_ask = host_can_read(live) or (position + 1) % _TOKENS_BETWEEN_WAITS == 0
        if position == length - 1 or (may_ask and not live.any()):
            break
        packing = Packing.of(live[:, None])
        embedded = language_model(model).get_input_embeddings()(latest)
        outputs = _outputs(
            model, embedded, starts + position, NextTokens(packing, visible, prompt, position, cache)
        )
    return answers


def _embedded(model: Any, prompts: Prompts) -> Tensor:
    """[B, P, H]."""
    words = language_model(model).get_input_embeddings()(prompts.tokens)
    is_image = prompts.tokens == model.config.image_token_id
    rows = (is_image.cumsum(1) - 1).clamp(min=0)[..., None].expand_as(words)
    return torch.where(is_image[..., None], prompts.features.gather(1, rows).to(words.dtype), words)


def _next_position(prompts: Prompts) -> Tensor:
    """int64 [B, 1, 1]."""
    return prompts.positions.amax((1, 2), keepdim=True) + 1


def _last_of_prompt(outputs: Tensor, prompts: Prompts) -> Tensor:
    """[B, P or more, H] to [B, 1, H]."""
    last = prompts.visible.sum(1) - 1
    return outputs.gather(1, last[:, None, None].expand(-1, 1, outputs.shape[2]))


def _outputs(model: Any, embedded: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """The language model's last layer, [B, tokens, H]. Padding stays out of its matrix products."""
    pack = layout.packing.pack
    axes = pack(positions[:, None]).T
    outputs = language_model(model)(
        inputs_embeds=pack(embedded[:, None])[None],
        position_ids=axes if len(axes) == 1 else axes[:, None],
        use_cache=False,
        layout=layout,
    )
    return layout.packing.unpack(outputs.last_hidden_state[0])[:, 0]
