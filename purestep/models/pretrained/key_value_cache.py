"""The keys and values that K answers to each prompt read while they are decoded.

Shapes: B prompts, K answers to each, P prompt tokens, S entries, G key/value heads, D width of a head.
"""

from collections import defaultdict

import torch
from torch import Tensor

KeysAndValues = tuple[Tensor, Tensor]  # [B, G, entries, D] each

# A GPU's attention copies a mask whose rows aren't a multiple of this.
_ALIGNMENT = 16


class KeyValueCache:
    """The keys and values of every layer, for B prompts and their answers so far.

    Each layer has S entries: the K latest tokens, then the prompt, then the K of each earlier position.
    A decoding step writes only the first K, and `keep_latest` moves them on afterwards. So the step is the
    same at every position, which a CUDA graph needs.

    Args:
        prompt_entries: each layer's keys and values for the prompts. It is emptied, to free their memory.
        is_prompt: bool [B, P], False for padding.
        answers: K.
        positions: how often `keep_latest` may be called.

    Attributes:
        visible: bool [B, K, S], True for the entries that belong to each answer.
        filled: the number of entries that are in use.
    """

    def __init__(
        self, prompt_entries: dict[int, KeysAndValues], is_prompt: Tensor, answers: int, positions: int
    ) -> None:
        self._answers = answers
        self.filled = answers + is_prompt.shape[1]
        size = self.filled + positions * answers
        size += -size % _ALIGNMENT
        self._diagonal = torch.eye(answers, dtype=torch.bool, device=is_prompt.device)
        self.visible = is_prompt.new_zeros(len(is_prompt), answers, size)
        self.visible[:, :, :answers] = self._diagonal
        self.visible[:, :, answers : self.filled] = is_prompt[:, None]

        layers_by_shape = defaultdict(list)
        for layer, (keys, values) in prompt_entries.items():
            layers_by_shape[keys.shape, values.shape, values.dtype].append(layer)
        # Layers of one shape share a tensor, so that one kernel moves the entries of all.
        self._stacks: list[Tensor] = []
        self._layers: dict[int, KeysAndValues] = {}
        for (*shapes, dtype), layers in layers_by_shape.items():
            # A mask wouldn't hide the NaN of memory that was never written.
            key_stack, value_stack = (
                is_prompt.new_zeros(len(layers), rows, heads, size, width, dtype=dtype)
                for rows, heads, _, width in shapes
            )
            self._stacks += [key_stack, value_stack]
            for layer, keys, values in zip(layers, key_stack, value_stack, strict=True):
                self._layers[layer] = keys, values
                for cached, of_prompts in zip((keys, values), prompt_entries.pop(layer), strict=True):
                    cached[:, :, answers : self.filled] = of_prompts

    def write_latest(self, layer: int, keys: Tensor, values: Tensor, entries: int) -> KeysAndValues:
        """Stores the latest tokens, and returns views of a layer's keys and values, [B, G, entries, D] each.

        Args:
            layer: the layer's index.
            keys: those of the latest tokens, float [B, G, K, D].
            values: like `keys`.
            entries: how many of the layer's first entries to return.
        """
        all_keys, all_values = self._layers[layer]
        all_keys[:, :, : self._answers] = keys
        all_values[:, :, : self._answers] = values
        return all_keys[:, :, :entries], all_values[:, :, :entries]

    def keep_latest(self) -> None:
        """Copies the latest tokens to the end of the entries in use. Call it after each step."""
        place = slice(self.filled, self.filled + self._answers)
        for stack in self._stacks:
            stack[..., place, :] = stack[..., : self._answers, :]
        self.visible[:, :, place] = self._diagonal
        self.filled = place.stop
