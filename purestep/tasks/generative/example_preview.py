"""Shows an example as the model gets it, with the trained tokens marked, for `inspect` and `--dry_run`."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from purestep.data.dataset import Data
from purestep.models.pretrained.introspection import get_position_limit
from purestep.models.pretrained.model_specs import SCENES_VLM_FOLDER, Pretrained
from purestep.models.pretrained.prompts import Prompt, append_answer
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.examples import Example
from purestep.tasks.generative.images import Encoder, pixel_encoder
from purestep.tasks.generative.token_limit import TokenLimit
from purestep.tasks.generative.vlm import KINDS, Vlm
from purestep.utils.cache import cache_dir
from purestep.utils.errors import require

_OPEN, _CLOSE = "⟦", "⟧"
_NOT_TRAINED = -100  # as in the labels of transformers


def describe_example(chat: Chat, encode: Encoder, limit: TokenLimit, example: Example) -> dict[str, Any]:
    """Returns an example's "name", "tokens", "labels" (-100 where not trained), and a "text" that shows both.

    Args:
        chat: the model's way to write a conversation.
        encode: gives the example's prompt.
        limit: may cut the example.
        example: of its separate answers, the first is shown.
    """
    answers = chat.encode_answers(example.conversation, example.list_separate_answers()[:1])
    prompt, answers = limit.apply(example, encode(example, example.conversation), answers)
    if "labels" in prompt.inputs:  # A separate decoder says the answer, which is shown after the prompt.
        answers = [prompt.targets.tolist()]
        prompt = Prompt(prompt.inputs, prompt.places[:0], prompt.targets[:0])
    if answers:
        prompt = append_answer(prompt, torch.tensor(answers[0]), is_encoder_decoder=False)

    tokens, labels = _list_tokens_and_labels(prompt)
    text = ""
    for is_trained, run in groupby(zip(tokens, labels, strict=True), lambda pair: pair[1] != _NOT_TRAINED):
        spelled = _spell(chat, [token for token, _ in run])
        text += f"{_OPEN}{spelled}{_CLOSE}" if is_trained else spelled
    return {"name": example.name, "tokens": tokens, "labels": labels, "text": text}


def _list_tokens_and_labels(prompt: Prompt) -> tuple[list[int], list[int]]:
    targets = dict(zip(prompt.places.tolist(), prompt.targets.tolist(), strict=True))
    inputs = prompt.tokens().tolist()
    tokens, labels = [], []
    for position, token in enumerate(inputs):
        tokens.append(token)
        labels.append(token if targets.get(position - 1) == token else _NOT_TRAINED)
        # An end token may be trained on without being an input.
        if position in targets and [targets[position]] != inputs[position + 1 : position + 2]:
            tokens.append(targets[position])
            labels.append(targets[position])
    return tokens, labels


def describe_first_example(model_name: str, kind: str, path: Path, data: Data) -> dict[str, Any]:
    """Returns `describe_example` for the data's first one. It loads the model's processor, and no weights.

    Args:
        model_name: the model's name on the Hub, or its folder.
        kind: what the data holds, such as "captions".
        path: the data's file or folder.
        data: how that is read.
    """
    from transformers import GenerationConfig

    require(kind in KINDS, f"--model is for conversations, questions and captions, and not for {kind}.")
    vlm = Vlm(Pretrained(model_name), "conversations" if kind == "questions" else kind)
    config, processor, origin = vlm.model.describe(texts=list)
    try:
        generation_config = GenerationConfig.from_pretrained(
            origin.location or SCENES_VLM_FOLDER, revision=origin.revision
        )
    except OSError:  # The model has none, and transformers then does the same.
        generation_config = GenerationConfig.from_model_config(config)
    chat = Chat(processor, config, generation_config)
    limit = TokenLimit(get_position_limit(config), "refuse")
    lenient_data = replace(data, skip_broken=True, max_missing=1)  # `inspect` has listed these problems.
    splits = lenient_data.load(KINDS[vlm.kind], path, cache_dir(), whole=True)
    require(splits, f"{path} holds no example that can be used.")
    examples = vlm.make_examples(splits["all"], chat, limit, "given")
    return describe_example(chat, pixel_encoder(chat, examples.split.images), limit, examples[0])


def _spell(chat: Chat, tokens: list[int]) -> str:
    """Returns the tokens' text, in which an image's many tokens are only counted."""
    texts = []
    for media_token, group in groupby(tokens, lambda token: token if token in chat.media else None):
        run = list(group)
        if media_token is None or len(run) == 1:
            texts.append(chat.tokenizer.decode(run))
        else:
            texts.append(f"{chat.tokenizer.decode(run[:1])}*{len(run)}")
    return "".join(texts)


def format_example(description: dict[str, Any]) -> str:
    """Returns the message that shows a `description` from `describe_example`."""
    trained = sum(label != _NOT_TRAINED for label in description["labels"])
    return (
        f"The model gets {description['name']} as {len(description['tokens']):,} tokens. Cross-entropy "
        f"trains the {trained:,} between {_OPEN} and {_CLOSE}:\n{description['text']}"
    )
