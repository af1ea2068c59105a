"""Shows an example as the model gets it, with the trained tokens marked."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from purestep.data.splits import Data
from purestep.models.pretrained.introspection import position_limit
from purestep.models.pretrained.model_specs import Pretrained
from purestep.models.pretrained.prompts import Prompt, append_answer
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.examples import Example
from purestep.tasks.generative.images import Encoder, pixel_encoder
from purestep.tasks.generative.token_limit import Limit
from purestep.tasks.generative.vlm import KINDS, Vlm
from purestep.utils.errors import require
from purestep.utils.files import cache_dir

_OPEN, _CLOSE = "⟦", "⟧"


def describe_example(chat: Chat, encode: Encoder, limit: Limit, example: Example) -> dict[str, Any]:
    """Returns its "tokens", its "labels" with -100 where nothing is trained, and a "text" that shows both."""
    answers = chat.encode_answers(example.conversation, example.separate_answers()[:1])
    prompt, answers = limit.apply(example, encode(example, example.conversation), answers)
    if "labels" in prompt.inputs:  # A decoder of its own says the answer.
        prompt, answers = (
            Prompt(prompt.inputs, prompt.places[:0], prompt.targets[:0]),
            [prompt.targets.tolist()],
        )
    if answers:
        prompt = append_answer(prompt, torch.tensor(answers[0]), is_encoder_decoder=False)

    targets = dict(zip(prompt.places.tolist(), prompt.targets.tolist(), strict=True))
    inputs, tokens, labels = prompt.tokens().tolist(), [], []
    for position, token in enumerate(inputs):
        tokens.append(token)
        labels.append(token if targets.get(position - 1) == token else -100)
        # An end token may be trained on without being an input.
        if position in targets and [targets[position]] != inputs[position + 1 : position + 2]:
            tokens.append(targets[position])
            labels.append(targets[position])

    runs = groupby(zip(tokens, labels, strict=True), lambda pair: pair[1] >= 0)
    texts = ((is_trained, _spell(chat, [token for token, _ in run])) for is_trained, run in runs)
    text = "".join(f"{_OPEN}{text}{_CLOSE}" if is_trained else text for is_trained, text in texts)
    return {"name": example.name, "tokens": tokens, "labels": labels, "text": text}


def describe_first_example(model_name: str, kind: str, path: Path, data: Data) -> dict[str, Any]:
    """Returns `describe_example` for the data's first one. It loads the model's processor, and no weights."""
    from transformers import GenerationConfig

    require(kind in KINDS, f"--model is for conversations, questions and captions, and not for {kind}.")
    vlm = Vlm(Pretrained(model_name), kind if kind in ("captions", "images") else "conversations")
    config, processor, origin = vlm.model.describe(list)
    try:
        generation_config = GenerationConfig.from_pretrained(origin.location, revision=origin.revision)
    except OSError:  # It has none, and transformers then does the same.
        generation_config = GenerationConfig.from_model_config(config)
    chat, limit = Chat(processor, config, generation_config), Limit(position_limit(config), "refuse")
    # `inspect` has listed these problems.
    splits = replace(data, skip_broken=True, max_missing=1).load(
        KINDS[vlm.kind], path, cache_dir(), whole=True
    )
    require(splits, f"{path} holds no example that can be used.")
    examples = vlm.check(splits["all"], chat, limit, "given")
    return describe_example(chat, pixel_encoder(chat, examples.split.images), limit, examples[0])


def _spell(chat: Chat, tokens: list[int]) -> str:
    """Returns the tokens' text, in which an image's many tokens are only counted."""
    texts = []
    for media, run in groupby(tokens, lambda token: token if token in chat.media else None):
        own = list(run)
        if media is None or len(own) == 1:
            texts.append(chat.tokenizer.decode(own))
        else:
            texts.append(f"{chat.tokenizer.decode(own[:1])}*{len(own)}")
    return "".join(texts)


def format_example(described: dict[str, Any]) -> str:
    trained = sum(label >= 0 for label in described["labels"])
    return (
        f"The model gets {described['name']} as {len(described['tokens']):,} tokens. Cross-entropy trains "
        f"the {trained:,} between {_OPEN} and {_CLOSE}:\n{described['text']}"
    )
