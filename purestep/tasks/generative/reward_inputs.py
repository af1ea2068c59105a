"""Tells reward functions of a conversation, in the form that TRL gives it."""

from collections.abc import Callable
from typing import Any

from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.examples import Examples
from purestep.tasks.interface import Record


def make_describer(examples: Examples, chat: Chat, rewards: Rewards, split: str) -> Callable[[int], Record]:
    """Returns the function from an example's index to its `Rewards.describe_example`.

    Args:
        examples: those of one split.
        chat: the model's way to write a conversation.
        rewards: the functions that are told.
        split: the split's name, such as "train".
    """
    is_text_only = not examples.split.image_names

    def describe(index: int) -> Record:
        example = examples[index]
        columns = examples.get_columns(index)
        prompt: str | list[dict[str, Any]]
        # As in TRL, a prompt that is stored as a plain text gives the functions plain texts.
        if is_text_only and columns.get("prompt") == columns["question"]:
            prompt = example.get_question()
        else:
            prompt = chat.template.make_messages(example.conversation.without_answer().turns)
        entry = examples.find_entry(index)
        return rewards.describe_example(split, examples.split, entry, prompt, example.references, columns)

    return describe
