"""Chooses a run's fast paths: it makes up a few conversations, and has `find_fast_paths` try each path."""

import logging
from typing import Any

import numpy as np
import torch
from PIL import Image

from purestep.core.keys import key, seeded
from purestep.core.memory import explain_lack_of_memory
from purestep.core.trees import map_tensors
from purestep.data.formats.turns import make_turn
from purestep.models.pretrained.answering import prepare_model_
from purestep.models.pretrained.fast_path_checks import SHARED_TOKENS, find_fast_paths
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.prompts import Answers, Prompt, pad_answers
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import Conversation
from purestep.utils import allocator

log = logging.getLogger("purestep")

# Up to this size a model is probed in float32 whatever its dtype, since bf16 would hide a small error.
_MOST_PARAMETERS_IN_FLOAT32 = 10**9


def probe_model(model: Any, chat: Chat, device: torch.device) -> FastPaths:
    """Returns the fast paths that equal the model's own `forward`.

    Args:
        model: a model of transformers. It is changed, and of no use afterwards.
        chat: its way to write a conversation.
        device: where the run computes.
    """
    log.info("Comparing the fast paths with the model's own forward pass.")
    allocator.release_freed_memory()  # Loading has freed another copy of the weights.
    parameters = model.num_parameters()
    # In float32 it takes 4 bytes for each, and half as much again leaves room for the probe's passes.
    has_room = device.type != "cuda" or 6 * parameters < torch.cuda.mem_get_info(device)[0]
    if parameters <= _MOST_PARAMETERS_IN_FLOAT32 and has_room:
        model.float()
    advice = (
        "Take a smaller one or, if it is in float32, bind Pretrained.dtype and Stage.precision to 'bf16'."
    )
    with explain_lack_of_memory("the pretrained model", advice), seeded(key(0), device):
        prepare_model_(model.to(device), FastPaths(), chat.pad_token)
        prompts, answers = map_tensors(lambda x: x.to(device), _make_examples(chat))
        return find_fast_paths(model, prompts, answers)


def _make_examples(chat: Chat) -> tuple[list[Prompt], Answers]:
    """Returns prompts of different lengths, and two answers to each that start alike."""
    rng = np.random.default_rng(0)
    conversations, prompts = [], []
    for text, size in (("What is this?", (32, 128)), ("Say what you see at the top.", (96, 32))):
        images = [Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8))] if chat.takes_images else []
        conversations.append(Conversation([make_turn("user", text, len(images))]))
        prompts.append(chat.encode_with(conversations[-1], images))
    if chat.has_template:  # This prompt has no image, and has targets of its own.
        turns = [
            make_turn("user", "Hello."),
            make_turn("assistant", "Good day."),
            make_turn("user", "And now?"),
        ]
        prompts.append(chat.encode_with(Conversation(turns), []))

    (tokens,) = chat.encode_answers(
        conversations[0], ["one red kite flies over two small boats by the shore"]
    )
    long = tokens[: SHARED_TOKENS + 4]
    short = [*tokens[:SHARED_TOKENS], *tokens[-4:-1]]
    return prompts, pad_answers([[long, short] for _ in prompts])
