"""An example as a model's processor gives it, and how such examples are lengthened and batched.

Shapes: B prompts, K answers to each, P prompt tokens, T answer tokens, M trained tokens within a prompt,
N answers that are still being written, V vocabulary, C candidates for a token.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# The keyword arguments of a model's `forward`, such as "input_ids" and "pixel_values".
Inputs = dict[str, Any]
# Picks the next tokens, int64 [N], from their logits, float32 [N, V], their answers' indices in B · K,
# int64 [N], and their position in the answers.
ChooseTokens = Callable[[Tensor, Tensor, int], Tensor]


class Prompt(NamedTuple):
    """One conversation, which may hold turns that are trained on.

    Attributes:
        inputs: the arguments of the model's `forward`, as a batch of one.
        places: int64 [M], the positions whose prediction is trained.
        targets: int64 [M], the token that each of them should predict.
        features: the vision tower's outputs, if they have taken the place of the pixels in `inputs`.
        answer_type: what `token_type_ids` holds for an answer's tokens.
    """

    inputs: Inputs
    places: Tensor
    targets: Tensor
    features: Inputs | None = None
    answer_type: int = 0

    def tokens(self) -> Tensor:
        """Returns the prompt's tokens, int64 [P]."""
        return self.inputs["input_ids"][0]


class Answers(NamedTuple):
    """K answers to each of B prompts.

    Attributes:
        tokens: int64 [B, K, T], padded with 0.
        scored: bool [B, K, T], True up to and with the end token, and False for padding.
        candidates: int64 [B, K, T, C], the tokens from which each one was drawn, if a `top_k` limited them.
    """

    tokens: Tensor
    scored: Tensor
    candidates: Tensor | None = None


class SampledAnswers(NamedTuple):
    """`Answers` as the sampler returns them.

    Attributes:
        tokens: as in `Answers`.
        scored: likewise.
        candidates: likewise.
        log_probs: float32 [B, K, T], the sampler's own ln p of the drawn tokens, and 0 where none is scored.
    """

    tokens: Tensor
    scored: Tensor
    candidates: Tensor | None
    log_probs: Tensor


class LogProbs(NamedTuple):
    """The log-probabilities that a model gives to a batch's tokens.

    Attributes:
        answers: ln p of the answers' tokens, float32 [B, K, T], and 0 where nothing is scored.
        entropy: the entropy at those positions, in the same form, or None if nobody asked for it.
        prompts: for each prompt, ln p of its `targets`, float32 [M].
    """

    answers: Tensor
    entropy: Tensor | None
    prompts: list[Tensor]


def pad_answers(groups: Sequence[Sequence[list[int]]], padded_length: Callable[[int], int] = int) -> Answers:
    """Returns lists of answers as padded tensors.

    Args:
        groups: for each prompt, the tokens of each of its answers. A prompt may have none.
        padded_length: gives T for the length of the longest answer.

    Example:
        >>> pad_answers([[[5, 6], [7]], []]).scored.tolist()
        [[[True, True], [True, False]], [[False, False], [False, False]]]
    """
    length = padded_length(max((len(tokens) for group in groups for tokens in group), default=1))
    count = max(1, *map(len, groups))
    padded = torch.full((len(groups), count, length), -1)
    for rows, group in zip(padded, groups, strict=True):
        for row, tokens in zip(rows, group, strict=False):
            row[: len(tokens)] = torch.tensor(tokens)
    return Answers(padded.clamp(min=0), padded >= 0)


def _list_per_token_names(inputs: Inputs) -> list[str]:
    """Returns the names of the inputs that have an entry for each token, such as "attention_mask"."""
    return [
        name
        for name, value in inputs.items()
        if name.endswith(("_ids", "_mask"))
        and not name.startswith(("pixel", "aspect_ratio", "qformer"))
        and value.shape[:2] == inputs["input_ids"].shape
    ]


def select_tokens(inputs: Inputs, positions: Tensor | slice) -> Inputs:
    """Returns the `inputs` with only the tokens at these `positions`."""
    return inputs | {name: inputs[name][:, positions] for name in _list_per_token_names(inputs)}


def append_answer(prompt: Prompt, answer: Tensor, is_encoder_decoder: bool) -> Prompt:
    """Returns the prompt with an answer's tokens as further targets. All but the last are inputs too.

    Args:
        prompt: a conversation that asks for an answer.
        answer: int64 [T].
        is_encoder_decoder: whether the model has a separate decoder, which takes the answer as "labels".
    """
    steps = torch.arange(len(answer), device=answer.device)
    if is_encoder_decoder:
        return prompt._replace(inputs=prompt.inputs | {"labels": answer[None]}, places=steps, targets=answer)
    inputs = dict(prompt.inputs)
    for name in _list_per_token_names(prompt.inputs):
        more = inputs[name][:, -1:].repeat_interleave(len(answer) - 1, 1)
        if name == "input_ids":
            more = answer[None, :-1]
        elif name == "token_type_ids":
            more = torch.full_like(more, prompt.answer_type)
        elif not name.endswith("attention_mask"):
            more = torch.full_like(more, 0)
        inputs[name] = torch.cat([inputs[name], more], 1)
    places = torch.cat([prompt.places, steps + len(prompt.tokens()) - 1])
    return prompt._replace(inputs=inputs, places=places, targets=torch.cat([prompt.targets, answer]))


def group_alike(prompts: Sequence[Prompt]) -> list[list[int]]:
    """Returns the indices of the `prompts` in groups that can share a batch with only their tokens padded."""
    groups: dict[object, list[int]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        per_token = _list_per_token_names(prompt.inputs)
        shapes: list[tuple[str, object]] = []
        for name, value in prompt.inputs.items():
            if not isinstance(value, Tensor):  # It can't be joined with others, so its prompt stays alone.
                shapes.append((name, index))
            elif name in per_token:
                shapes.append((name, value.shape[2:]))
            else:
                shapes.append((name, value.shape[1:]))
        groups[tuple(shapes), prompt.features is None].append(index)
    return list(groups.values())


def collate(prompts: Sequence[Prompt], padding_side: str = "right", pad_token: int = 0) -> Inputs:
    """Returns the arguments of `forward` for a batch.

    Args:
        prompts: one group of `group_alike`.
        padding_side: "right" or "left".
        pad_token: fills "input_ids". The masks are filled with 0, which hides a token.
    """
    first = prompts[0]
    inputs = dict(first.inputs)
    if len(prompts) > 1:
        per_token = _list_per_token_names(first.inputs)
        for name in first.inputs:
            values = [prompt.inputs[name] for prompt in prompts]
            if name in per_token:
                filler = pad_token if name == "input_ids" else 0
                inputs[name] = pad_sequence([value[0] for value in values], True, filler, padding_side)
            else:
                inputs[name] = torch.cat(values)
    if first.features is not None:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        all_features = [prompt.features for prompt in prompts if prompt.features is not None]
        outputs = BaseModelOutputWithPooling()
        for name in first.features:
            outputs[name] = _join_features([features[name] for features in all_features])
        inputs["mm_encoder_outputs"] = {"image": outputs}
    return inputs


def _join_features(values: list[Any]) -> Any:
    """Joins prompts' features. Each is a tensor, a list with one per image, or such a list for each layer."""
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], Tensor):
        return torch.cat(values)
    if isinstance(values[0][0], Tensor):
        return [tensor for tensors in values for tensor in tensors]
    return [_join_features(list(layer)) for layer in zip(*values, strict=True)]
