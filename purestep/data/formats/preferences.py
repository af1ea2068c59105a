"""Brings a row of preferences, in any of TRL's layouts, into the form of a question with two answers.

The prompt may stand in a column of its own, or be what the two answers start with.
"""

import os
import re
from typing import Any

from purestep.data.formats.entries import as_list, text_of
from purestep.data.formats.turns import Turn, decode_cell, holds_turns, parse_turns, text_of_turn
from purestep.data.tables.columns import OTHER
from purestep.data.tables.plan import Plan
from purestep.utils.errors import require

PAIR_COLUMNS = {"chosen": ("chosen",), "rejected": ("rejected",)}


def separate_pair(row: dict[str, Any], plan: Plan) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the `row` with its prompt as "question" and its chosen text as "answers", and the item's rest.

    That rest has the "rejected" text. It has "continues_text" too if a plain text was cut into the prompt and
    the answers, which only a model without a chat template can take. The `plan` tells which column has the
    prompt.

    Example:
        >>> separate_pair({"chosen": "The sky is blue.", "rejected": "The sky is black."}, Plan())
        ({'question': 'The sky is', 'answers': [' blue.']}, {'rejected': ' black.', 'continues_text': True})
    """
    chosen, rejected = decode_cell(row.get("chosen")), decode_cell(row.get("rejected"))
    prompt = decode_cell(row.get("question"))
    other_columns = row.get(OTHER, {})
    require(other_columns.get("history") in (None, "", "[]", []), "it has a history. Store that as turns.")
    if plan.columns.get("question") == ["instruction"] and other_columns.get("input"):  # Alpaca's layout
        prompt = f"{prompt}\n{other_columns['input']}"
    rest: dict[str, Any] = {}
    if holds_turns(chosen) or holds_turns(rejected):
        require(
            holds_turns(chosen) and holds_turns(rejected), "only one of its two answers is a conversation."
        )
        earlier_turns, chosen, rejected = _separate_conversations(chosen, rejected)
        prompt = _join_prompts(prompt, earlier_turns)
    else:
        chosen = text_of(chosen, "chosen answer", numbers=True, as_written=True)
        rejected = text_of(rejected, "rejected answer", numbers=True, as_written=True)
        if "question" not in row:
            prompt, chosen, rejected = _separate_texts(chosen, rejected)
            rest["continues_text"] = True
    require(chosen.strip(), "the chosen answer is blank.")
    fields = {name: value for name, value in row.items() if name not in PAIR_COLUMNS}
    return fields | {"question": prompt, "answers": [chosen]}, {"rejected": rejected, **rest}


def _separate_conversations(chosen: Any, rejected: Any) -> tuple[list[Turn], str, str]:
    """Returns the turns that two conversations start with, and the text of each one's last turn."""
    *earlier_turns, chosen_turn = parse_turns(as_list(chosen))
    *others_earlier_turns, rejected_turn = parse_turns(as_list(rejected))
    require(
        earlier_turns == others_earlier_turns,
        "its chosen and its rejected conversation differ before their last turns.",
    )
    for turn in (chosen_turn, rejected_turn):
        require(turn["role"] == "assistant", "its two answers should end with a turn of the assistant.")
        further_keys = sorted(turn.keys() - {"role", "content"})
        require(not further_keys, f"only an answer's text is compared, and one also has {further_keys}.")
    return earlier_turns, text_of_turn(chosen_turn), text_of_turn(rejected_turn)


def _join_prompts(prompt: Any, earlier_turns: list[Turn]) -> Any:
    """Returns the prompt of a row that has a `prompt` column, or `earlier_turns` in its answers, or both."""
    if not earlier_turns:
        require(prompt not in (None, "", []), "it has no prompt, neither in a column nor before its answers.")
        return prompt
    # The column mostly repeats the conversations' question, as UltraFeedback's does.
    if not holds_turns(prompt):
        return earlier_turns
    prompt_turns = parse_turns(prompt)
    if all(turn in earlier_turns for turn in prompt_turns):
        return earlier_turns
    return [*prompt_turns, *earlier_turns]


def _separate_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """Returns the whole words that two texts start with, and what follows in each."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (These are no paths.)
    up_to_last_space = re.match(r"(?s).*\S(?=\s)", common)
    length = up_to_last_space.end() if up_to_last_space else len(common)
    require(length, "it has no prompt, and its two texts don't start alike.")
    return common[:length], chosen[length:], rejected[length:]
