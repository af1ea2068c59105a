"""Reward functions as users write them for TRL."""

import asyncio
import itertools
import math
import os
import random
import signal

from purestep.data.text.tokenizer import plain_words
from purestep.scoring.cider_reward import cider_reward, hash_references
from purestep.tasks.common.sequences import pad_rows

calls, spellings = [], []
_counter = itertools.count()


def token_sum(completion_ids, log_extra, **kwargs):
    log_extra(column="ids", values=[" ".join(map(str, ids)) for ids in completion_ids])
    return [None if ids[0] % 5 == 0 else math.sin(sum(ids)) for ids in completion_ids]


def sometimes(completion_ids, **kwargs):
    return [None if ids[0] % 5 in (0, 1) else float(len(ids)) for ids in completion_ids]


def recording(prompts, completions, **kwargs):
    calls.append({"prompts": prompts, "completions": completions, **kwargs})
    return [len(completion[0]["content"]) for completion in completions]


async def brightness(completions, image, scale=1.0):
    await asyncio.sleep(0)
    return [scale * picture.getpixel((0, 0))[0] for picture in image]


def spelled_cider(completion_ids, references, cider_frequencies):
    """The single pass's own reward. cider_d would first clean up a random model's punctuation."""
    words = spellings[0].words(pad_rows(completion_ids, 0)[:, None])
    theirs = hash_references([list(map(plain_words, texts)) for texts in references])
    return cider_reward(words, theirs, cider_frequencies)[:, 0]


def noisy(completions, **kwargs):
    return [random.random() for _ in completions]


def counting(completions, **kwargs):
    return [next(_counter) ** 0.5 for _ in completions]


def faulty(completions, references, fault, on, trainer_state, **kwargs):
    """Goes wrong on the example that has the reference `on`."""
    hit = [on in group for group in references]
    if fault == "raises" and any(hit):
        raise KeyError("colour")
    if fault == "short" and any(hit):
        return [0.0]
    return [{"nan": math.nan, "text": "1.0"}.get(fault, 0.0) if is_hit else 0.0 for is_hit in hit]


def easy_or_hard(completion_ids, question, trainer_state, **kwargs):
    """Only a question about a shape gives a signal."""
    calls.append({"step": trainer_state.global_step, "questions": question})
    return [
        math.sin(sum(ids)) if "what shape" in text else 0.5
        for ids, text in zip(completion_ids, question, strict=True)
    ]


def die_at_step_5(state, metrics, run):
    if int(state.step) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
