"""Calls one reward function as TRL does, and checks what it returns."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache
from itertools import groupby
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from purestep.tasks.interface import Record
from purestep.utils.errors import UserError, join_some, require

Reward = Callable[..., Any]
LogExtra = Callable[[str, Sequence[object]], None]

# The arguments that purestep supplies, besides the data's columns and the images.
SUPPLIED_ARGUMENTS = frozenset(
    (
        "prompts", "completions", "completion_ids", "finished",
        "trainer_state", "log_extra", "log_metric", "cider_frequencies",
    )
)  # fmt: skip
IMAGE_ARGUMENTS = frozenset(("image", "images"))

_LARGEST_REWARD = np.finfo(np.float32).max.item()


class Completion(NamedTuple):
    """A text that the model has written for an example.

    Attributes:
        example: what `Rewards.describe_example` returns.
        text: the decoded text.
        tokens: its token ids, with the end token if it has one.
        finished: whether it has ended before the length limit.
    """

    example: Record
    text: str
    tokens: list[int]
    finished: bool


class CallContext(NamedTuple):
    """What a call of a reward function gets besides the completions.

    Attributes:
        step: the current step, for `trainer_state.global_step`.
        total_steps: the stage's length, for `trainer_state.max_steps`.
        constants: arguments that go only to the functions which name them.
        log_extra: `log_extra(column, values)` stores a value with each completion.
    """

    step: int
    total_steps: int
    constants: Mapping[str, object]
    log_extra: LogExtra


def call_reward(
    name: str, function: Reward, completions: Sequence[Completion], context: CallContext
) -> list[float | None]:
    """Returns a function's reward for each completion, or None where it doesn't apply.

    Args:
        name: what messages call the function.
        function: a function or a coroutine function.
        completions: the texts, in which those of one example follow each other.
        context: the rest of the function's arguments.

    Raises:
        UserError: if the function raises or returns something else. The message names the example.
    """
    try:
        values = _call(function, completions, context)
    except Exception as error:
        examples = _describe_failing_examples(function, completions, context)
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"The reward {name} failed on {examples}. {cause}") from error
    return _check_values(name, values, completions)


def named_parameters(function: Reward) -> dict[str, bool]:
    """Returns the parameters of `function` but `*args` and `**kwargs`, and whether each has a default."""
    return {
        parameter.name: parameter.default is not parameter.empty
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def _call(function: Reward, completions: Sequence[Completion], context: CallContext) -> Any:
    """Returns what the function returns for those of the arguments that it takes."""
    parameters = named_parameters(function)
    arguments = _make_usual_arguments(completions, context)
    if not _takes_any_keyword(function):
        arguments = {name: value for name, value in arguments.items() if name in parameters}

    # These are large or slow to make, so `**kwargs` alone doesn't get them.
    on_request = dict(context.constants)
    if parameters.keys() & IMAGE_ARGUMENTS:
        images = [list(map(Image.fromarray, completion.example["pixels"])) for completion in completions]
        on_request["image"] = [group[0] if group else None for group in images]
        on_request["images"] = images
    arguments |= {name: value for name, value in on_request.items() if name in parameters}

    bound_in_gin = getattr(function, "keywords", {})
    values = function(**{name: value for name, value in arguments.items() if name not in bound_in_gin})
    if inspect.isawaitable(values):
        return asyncio.run_coroutine_threadsafe(_await_result(values), _get_event_loop()).result()
    return values


def _make_usual_arguments(completions: Sequence[Completion], context: CallContext) -> dict[str, Any]:
    """Returns the data's columns and TRL's arguments, by name."""
    # Copies, since a function may change what it is given.
    examples: list[Record] = [
        copy.deepcopy(completion.example | {"pixels": None}) for completion in completions
    ]
    columns = {name: [example["columns"][name] for example in examples] for name in examples[0]["columns"]}
    return columns | {
        "prompts": [example["prompt"] for example in examples],
        "completions": [_format_like_prompt(completion) for completion in completions],
        "completion_ids": [list(completion.tokens) for completion in completions],
        "finished": [completion.finished for completion in completions],
        "trainer_state": SimpleNamespace(global_step=context.step, max_steps=context.total_steps),
        "log_extra": context.log_extra,
        "log_metric": lambda name, value: context.log_extra(name, [float(value)] * len(completions)),
    }


def _takes_any_keyword(function: Reward) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _format_like_prompt(completion: Completion) -> list[Record] | str:
    """Returns a plain text for a plain prompt, and the assistant's turn for a conversation."""
    if isinstance(completion.example["prompt"], str):
        return completion.text
    return [{"role": "assistant", "content": completion.text}]


def _describe_failing_examples(
    function: Reward, completions: Sequence[Completion], context: CallContext
) -> str:
    """Names the first example on which the function also fails alone, or else all of them."""
    without_logging = context._replace(log_extra=lambda column, values: None)
    for _, members in groupby(completions, lambda completion: id(completion.example)):
        group = list(members)
        try:
            _call(function, group, without_logging)
        except Exception:
            texts = join_some([repr(completion.text) for completion in group], 8)
            return f"{group[0].example['name']}, with the texts {texts}"
    return _name_examples(completions)


def _name_examples(completions: Sequence[Completion]) -> str:
    return join_some(list(dict.fromkeys(completion.example["name"] for completion in completions)))


def _check_values(name: str, values: Any, completions: Sequence[Completion]) -> list[float | None]:
    """Returns a function's result as a float or None for each completion, or refuses it."""
    values = _to_python(values)
    is_list = isinstance(values, list | tuple)
    if not is_list or len(values) != len(completions):
        returned = f"{len(values)} of them" if is_list else f"{values!r:.80}"
        raise UserError(
            f"The reward {name} must return a list of {len(completions)} numbers, one for each completion "
            f"of {_name_examples(completions)}. It returned {returned}."
        )
    rewards: list[float | None] = []
    for value, completion in zip(map(_to_python, values), completions, strict=True):
        require(
            value is None or (isinstance(value, Real) and abs(float(value)) <= _LARGEST_REWARD),
            f"The reward {name} returned {value!r:.80} for the text {completion.text!r} of "
            f"{completion.example['name']}. Return a finite number, or None where the reward doesn't apply.",
        )
        rewards.append(None if value is None else float(value))
    return rewards


def _to_python(value: Any) -> Any:
    """Returns a tensor or an array as a list or a number, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


async def _await_result(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    """Returns one loop for all calls, since an asynchronous client stays tied to the loop it first ran in."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
