"""Calls reward functions as TRL does, and checks what they return."""

import asyncio
import copy
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
from PIL import Image, ImageOps

from purestep.core.keys import fold_in, key, seeded_with_python_and_numpy
from purestep.core.lengths import Steps
from purestep.core.trees import Tree
from purestep.data.images.decoding import FULL_SIZE
from purestep.data.packed import Split
from purestep.scoring.reward import Frequencies
from purestep.tasks.interface import Evaluation, Record, Scores, Setup
from purestep.utils.errors import UserError, require, some
from purestep.utils.private import hide_text
from purestep.utils.reprs import strip_addresses
from purestep.utils.words import UNICODE

Reward = Callable[..., Any]
_OF_THE_COMPLETION = ("prompts", "completions", "completion_ids", "finished")
_OF_THE_CALL = ("trainer_state", "log_extra", "log_metric", "cider_frequencies")
_IMAGES = ("image", "images")


class Completion(NamedTuple):
    """`example` has a "name", a "prompt" of turns or text, its "columns", and its images' "pixels"."""

    example: Record
    text: str
    tokens: list[int]
    finished: bool


@dataclass(frozen=True)
class Rewards:
    """Functions by their names, each with its weight. `constants` go to those that name them."""

    functions: Mapping[str, Reward]
    weights: Sequence[float]
    constants: Mapping[str, object]
    total_steps: int

    @staticmethod
    def of(
        functions: Sequence[Reward], weights: Sequence[float], setup: Setup, train: Callable[[], Split]
    ) -> "Rewards":
        """`train` is read only if it must be, since the data of an evaluation may have no such split."""
        named: dict[str, Reward] = {}
        for function in functions:
            own = getattr(function, "func", function)
            name = getattr(function, "__name__", getattr(own, "__name__", type(own).__name__))
            named[f"{name}_{len(named) + 1}" if name in named else name] = function
        wanted = any("cider_frequencies" in _parameters(function) for function in functions)
        constants: dict[str, object] = {}
        if wanted:
            constants["cider_frequencies"] = cider_frequencies(setup, train)
        stage = setup.stage
        epoch = stage.task.examples(setup) if "epoch" in str(stage.steps) else None
        steps = Steps.of(stage.steps, stage.batch_size, epoch, stage.max_steps)
        return Rewards(named, weights or [1.0] * len(named), constants, int(steps))

    def formula(self) -> str:
        """Such as "cider_d + 0.5 regex_match(pattern='red')". Only equal formulas' values can be compared."""
        terms = []
        for (name, function), weight in zip(self.functions.items(), self.weights, strict=True):
            bound = ", ".join(f"{own}={x!r}" for own, x in sorted(getattr(function, "keywords", {}).items()))
            if not getattr(getattr(function, "func", function), "__module__", "").startswith("purestep."):
                bound = hide_text(bound)  # It may be a service's key.
            terms.append(f"{weight:g} " * (weight != 1) + name + f"({bound})" * bool(bound))
        return strip_addresses(" + ".join(terms))

    def example(
        self,
        split_name: str,
        split: Split,
        index: int,
        prompt: list[Record] | str,
        references: list[str],
        columns: Record,
        mirrored: bool = False,
    ) -> Record:
        """What a batch holds for the functions of the image at `index`. It checks that they can be called."""
        taken = columns.keys() & {*_OF_THE_COMPLETION, *_OF_THE_CALL, "references"}
        reserved = sorted(taken.difference(split.used_columns))
        require(not reserved, f"Rename the data's column {some(reserved)}: rewards have such an argument.")
        columns = {**columns, "references": references}
        example: Record = {"name": f"{split_name}/{split.names[index]}", "prompt": prompt, "columns": columns}
        for name, function in self.functions.items():
            parameters = _parameters(function)
            lacking = [
                own
                for own, has_default in parameters.items()
                if not (
                    has_default or own in columns or own in (*_OF_THE_COMPLETION, *_OF_THE_CALL, *_IMAGES)
                )
            ]
            require(
                not lacking,
                f"The reward {name} needs {some(lacking)}, which is neither bound in gin nor a column of the "
                f"data. The columns are: {', '.join(columns)}.",
            )
            for column in parameters.keys() & split.unclear_columns.keys():
                raise UserError(
                    f"The reward {name} takes the column {column!r}, in which "
                    f"{split.unclear_columns[column]!r} could be more than one number, or text. Give "
                    "--decimal_mark=point (1,234.5) or --decimal_mark=comma (1.234,5), or "
                    "--decimal_mark=none for text (Data.decimal_mark)."
                )
            if "pixels" not in example and parameters.keys() & set(_IMAGES):
                images = [split.images.open(image, FULL_SIZE) for image in split.image_indices(index)]
                example["pixels"] = [np.asarray(ImageOps.mirror(x) if mirrored else x) for x in images]
        return example

    def __call__(self, completions: Sequence[Completion], step: int) -> list[Record]:
        """For each: its "text", its "reward", each function's under "rewards", and what those have logged.

        The reward is the weighted sum of those that aren't None, and None if all are.
        """
        records: list[Record] = [{"text": each.text, "reward": None, "rewards": {}} for each in completions]

        def log_extra(column: str, values: Sequence[object]) -> None:
            for record, value in zip(records, values, strict=False):
                is_plain = value is None or isinstance(value, str | int | float)
                record.setdefault("logged", {})[column] = value if is_plain else str(value)

        for (name, function), weight in zip(self.functions.items(), self.weights, strict=True):
            try:
                values = self._called(function, completions, step, log_extra)
            except Exception as error:
                culprits = self._culprits(function, completions, step)
                cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
                raise UserError(f"The reward {name} failed on {culprits}. {cause}") from error
            for record, value in zip(records, _checked(name, values, completions), strict=True):
                record["rewards"][name] = value
                if value is not None:
                    record["reward"] = (record["reward"] or 0.0) + weight * value
        return records

    def _called(
        self, function: Reward, completions: Sequence[Completion], step: int, log_extra: Callable[..., None]
    ) -> Any:
        # Copies, since a function may change what it is given.
        examples: list[Record] = [copy.deepcopy(each.example | {"pixels": None}) for each in completions]
        arguments = {
            name: [each["columns"][name] for each in examples] for name in examples[0]["columns"]
        } | {
            "prompts": [each["prompt"] for each in examples],
            "completions": [_like_its_prompt(each) for each in completions],
            "completion_ids": [list(each.tokens) for each in completions],
            "finished": [each.finished for each in completions],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.total_steps),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [float(value)] * len(completions)),
        }
        named = _parameters(function)
        if named.keys() & set(_IMAGES):
            images = [list(map(Image.fromarray, each.example["pixels"])) for each in completions]
            on_request = {"image": [next(iter(x), None) for x in images], "images": images, **self.constants}
        else:
            on_request = dict(self.constants)
        takes_all = any(x.kind is x.VAR_KEYWORD for x in inspect.signature(function).parameters.values())
        given = {name: x for name, x in arguments.items() if takes_all or name in named}
        given |= {name: x for name, x in on_request.items() if name in named}
        bound = getattr(function, "keywords", {})
        values = function(**{name: x for name, x in given.items() if name not in bound})
        if inspect.isawaitable(values):
            return asyncio.run_coroutine_threadsafe(_awaited(values), _event_loop()).result()
        return values

    def _culprits(self, function: Reward, completions: Sequence[Completion], step: int) -> str:
        """The first example on which the function also fails alone, or else all of them."""
        for _, members in groupby(completions, lambda each: id(each.example)):
            group = list(members)
            try:
                self._called(function, group, step, lambda name, values: None)
            except Exception:
                return f"{group[0].example['name']}, with the texts {some([repr(x.text) for x in group], 8)}"
        return _names(completions)


