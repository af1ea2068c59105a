"""An example as a model's processor gives it, and how such examples are lengthened and batched.

Shapes: B prompts, K answers to each, P prompt tokens, T answer tokens, n trained tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Inputs = dict[str, Any]
# Picks the next tokens [N] from their logits [N, V], their answers' indices in B · K, and the position.
Choose = Callable[[Tensor, Tensor, int], Tensor]


class Prompt(NamedTuple):
    """One conversation, which may hold turns that are trained on.

    Attributes:
        inputs: the arguments of the model's `forward`, as a batch of one.
        places: int64 [n], the positions whose prediction is trained.
        targets: int64 [n], the token that each of them should predict.
        features: the vision tower's outputs, if they have taken the place of the pixels in `inputs`.
        answer_type: what `token_type_ids` holds for an answer's tokens.
    """

    inputs: Inputs
    places: Tensor
    targets: Tensor
    features: Inputs | None = None
    answer_type: int = 0

    def tokens(self) -> Tensor:
        """Returns int64 [P]."""
        return self.inputs["input_ids"][0]


class Answers(NamedTuple):
    tokens: Tensor  # int64 [B, K, T]
    scored: Tensor  # bool [B, K, T]: True up to and with the end token


class LogProbs(NamedTuple):
    """ln p of the tokens, and perhaps the entropy at their positions. Both are 0 where nothing is scored."""

    answers: Tensor  # [B, K, T]
    entropy: Tensor | None  # [B, K, T]
    prompts: list[Tensor]  # [n] for each prompt's own targets


def pad_answers(groups: Sequence[Sequence[list[int]]], padded_length: Callable[[int], int] = int) -> Answers:
    """Returns each prompt's answers, of which there may be none, as tensors."""
    length = padded_length(max((len(tokens) for group in groups for tokens in group), default=1))
    padded = torch.full((len(groups), max(1, *map(len, groups)), length), -1)
    for rows, group in zip(padded, groups, strict=True):
        for row, tokens in zip(rows, group, strict=False):
            row[: len(tokens)] = torch.tensor(tokens)
    return Answers(padded.clamp(min=0), padded >= 0)


def per_token_names(inputs: Inputs) -> list[str]:
    """Returns the names of the inputs that have an entry for each token, such as "attention_mask"."""
    return [
        name
        for name, value in inputs.items()
        if name.endswith(("_ids", "_mask"))
        and not name.startswith(("pixel", "aspect_ratio", "qformer"))
        and value.shape[:2] == inputs["input_ids"].shape
    ]


def select_tokens(inputs: Inputs, positions: Tensor | slice) -> Inputs:
    """Returns the inputs with only the tokens at these positions."""
    return inputs | {name: inputs[name][:, positions] for name in per_token_names(inputs)}


def append_answer(prompt: Prompt, answer: Tensor, is_encoder_decoder: bool) -> Prompt:
    """Returns the prompt with the answer's tokens [T] as further targets. The last one isn't an input."""
    steps = torch.arange(len(answer), device=answer.device)
    if is_encoder_decoder:
        return prompt._replace(inputs=prompt.inputs | {"labels": answer[None]}, places=steps, targets=answer)
    inputs = dict(prompt.inputs)
    for name in per_token_names(prompt.inputs):
        more = inputs[name][:, -1:].repeat_interleave(len(answer) - 1, 1)
        if name == "input_ids":
            more = answer[None, :-1]
        elif not name.endswith("attention_mask"):
            more = torch.full_like(more, prompt.answer_type if name == "token_type_ids" else 0)
        inputs[name] = torch.cat([inputs[name], more], 1)
    places = torch.cat([prompt.places, steps + len(prompt.tokens()) - 1])
    return prompt._replace(inputs=inputs, places=places, targets=torch.cat([prompt.targets, answer]))


def group_alike(prompts: Sequence[Prompt]) -> list[list[int]]:
    """Returns the indices of the prompts that can share a batch without padding anything but their tokens."""
    groups: dict[object, list[int]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        per_token = per_token_names(prompt.inputs)
        shapes = [
            (name, value.shape[1 + (name in per_token) :] if isinstance(value, Tensor) else index)
            for name, value in prompt.inputs.items()
        ]
        groups[tuple(shapes), prompt.features is None].append(index)
    return list(groups.values())


def collate(prompts: Sequence[Prompt], padding_side: str = "right", pad_token: int = 0) -> Inputs:
    """Returns the arguments of `forward` for prompts that are alike."""
    first, *others = prompts
    inputs, per_token = dict(first.inputs), per_token_names(first.inputs)
    for name in first.inputs if others else ():
        values = [prompt.inputs[name] for prompt in prompts]
        if name in per_token:
            filler = pad_token if name == "input_ids" else 0
            inputs[name] = pad_sequence([value[0] for value in values], True, filler, padding_side)
        else:
            inputs[name] = torch.cat(values)
    if first.features is not None:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        outputs = BaseModelOutputWithPooling()
        for name in first.features:
            outputs[name] = _join([(prompt.features or {})[name] for prompt in prompts])
        inputs["mm_encoder_outputs"] = {"image": outputs}
    return inputs


def _join(values: list[Any]) -> Any:
    """Joins features: each is a tensor, a list with one for each image, or such a list for each layer."""
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], Tensor):
        return torch.cat(values)
    if isinstance(values[0][0], Tensor):
        return [tensor for tensors in values for tensor in tensors]
    return [_join(list(layer)) for layer in zip(*values, strict=True)]
