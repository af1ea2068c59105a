"""Turns conversations into a model's inputs and targets, through its own chat template and processor.

A *control token* is one with which the template or the processor makes turns and images. A user's text that
spells one stays plain text. An answer's *lead* is what the template writes between the generation prompt and
the answer, such as empty thoughts.
"""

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
from purestep.tasks.generative.chat_template import Conversation, Template, count_common_prefix
from purestep.tasks.generative.control_tokens import ControlTokens
from purestep.utils.errors import UserError, require

_THOUGHT_TOKEN = re.compile("think|thought|reason", re.IGNORECASE)
_MEDIA_SETTING = re.compile(r"(image|video|audio|vision|boi|eoi)\w*_token(_id|_index)?$")
_MATCHES_NOTHING = "(?!)"
_NO_TOKENS = torch.zeros(0, dtype=torch.int64)

# From a rendered conversation to the processor's outputs, and any features that stand for their pixels.
Process = Callable[[str], tuple[Inputs, Inputs | None]]


class Chat:
    """One model's way to write a conversation as tokens, and to read its answers.

    Args:
        processor: the model's processor or, for a model of text alone, its tokenizer.
        config: the model's config.
        generation_config: its published settings for decoding, which name its end tokens.

    Attributes:
        tokenizer: the processor's tokenizer.
        takes_images: whether the model reads images.
        has_template: whether it has a chat template. Without one, it takes only a prompt and a completion.
        template: writes a conversation as text, in either case.
        ends: the tokens at which an answer stops.
        media: the tokens that stand for images, videos or sounds.
        pad_token: the token with which a batch is padded.
    """

    def __init__(self, processor: Any, config: Any, generation_config: Any) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.takes_images = hasattr(processor, "image_processor")
        self.has_template = bool(processor.chat_template) and not config.is_encoder_decoder
        self.pad_token = 0 if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        self._is_encoder_decoder = config.is_encoder_decoder
        # Such a processor marks the answer, since its model reads all that isn't marked in both directions.
        self._answer_type = 1 if "suffix" in inspect.signature(processor.__call__).parameters else 0
        self._added_tokens = {
            index: token.content for index, token in self.tokenizer.added_tokens_decoder.items()
        }
        media_settings = _list_media_settings(config) + _list_media_settings(processor)
        self.media = [
            index
            for index, spelling in self._added_tokens.items()
            if index in media_settings or spelling in media_settings
        ]
        placeholder = self._find_placeholder() if self.takes_images and not self.has_template else ""
        self.template = Template(processor, self.has_template, self.takes_images, placeholder)

        asking = Conversation([make_turn("user", "?")])
        lead, after_answer = self.template.find_text_around_answer(asking, self.template.render(asking))
        self.ends = _list_end_tokens(generation_config)
        self._end = self._choose_trained_end(after_answer)
        if self._end not in self.ends:
            self.ends.append(self._end)
        closing = self.tokenizer.encode(after_answer, add_special_tokens=False)
        self._after_end = closing[closing.index(self._end) + 1 :] if self._end in closing else []

        self._control_ids = self._find_control_tokens()
        spellings = [self._added_tokens[index] for index in self._control_ids]
        spellings += [setting for setting in media_settings if isinstance(setting, str)]
        self._controls = ControlTokens(self.tokenizer, spellings)
        end_spellings = [re.escape(self._added_tokens[x]) for x in self.ends if x in self._added_tokens]
        self._ends_pattern = re.compile("|".join(end_spellings) if end_spellings else _MATCHES_NOTHING)
        self._lead_text = lead.strip()
        self._lead_tokens = self._tokenize(self._lead_text)

    def require_plain(self, text: str, setting: str) -> None:
        """Raises if the `text` of a `setting` spells a control token, which can't be meant as plain text."""
        match = self._controls.pattern.search(text)
        if match:
            raise UserError(
                f"{setting} contains {match[0]!r}, which is a control token of this model. Remove it: the "
                "chat template places the images and ends each turn."
            )

    def require_readable(self, conversation: Conversation) -> None:
        """Raises if the model would get less than the `conversation` says. Only its outline matters."""
        images = count_images(conversation.turns)
        require(self.takes_images or not images, "it has an image, and this model takes only text.")
        if self.has_template:
            self.template.require_nothing_dropped(conversation)
            return
        asking = conversation.without_answer()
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
        """Returns the processor's outputs, as a batch of one, for a conversation's `text` and `images`."""
        inputs = self._controls.tokenize(text, partial(self._call_processor, images=images))
        closings = [self.tokenizer.eos_token_id], [self.tokenizer.sep_token_id]
        is_closed = inputs["input_ids"][0, -1:].tolist() in closings
        if is_closed and not (self.has_template or self._is_encoder_decoder):
            return select_tokens(inputs, slice(-1))  # The answer is yet to come.
        return inputs

    def encode(self, conversation: Conversation, process: Process) -> Prompt:
        """Returns a conversation as the model's inputs, with the tokens of its trained turns as targets.

        Args:
            conversation: if it is unanswered, the prompt ends where the model's answer starts.
            process: gives the processor's outputs for the conversation's text, perhaps from a cache.
        """
        conversation = self._escape(conversation)
        text = self.template.render(conversation if self.has_template else conversation.without_answer())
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
        """Returns `encode` of the `conversation`, with the pixels of its `images`."""
        return self.encode(conversation, lambda text: (self.process(text, images), None))

    def encode_answers(self, conversation: Conversation, texts: Sequence[str]) -> list[list[int]]:
        """Returns the tokens of each of the `texts`, with the end token, as the `conversation`'s answer."""
        if not texts:
            return []
        asking = self._escape(conversation)
        prompt = self.template.render(asking)
        lead, _ = self.template.find_text_around_answer(asking, prompt)
        continuations = [_continue_prompt(prompt, lead, self._controls.escape(text)) for text in texts]
        return [self._tokenize_answer(prompt, continuation) for continuation in continuations]

    def encode_pair(self, conversation: Conversation, texts: Sequence[str]) -> list[list[int]]:
        """Returns `encode_answers` for the `conversation` and the `texts`, as TRL's DPO has them.

        So each goes on with what the template writes after its end token, such as a line break.
        """
        return [tokens + self._after_end for tokens in self.encode_answers(conversation, texts)]

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of an answer's `tokens`, without its lead and without control tokens.

        The model's tokens for answers, such as those around a box, stay.
        """
        tokens = list(tokens)
        lead = self._lead_tokens
        if self._control_ids.intersection(lead):  # The lead opens the final one of several channels.
            lead_starts = [i for i in range(len(tokens)) if tokens[i : i + len(lead)] == lead]
            if lead_starts:
                tokens = tokens[lead_starts[-1] + len(lead) :]
        text = self.tokenizer.decode([token for token in tokens if token not in self._control_ids])
        return text.strip().removeprefix(self._lead_text).strip()

    def adds_special_tokens(self, text: str) -> bool:
        """Returns whether the tokenizer is to add its start token, and the like, to a rendered `text`.

        It follows `apply_chat_template`, which differs between a processor and a bare tokenizer.
        """
        if not self.has_template:
            return True
        if not self.takes_images:
            return False
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def _escape(self, conversation: Conversation) -> Conversation:
        """Returns a copy of the conversation in which no text spells a control token."""
        turns = self._controls.escape(conversation.turns)
        for turn in turns:
            if self._controls.pattern.search(text_of_turn(turn)):  # One is spelled across two parts.
                turn["content"] = self._join_and_escape(turn["content"])
        return Conversation(turns, self._controls.escape(dict(conversation.template)))

    def _join_and_escape(self, parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns a turn's parts with each run of texts as one escaped text."""
        joined = []
        for kind, run in groupby(parts, lambda part: part["type"]):
            if kind == "text":
                text = self._controls.escape(text_of_turn({"content": list(run)}))
                joined.append({"type": "text", "text": text})
            else:
                joined.extend(run)
        return joined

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
        """Returns the tokens that the answer has after this prompt, and the end token."""
        # A tokenizer may cut the start of a text otherwise than the same words after the prompt.
        is_tokenized_apart = self._answer_type or self._is_encoder_decoder
        context = "" if is_tokenized_apart else self._controls.pattern.split(prompt)[-1]
        before = self._tokenize(context)
        joined = self._tokenize(context + answer)
        if joined[: len(before)] == before:
            return [*joined[len(before) :], self._end]
        return [*self._tokenize(answer), self._end]

    def _find_targets(
        self, conversation: Conversation, text: str, tokens: list[int]
    ) -> tuple[list[int], list[int]]:
        """Returns the positions in `tokens` that predict a trained turn or its end, and what they predict."""
        bare_tokens = self._tokenize(text)
        places: list[int] = []
        targets: list[int] = []
        for index, turn in enumerate(conversation.turns):
            if not is_trained(turn):
                continue
            start, stop, has_end = self.template.find_turn(conversation, index, text, self._ends_pattern)
            first_bare = count_common_prefix(self._tokenize(text[:start]), bare_tokens)
            count = len(self._tokenize(text[:stop])) - first_bare
            first = _find_same_span(bare_tokens, first_bare, count, tokens)
            targets += tokens[first : first + count]
            if not has_end:  # Where the template writes no end token, the model still learns to say one.
                targets.append(self._end)
                count += 1
            places += range(first - 1, first - 1 + count)
        return places, targets

    def _choose_trained_end(self, after_answer: str) -> int:
        """Returns the token that the model learns to end an answer with, given the template's text there."""
        closing = self._find_closing(after_answer)
        for token in (closing, *self.ends[:1], self.tokenizer.eos_token_id, self.tokenizer.sep_token_id):
            if token is not None:
                return token
        raise UserError("Neither this model's generation config nor its tokenizer has an end token.")

    def _find_closing(self, after_answer: str) -> int | None:
        """Returns the token with which the template closes an answer, if it is an end or an added token."""
        if not self.has_template:
            return self.tokenizer.eos_token_id
        following = self.tokenizer.encode(after_answer.strip(), add_special_tokens=False)
        for token in following:
            if token in self.ends:
                return token
        if following and following[0] in self._added_tokens:
            return following[0]
        return None

    def _find_placeholder(self) -> str:
        """Returns what stands for an image in a plain prompt, or "" if the processor adds that by itself."""
        image_token = getattr(self.processor, "image_token", None)
        placeholder = str(image_token) if image_token else ""
        if self._answer_type:  # Such a processor would only warn of a missing one.
            return placeholder

        def count_media_tokens(text: str) -> int:
            try:
                tokens = self._call_processor(text, [_make_blank_image()])["input_ids"][0].tolist()
            except (ValueError, IndexError):
                return 0
            return sum(token in self.media for token in tokens)

        with_placeholder = count_media_tokens(f"{placeholder}?")
        without_placeholder = count_media_tokens("?")
        return "" if without_placeholder and with_placeholder != without_placeholder else placeholder

    def _find_control_tokens(self) -> set[int]:
        """Returns the added tokens with which the template and the processor make turns and images."""
        images = [_make_blank_image()] if self.takes_images else []
        user = make_turn("user", "?", len(images))
        assistant = make_turn("assistant", "!")
        asking = self.template.render(Conversation([user]))
        # Of this text only the processor's additions count. A generation prompt may have tokens that belong
        # to the model's answers.
        seen = set(self._call_processor(asking, images)["input_ids"][0].tolist())
        seen -= set(self.tokenizer.encode(asking))
        for earlier_turns in (
            [user, assistant],
            [make_turn("system", "."), user, assistant],
            [user, assistant, make_turn("tool", "."), assistant],
        ):
            with suppress(UserError):  # Not every template knows every role.
                text = self.template.render(Conversation([*earlier_turns, user, assistant]))
                up_to_last_question = text.rpartition("?")[0]
                seen.update(self.tokenizer.encode(up_to_last_question))
        seen.update(self.media, self.ends, [self.tokenizer.pad_token_id, self.tokenizer.bos_token_id])
        # A larger image has further tiles, whose tokens differ only in their numbers.
        forms = {_zero_numbers(self._added_tokens[index]) for index in seen if index in self._added_tokens}
        return {
            index
            for index, spelling in self._added_tokens.items()
            if spelling.strip() and _zero_numbers(spelling) in forms and not _THOUGHT_TOKEN.search(spelling)
        }