def _like_its_prompt(completion: Completion) -> list[Record] | str:
    if isinstance(completion.example["prompt"], str):
        return completion.text
    return [{"role": "assistant", "content": completion.text}]


def _parameters(function: Reward) -> dict[str, bool]:
    """Those with a name of their own, and whether each has a default."""
    parameters = inspect.signature(function).parameters.values()
    return {
        x.name: x.default is not x.empty
        for x in parameters
        if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
    }


def _names(completions: Sequence[Completion]) -> str:
    return some(list(dict.fromkeys(each.example["name"] for each in completions)))


def _checked(name: str, values: Any, completions: Sequence[Completion]) -> list[float | None]:
    values = values.tolist() if hasattr(values, "tolist") else values
    is_list = isinstance(values, list | tuple)
    require(
        is_list and len(values) == len(completions),
        f"The reward {name} must return a list of {len(completions)} numbers, one for each completion of "
        f"{_names(completions)}. It returned {f'{len(values)} of them' if is_list else f'{values!r:.80}'}.",
    )
    numbers = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for number, each in zip(numbers, completions, strict=True):
        require(
            number is None
            or (isinstance(number, Real) and abs(float(number)) <= np.finfo(np.float32).max.item()),
            f"The reward {name} returned {number!r:.80} for the text {each.text!r} of "
            f"{each.example['name']}. Return a finite number, or None where the reward doesn't apply.",
        )
    return [None if number is None else float(number) for number in numbers]


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since an asynchronous client stays tied to the loop that it first ran in."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def with_reward_scores(
    evaluation: Evaluation, rewards: Rewards, completion: Callable[[int, Record], Completion]
) -> Evaluation:
    """Adds the rewards of the predictions to the scores. `completion` takes an index and its record."""

    def records(indices: range, outputs: Tree) -> list[Record]:
        own = evaluation.records(indices, outputs)
        # A reward that follows a schedule counts as at its end, so that checkpoints can be compared.
        with seeded_with_python_and_numpy(fold_in(key(0), "rewards", indices.start)):
            rewarded = rewards(list(map(completion, indices, own)), rewards.total_steps)
        return [record | {"_rewarded": each} for record, each in zip(own, rewarded, strict=True)]

    def score(records: list[Record]) -> Scores:
        weights = dict(zip(rewards.functions, rewards.weights, strict=True))
        return _mean_rewards([record["_rewarded"] for record in records], weights) | evaluation.score(records)

    def example_scores(records: list[Record]) -> tuple[str, list[float]]:
        each = (record["_rewarded"]["reward"] for record in records)
        return f"the reward {rewards.formula()}", [math.nan if reward is None else reward for reward in each]

    usual = evaluation.example_scores
    return replace(
        evaluation, records=records, score=score, example_scores=example_scores, usual_scores=usual
    )


