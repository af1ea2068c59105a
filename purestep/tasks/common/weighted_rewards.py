"""A stage's reward functions with their weights: what they are told of an example, and their sum."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import ImageOps

from purestep.data.images.decoding import FULL_SIZE
from purestep.data.packed_split import Split
from purestep.tasks.common.reward_calls import (
    IMAGE_ARGUMENTS,
    SUPPLIED_ARGUMENTS,
    CallContext,
    Completion,
    Reward,
    call_reward,
    named_parameters,
)
from purestep.tasks.common.text_rewards import load_cider_frequencies
from purestep.tasks.interface import Record, Setup
from purestep.utils.errors import UserError, join_some, require
from purestep.utils.reprs import hide_text, strip_addresses


@dataclass(frozen=True)
class Rewards:
    """A weighted sum of reward functions. Call it with completions to reward them.

    Attributes:
        functions: the functions, by the names under which they are logged.
        weights: the weight of each function.
        constants: arguments that go only to the functions which name them.
        total_steps: the stage's length.
    """

    functions: Mapping[str, Reward]
    weights: Sequence[float]
    constants: Mapping[str, object]
    total_steps: int

    @staticmethod
    def from_functions(
        functions: Sequence[Reward], weights: Sequence[float], setup: Setup, read_train: Callable[[], Split]
    ) -> "Rewards":
        """Names the functions, and builds the constants that they ask for.

        Args:
            functions: the reward functions. If a name repeats, the later function's gets a number.
            weights: one for each function, or none to give each the weight 1.
            setup: what the driver gives the task.
            read_train: returns the train split. It is called only if it must be, since the data of an
                evaluation may have no such split.
        """
        by_name: dict[str, Reward] = {}
        for function in functions:
            name = _name_function(function)
            if name in by_name:
                name = f"{name}_{len(by_name) + 1}"
            by_name[name] = function
        constants: dict[str, object] = {}
        if any("cider_frequencies" in named_parameters(function) for function in functions):
            constants["cider_frequencies"] = load_cider_frequencies(setup, read_train)
        total_steps = 1
        with suppress(UserError):  # A length in epochs can't be counted on data that is only for scoring.
            total_steps = int(setup.count_steps())
        return Rewards(by_name, weights or [1.0] * len(by_name), constants, total_steps)

    def formula(self) -> str:
        """Returns the sum as text, such as "cider_d + 0.5 regex_match(pattern='red')".

        Two runs' rewards can be compared only if their formulas are equal.
        """
        terms = []
        for (name, function), weight in zip(self.functions.items(), self.weights, strict=True):
            keywords = sorted(getattr(function, "keywords", {}).items())
            arguments = ", ".join(f"{keyword}={value!r}" for keyword, value in keywords)
            if not getattr(_unwrap_partial(function), "__module__", "").startswith("purestep."):
                arguments = hide_text(arguments)  # They may hold a service's key.
            term = f"{name}({arguments})" if arguments else name
            terms.append(term if weight == 1 else f"{weight:g} {term}")
        return strip_addresses(" + ".join(terms))

    def describe_example(
        self,
        split_name: str,
        split: Split,
        index: int,
        prompt: list[Record] | str,
        references: list[str],
        columns: Record,
        mirrored: bool = False,
    ) -> Record:
        """Returns what the functions are told of an example, and checks that this is enough to call them.

        Args:
            split_name: such as "train".
            split: the split of that name.
            index: the example's entry in the split.
            prompt: a conversation's turns, or a plain text.
            references: the texts that the model should write.
            columns: the example's values in the data's columns.
            mirrored: whether training has mirrored the example's images.

        Returns:
            The example's "name", "prompt" and "columns". If a function takes images, "pixels" has them as
            uint8 [height, width, 3].
        """
        clashing = columns.keys() & {*SUPPLIED_ARGUMENTS, "references"}
        reserved = sorted(clashing.difference(split.used_columns))
        require(
            not reserved, f"Rename the data's column {join_some(reserved)}: rewards have such an argument."
        )
        columns = {**columns, "references": references}
        example: Record = {"name": f"{split_name}/{split.names[index]}", "prompt": prompt, "columns": columns}
        for name, function in self.functions.items():
            parameters = named_parameters(function)
            _require_arguments(name, parameters, columns, split)
            if "pixels" not in example and parameters.keys() & IMAGE_ARGUMENTS:
                images = [split.images.open(image, FULL_SIZE) for image in split.image_indices(index)]
                if mirrored:
                    images = [ImageOps.mirror(image) for image in images]
                example["pixels"] = [np.asarray(image) for image in images]
        return example

    def __call__(self, completions: Sequence[Completion], step: int) -> list[Record]:
        """Calls every function on the `completions` of this `step`.

        Returns:
            For each completion: its "text", each function's value under "rewards", and what the functions
            have "logged", if anything. Its "reward" is the weighted sum of the values that aren't None, and
            None if all are.
        """
        records: list[Record] = [
            {"text": completion.text, "reward": None, "rewards": {}} for completion in completions
        ]

        def log_extra(column: str, values: Sequence[object]) -> None:
            for record, value in zip(records, values, strict=False):
                is_plain = value is None or isinstance(value, str | int | float)
                record.setdefault("logged", {})[column] = value if is_plain else str(value)

        context = CallContext(step, self.total_steps, self.constants, log_extra)
        for (name, function), weight in zip(self.functions.items(), self.weights, strict=True):
            values = call_reward(name, function, completions, context)
            for record, value in zip(records, values, strict=True):
                record["rewards"][name] = value
                if value is not None:
                    record["reward"] = (record["reward"] or 0.0) + weight * value
        return records


def _unwrap_partial(function: Reward) -> Reward:
    return getattr(function, "func", function)


def _name_function(function: Reward) -> str:
    """Returns the name of a function, of a partial's function, or else of a callable object's class."""
    inner = _unwrap_partial(function)
    return getattr(function, "__name__", getattr(inner, "__name__", type(inner).__name__))


def _require_arguments(name: str, parameters: dict[str, bool], columns: Record, split: Split) -> None:
    """Refuses a reward function that takes a column which the data lacks, or which can't be read."""
    available = {*columns, *SUPPLIED_ARGUMENTS, *IMAGE_ARGUMENTS}
    lacking = [
        parameter
        for parameter, has_default in parameters.items()
        if not has_default and parameter not in available
    ]
    require(
        not lacking,
        f"The reward {name} needs {join_some(lacking)}, which is neither bound in gin nor a column of the "
        f"data. The columns are: {', '.join(columns)}.",
    )
    for column in parameters:
        if column in split.unclear_columns:
            raise UserError(
                f"The reward {name} takes the column {column!r}, in which "
                f"{split.unclear_columns[column]!r} could be more than one number, or text. Give "
                "--decimal_mark=point (1,234.5) or --decimal_mark=comma (1.234,5), or "
                "--decimal_mark=none for text (Data.decimal_mark)."
            )
