"""Turns conversations into a model's inputs and targets, through its own chat template and processor."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import torch
from PIL import Image

from purestep.data.formats.turns import count_images, is_trained, make_turn, text_of_turn
from purestep.models.pretrained.prompts import Inputs, Prompt, append_answer, select_tokens
from purestep.scoring.answers import END_OF_THOUGHTS
from purestep.tasks.generative.chat_template import Conversation, Template, count_shared
from purestep.tasks.generative.control_tokens import ControlTokens
from purestep.utils.errors import UserError, require

_THOUGHT_TOKEN = re.compile("think|thought|reason", re.IGNORECASE)
_MEDIA_SETTING = re.compile(r"(image|video|audio|vision|boi|eoi)\w*_token(_id|_index)?$")
_NO_TOKENS = torch.zeros(0, dtype=torch.int64)

# From a rendered conversation to the processor's outputs, and any features that stand for their pixels.
Process = Callable[[str], tuple[Inputs, Inputs | None]]


class Chat:
    """A model's way to write a conversation. For a model of text alone, the `processor` is its tokenizer.

    Attributes:
        ends: the tokens at which an answer stops.
        media: the tokens that stand for images, videos or sounds.
    """

    def __init__(self, processor: Any, config: Any, generation_config: Any) -> None:
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        self.takes_images = hasattr(processor, "image_processor")
        self.has_template = bool(processor.chat_template) and not config.is_encoder_decoder
        self._is_encoder_decoder = config.is_encoder_decoder
        # Such a processor marks the answer, since its model reads all that isn't marked in both directions.
        self._answer_type = int("suffix" in inspect.signature(processor.__call__).parameters)
        self._added = {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items()}
        settings = [
            x for part in (config, processor) for n, x in vars(part).items() if _MEDIA_SETTING.search(n)
        ]
        self.media = [index for index, token in self._added.items() if index in settings or token in settings]
        placeholder = self._find_placeholder() if self.takes_images and not self.has_template else ""
        self.template = Template(processor, self.has_template, self.takes_images, placeholder)

        ends = generation_config.eos_token_id
        self.ends: list[int] = list(ends) if isinstance(ends, list) else [ends] * (ends is not None)
        asking = Conversation([make_turn("user", "?")])
        before_answer, after_answer = self.template.surround_answer(asking, self.template.render(asking))
        closing = self._find_closing(after_answer)
        usual_ends = (closing, *self.ends[:1], self.tokenizer.eos_token_id, self.tokenizer.sep_token_id)
        end = next((token for token in usual_ends if token is not None), None)
        if end is None:
            raise UserError("Neither this model's generation config nor its tokenizer has an end token.")
        self._end, self.pad_token = end, self.tokenizer.pad_token_id or 0
        self.ends += [end] * (end not in self.ends)

        self._control_ids = self._find_control_tokens()
        spellings = [self._added[index] for index in self._control_ids]
        self._controls = ControlTokens(
            self.tokenizer, [*spellings, *(x for x in settings if isinstance(x, str))]
        )
        end_spellings = [re.escape(self._added[index]) for index in self.ends if index in self._added]
        self._ends_pattern = re.compile("|".join(end_spellings) or "(?!)")
        self._lead, self._lead_text = self._tokenize(before_answer.strip()), before_answer.strip()

    def require_plain(self, text: str, setting: str) -> None:
        """Raises if a setting spells a control token, which its author can't have meant as text."""
        if match := self._controls.pattern.search(text):
            raise UserError(
                f"{setting} contains {match[0]!r}, which is a control token of this model. Remove it: the "
                "chat template places the images and ends each turn."
            )

    def require_readable(self, conversation: Conversation) -> None:
        """Raises if the model would get less than the conversation says. Only its outline matters."""
        images = count_images(conversation.turns)
        require(self.takes_images or not images, "it has an image, and this model takes only text.")
        if self.has_template:
            self.template.require_whole(conversation)
            return
        asking = conversation.unanswered()
        require(
            [turn["role"] for turn in asking.turns] == ["user"] and not conversation.template,
            "this model has no chat template, so it takes only a prompt and a completion.",
        )
        require(images or not self.takes_images, "this model needs an image.")
        require(
            self.template.render(asking) or images or self.process("", [])["input_ids"].numel(),
            "its prompt is empty, and this model has no start token from which to predict.",
        )

    def process(self, text: str, images: Sequence[Image.Image]) -> Inputs:
        """Returns the processor's outputs for a rendered conversation, as a batch of one."""
        inputs = self._controls.tokenize(text, partial(self._call_processor, images=images))
        closings = [self.tokenizer.eos_token_id], [self.tokenizer.sep_token_id]
        is_closed = inputs["input_ids"][0, -1:].tolist() in closings
        if is_closed and not (self.has_template or self._is_encoder_decoder):
            return select_tokens(inputs, slice(-1))  # The answer is yet to come.
        return inputs

    def encode(self, conversation: Conversation, process: Process) -> Prompt:
        """Returns the conversation with its trained turns as targets. An unanswered one asks for more."""
        conversation = self._escape(conversation)
        text = self.template.render(conversation if self.has_template else conversation.unanswered())
        inputs, features = process(text)
        prompt = Prompt(inputs, _NO_TOKENS, _NO_TOKENS, features, self._answer_type)
        if not any(map(is_trained, conversation.turns)):
            return prompt
        if not self.has_template:
            answer = self._tokenize_answer(text, text_of_turn(conversation.turns[-1]))
            return append_answer(prompt, torch.tensor(answer), self._is_encoder_decoder)
        places, targets = self._find_targets(conversation, text, prompt.tokens().tolist())
        if self._answer_type:
            inputs["token_type_ids"][:, places[0] + 1 :] = self._answer_type
        return prompt._replace(places=torch.tensor(places), targets=torch.tensor(targets))

    def encode_with(self, conversation: Conversation, images: Sequence[Image.Image]) -> Prompt:
        return self.encode(conversation, lambda text: (self.process(text, images), None))

    def encode_answers(self, conversation: Conversation, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's tokens, with the end token, as the answer to an unanswered conversation."""
        if not texts:
            return []
        asking = self._escape(conversation)
        prompt = self.template.render(asking)
        lead, _ = self.template.surround_answer(asking, prompt)
        return [self._tokenize_answer(prompt, _follow(prompt, lead, self._controls.escape(x))) for x in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns an answer's text, without what the template writes before each, such as empty thoughts.

        The model's tokens for answers, such as those around a box, stay.
        """
        said, length = list(tokens), len(self._lead)
        if self._control_ids.intersection(self._lead):  # It opens the final one of several channels.
            stops = (i + length for i in range(len(said)) if said[i : i + length] == self._lead)
            said = said[max(stops, default=0) :]
        text = self.tokenizer.decode([token for token in said if token not in self._control_ids])
        return text.strip().removeprefix(self._lead_text).strip()

    def _escape(self, conversation: Conversation) -> Conversation:
        escaped = self._controls.escape(conversation.turns)
        for turn in escaped:
            if self._controls.pattern.search(text_of_turn(turn)):  # It is spelled across two parts.
                parts: list[dict[str, Any]] = []
                for kind, run in groupby(turn["content"], lambda part: part["type"]):
                    neighbours = list(run)
                    text = self._controls.escape(text_of_turn({"content": neighbours}))
                    parts += [{"type": "text", "text": text}] if kind == "text" else neighbours
                turn["content"] = parts
        return Conversation(escaped, self._controls.escape(dict(conversation.template)))

    def adds_special_tokens(self, text: str) -> bool:
        """Returns what `apply_chat_template` does for a rendered text, which differs for a bare tokenizer."""
        if not self.has_template:
            return True
        return self.takes_images and not (
            self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        )

    def _call_processor(self, text: str, images: Sequence[Image.Image]) -> Inputs:
        options: dict[str, Any] = {} if self.adds_special_tokens(text) else {"add_special_tokens": False}
        if images:
            options["images"] = [list(images)] if self.has_template or len(images) > 1 else list(images)
        outputs = self.processor(text=[text], return_tensors="pt", **options)
        return {name: value for name, value in outputs.items() if name != "labels" and value is not None}

    def _tokenize(self, text: str) -> list[int]:
        """Returns the tokenizer's own tokens, in which each image is still a placeholder."""

        def tokenize(text: str) -> Inputs:
            tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            return {"input_ids": torch.tensor([tokens], dtype=torch.int64)}

        return self._controls.tokenize(text, tokenize)["input_ids"][0].tolist()

    def _tokenize_answer(self, prompt: str, answer: str) -> list[int]:
        # A tokenizer may cut the start of a text otherwise than the same words after the prompt.
        is_apart = self._answer_type or self._is_encoder_decoder
        context = "" if is_apart else self._controls.pattern.split(prompt)[-1]
        before, joined = self._tokenize(context), self._tokenize(context + answer)
        if joined[: len(before)] == before:
            return [*joined[len(before) :], self._end]
        return [*self._tokenize(answer), self._end]

    def _find_targets(
        self, conversation: Conversation, text: str, tokens: list[int]
    ) -> tuple[list[int], list[int]]:
        """Returns the positions in `tokens` that predict a trained turn or its end, and what they predict."""
        bare, places, targets = self._tokenize(text), list[int](), list[int]()
        for index in (index for index, turn in enumerate(conversation.turns) if is_trained(turn)):
            start, stop, has_end = self.template.find_turn(conversation, index, text, self._ends_pattern)
            first = count_shared(self._tokenize(text[:start]), bare)
            count = len(self._tokenize(text[:stop])) - first
            first = _find_same_span(bare, first, count, tokens)
            # Where the template writes no end token, the model still learns to say one.
            targets += tokens[first : first + count] + [self._end] * (not has_end)
            places += range(first - 1, first - 1 + count + (not has_end))
        return places, targets

    def _find_closing(self, after_answer: str) -> int | None:
        """Returns the token that closes an answer, given the text that the template writes after one."""
        if not self.has_template:
            return self.tokenizer.eos_token_id
        following = self.tokenizer.encode(after_answer.strip(), add_special_tokens=False)
        closing = next((x for x in following if x in self.ends), next(iter(following), None))
        return closing if closing in self.ends or closing in self._added else None

    def _find_placeholder(self) -> str:
        """Returns what stands for an image in a plain prompt. Some processors add that by themselves."""
        placeholder, counts = str(getattr(self.processor, "image_token", None) or ""), []
        if self._answer_type:  # It would only warn of a missing one.
            return placeholder
        for text in (f"{placeholder}?", "?"):
            try:
                tokens = self._call_processor(text, [_blank_image()])["input_ids"][0].tolist()
            except (ValueError, IndexError):
                tokens = []
            counts.append(sum(token in self.media for token in tokens))
        return "" if counts[1] and counts[0] != counts[1] else placeholder

    def _find_control_tokens(self) -> set[int]:
        """Returns the added tokens with which the template and the processor make turns and images."""
        user, images = make_turn("user", "?", self.takes_images), [_blank_image()] * self.takes_images
        tokens = self._call_processor(self.template.render(Conversation([user])), images)["input_ids"][
            0
        ].tolist()
        # A generation prompt may have tokens that belong to the model's answers.
        seen = set(tokens) - set(self.tokenizer.encode(self.template.render(Conversation([user]))))
        exchange = [user, make_turn("assistant", "!")]
        for turns in (
            exchange,
            [make_turn("system", "."), *exchange],
            [*exchange, make_turn("tool", "."), exchange[1]],
        ):
            with suppress(UserError):  # Not every template knows every role.
                seen.update(
                    self.tokenizer.encode(
                        self.template.render(Conversation([*turns, user, exchange[1]])).rpartition("?")[0]
                    )
                )
        seen.update(self.media, self.ends, [self.tokenizer.pad_token_id, self.tokenizer.bos_token_id])
        # A larger image has further tiles, whose tokens differ only in their numbers.
        shapes = {re.sub(r"\d+", "0", self._added[index]) for index in seen if index in self._added}
        return {
            index
            for index, token in self._added.items()
            if token.strip() and re.sub(r"\d+", "0", token) in shapes and not _THOUGHT_TOKEN.search(token)
        }


def _follow(prompt: str, lead: str, answer: str) -> str:
    """Returns the text that continues the prompt with the answer, whose own thoughts are opened only once."""
    if END_OF_THOUGHTS in answer and prompt.rstrip().endswith("<think>"):
        return answer.lstrip().removeprefix("<think>").lstrip()
    if END_OF_THOUGHTS in answer and END_OF_THOUGHTS in lead:
        return answer
    return lead + answer


def _blank_image() -> Image.Image:
    return Image.new("RGB", (96, 64), "grey")


def _find_same_span(bare: list[int], first: int, count: int, expanded: list[int]) -> int:
    """Returns where a span of `bare` starts in `expanded`, which has more tokens for each image.

    The span is its n-th occurrence in both, once it is long enough not to occur within an image's tokens.
    """
    if bare == expanded:
        return first
    for context in range(not count, first + 1):
        span = re.escape("".join(map(chr, bare[first - context : first + count])))
        in_bare, in_expanded = (
            [match.start() for match in re.finditer(f"(?={span})", "".join(map(chr, tokens)))]
            for tokens in (bare, expanded)
        )
        if len(in_bare) == len(in_expanded):
            return in_expanded[in_bare.index(first - context)] + context
    raise UserError("this model's processor rewrites the text of an answer.")