def _mean_rewards(rewarded: Sequence[Record], weights: dict[str, float]) -> Scores:
    """Returns the mean reward, and each function's.

    A None counts as the lowest value that its function has given, and at most as 0. Leaving it out would let
    a checkpoint gain by failing to get a reward. A function that gives only None has no mean.
    """
    scores = {}
    for name in weights:
        values = [record["rewards"][name] for record in rewarded]
        known = [value for value in values if value is not None]
        # With a negative weight, the worst value is the highest.
        worst = min(0.0, *known) if weights[name] >= 0 and known else max([0.0, *known])
        scores[name] = (
            math.fsum([*known, *[worst] * (len(values) - len(known))]) / len(values) if known else math.nan
        )
    terms = [weights[name] * score for name, score in scores.items() if not math.isnan(score)]
    return {"reward": math.fsum(terms) if terms else math.nan} | {
        f"reward/{x}": score for x, score in scores.items()
    }


def cider_frequencies(setup: Setup, train: Callable[[], Split]) -> Frequencies:
    """On the CPU. Each image is one document, of its captions or of the answers to its questions."""

    def texts(items: list[Any]) -> list[str]:
        each = (item["answers"] if isinstance(item, dict) else [item] for item in items)
        return [UNICODE.compared(text) for own in each for text in own] or [""]

    def count() -> bytes:
        split = train()
        documents = (texts(split.items(index)) for index in range(len(split)))
        return safetensors.torch.save(Frequencies.of(documents)._asdict())

    return Frequencies(**safetensors.torch.load(setup.assets.get("cider_frequencies.safetensors", count)))
