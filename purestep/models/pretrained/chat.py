"""Turns images, questions and answers into a model's tokens, through its own processor and chat template."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from purestep.base.errors import UserError, require
from purestep.models.pretrained.answering import Pixels
from purestep.models.pretrained.families import family_of

_MARKER = "purestepanswer"


def user_turn(text: str, system: str | None = None) -> list[dict[str, Any]]:
    """A conversation in the form that chat templates and TRL's reward functions take."""
    first = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
    return [*first, {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]


class Chat:
    """An image's tokens are made apart from the text's, so that they can be cached with its features.

    `ends` are the tokens at which an answer stops.
    """

    def __init__(self, processor: Any, model: Any, system: str | None = None) -> None:
        self.processor, self.system, self._tokenizer = processor, system, processor.tokenizer
        self._pixel_inputs, self._image = family_of(model).pixel_inputs, model.config.image_token_id
        require(
            processor.chat_template, "This model's processor has no chat template. Use an instruct model."
        )
        ends = model.generation_config.eos_token_id
        ends = self._tokenizer.eos_token_id if ends is None else ends
        require(
            ends is not None, "Neither this model's generation config nor its tokenizer has an end token."
        )
        self.ends: list[int] = ends if isinstance(ends, list) else [ends]
        added = self._tokenizer.added_tokens_decoder
        controls = {token.content for index, token in added.items() if token.special or index == self._image}
        self._controls = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))
        self.require_plain(system or "", "Vlm.system")

        # No template marks the assistant's span, so an answer is put in to see what stands around it.
        prompt, answer = self._text(user_turn("?", system)), [{"type": "text", "text": _MARKER}]
        turns = [*user_turn("?", system), {"role": "assistant", "content": answer}]
        before, _, after = processor.apply_chat_template(turns, tokenize=False).partition(_MARKER)
        require(
            before.startswith(prompt), "This model's chat template rewrites a prompt once it is answered."
        )
        self._prompt_end, self._answer_start = self._controls.split(prompt)[-1], before.removeprefix(prompt)
        closing = (token for token in self._tokens(after) if token in self.ends)
        self._end = next(closing, self.ends[0])
        self._require_the_processors_tokens()

    def image_inputs(self, image: Image.Image) -> tuple[Pixels, Tensor]:
        """What the vision tower takes, and the tokens, int64 [n], that stand for the image in a prompt."""
        placeholder = self._tokenizer.convert_ids_to_tokens(self._image)
        inputs = self.processor(
            text=[placeholder], images=[[image]], add_special_tokens=False, return_tensors="pt"
        )
        tensors, tokens = (
            {name: inputs[name] for name in self._pixel_inputs if name in inputs},
            inputs["input_ids"][0],
        )
        return Pixels(tensors, int((tokens == self._image).sum())), tokens

    def require_plain(self, text: str, what: str) -> None:
        """Within a template, text that spells a control token would become that token."""
        if match := self._controls.search(text):
            raise UserError(
                f"{what} contains {match[0]!r}, which is a control token of this model. Remove it: the chat "
                "template places the image and ends each turn."
            )

    def prompt(self, text: str, image_tokens: Tensor) -> Tensor:
        """int64 [P]."""
        self.require_plain(text, f"The prompt {text!r:.80}")
        whole, start = self._text(user_turn(text, self.system)), self._tokenizer.bos_token
        tokens = self._tokens(whole, add_special_tokens=not (start and whole.startswith(start)))
        index = tokens.index(self._image)
        return torch.tensor([*tokens[:index], *image_tokens.tolist(), *tokens[index + 1 :]])

    def answer(self, text: str) -> list[int]:
        """With its end token. Text that spells a control token stays text."""
        # A tokenizer may cut the start of a text otherwise than the same words after the prompt.
        context = self._tokens(self._prompt_end)
        joined = self._tokens(self._prompt_end + self._answer_start + text, split_special_tokens=True)
        if joined[: len(context)] == context:
            return [*joined[len(context) :], self._end]
        return [*self._tokens(self._answer_start + text, split_special_tokens=True), self._end]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def _text(self, turns: list[dict[str, Any]]) -> str:
        return self.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    def _tokens(self, text: str, add_special_tokens: bool = False, **options: bool) -> list[int]:
        return self._tokenizer(text, add_special_tokens=add_special_tokens, **options)["input_ids"]

    def _require_the_processors_tokens(self) -> None:
        image, turns = Image.new("RGB", (96, 64)), user_turn("What is this?", self.system)
        turns[-1]["content"][0]["image"] = image
        theirs = self.processor.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=True, return_dict=True
        )
        require(
            self.prompt("What is this?", self.image_inputs(image)[1]).tolist()
            == list(theirs["input_ids"][0]),
            "This model's processor doesn't expand its image token in place, which isn't supported.",
        )