def _zero_numbers(spelling: str) -> str:
    return re.sub(r"\d+", "0", spelling)


def _list_media_settings(config_or_processor: Any) -> list[Any]:
    """Returns the values of settings such as `image_token_id`, which are tokens' ids or spellings."""
    return [value for name, value in vars(config_or_processor).items() if _MEDIA_SETTING.search(name)]


def _list_end_tokens(generation_config: Any) -> list[int]:
    ends = generation_config.eos_token_id
    if ends is None:
        return []
    return list(ends) if isinstance(ends, list) else [ends]


def _continue_prompt(prompt: str, lead: str, answer: str) -> str:
    """Returns the text that continues the prompt with the answer, whose own thoughts are opened only once."""
    if END_OF_THOUGHTS in answer and prompt.rstrip().endswith("<think>"):
        return answer.lstrip().removeprefix("<think>").lstrip()
    if END_OF_THOUGHTS in answer and END_OF_THOUGHTS in lead:
        return answer
    return lead + answer


def _make_blank_image() -> Image.Image:
    return Image.new("RGB", (96, 64), "grey")


def _find_same_span(bare: list[int], first: int, count: int, expanded: list[int]) -> int:
    """Returns where the `count` tokens from `bare[first]` start in `expanded`, which has more for each image.

    The span is its n-th occurrence in both, once it is long enough not to occur within an image's tokens.
    So it grows to the left until both have it equally often.
    """
    if bare == expanded:
        return first
    least_context = 0 if count else 1  # An empty span would occur everywhere.
    for context in range(least_context, first + 1):
        span = bare[first - context : first + count]
        in_bare, in_expanded = _find_occurrences(span, bare), _find_occurrences(span, expanded)
        if len(in_bare) == len(in_expanded):
            return in_expanded[in_bare.index(first - context)] + context
    raise UserError("this model's processor rewrites the text of an answer.")


def _find_occurrences(span: list[int], tokens: list[int]) -> list[int]:
    """Returns each index at which the span starts in the tokens. As characters, `re` can search them fast."""
    pattern = re.escape("".join(map(chr, span)))
    return [match.start() for match in re.finditer(f"(?={pattern})", "".join(map(chr, tokens)))]
