"""Finds the first operator at which two recordings of one step part."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch

from purestep.core.keys import key, seeded_with_python_and_numpy
from purestep.replay.tracing.recorder import Operator, record

NO_OPERATOR = (
    "No operator differed in traced calls. The cause is rare, lies outside of torch's operators, in compiled "
    "code or a CUDA graph, or is a read of uninitialised memory, as from torch.empty."
)
_RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial", "exponential", "dropout", "poisson")


@dataclass(frozen=True)
class Culprit:
    """`kind` says what differs.

    "outputs": the operator gave other outputs on equal inputs.
    "inputs": it read something that differs, and that no earlier operator had made.
    "sequence": the other recording runs another operator here.
    """

    kind: str
    operator: str
    module: str | None
    line: str | None
    backward: bool
    text: str


def unrepeatable_operator(function: Callable[[], object], repeats: int = 3) -> Culprit | None:
    """Records several calls, each with other global RNGs. None if they agree."""
    device = torch.device("cuda") if torch.cuda.is_initialized() else None
    first = None
    for seed in range(repeats):
        with seeded_with_python_and_numpy(key(seed), device):
            _, operators = record(function)
        if first is not None and (culprit := first_difference(first, operators)):
            return culprit
        first = operators
    return None


def first_difference(ours: Sequence[Operator], theirs: Sequence[Operator]) -> Culprit | None:
    pairs = list(takewhile(lambda pair: pair[0].name == pair[1].name, zip(ours, theirs, strict=False)))
    suspects: dict[str, Operator] = {}  # by an extra result that differs, and may never be read
    for index, (one, other) in enumerate(pairs):
        if one.outputs != other.outputs:
            if one.inputs == other.inputs:
                return _convicted(one)
            maker = next((suspects[each] for each in one.inputs if each in suspects), None)
            return _convicted(maker) if maker else _misled(one, ours[index - 1] if index else None)
        if one.inputs == other.inputs:
            suspects |= dict.fromkeys(set(one.extras) - set(other.extras), one)

    rests = ours[len(pairs) :], theirs[len(pairs) :]
    # Another version of torch may take other operators to the same values, and differ only later.
    outputs = {call: each.outputs for call, each in _calls(rests[1])}
    for call, each in _calls(rests[0]):
        if outputs.get(call, each.outputs) != each.outputs:
            return _convicted(each)
    if not any(rests):
        return None
    one_side, other_side = (_described(rest[0]) if rest else "no more" for rest in rests)
    text = f"The operators themselves differ: one side runs {one_side}, and the other {other_side}."
    return _culprit("sequence", (rests[0] or rests[1])[0], text)


def _calls(operators: Sequence[Operator]) -> Iterator[tuple[object, Operator]]:
    """Each under its name and inputs. Equal calls are numbered, since random ones differ by right."""
    counts: Counter[object] = Counter()
    for each in operators:
        counts[call := (each.name, *each.inputs)] += 1
        yield (call, counts[call]), each


def _convicted(operator: Operator) -> Culprit:
    text = f"The first operator whose outputs differ on equal inputs is {_described(operator)}."
    if any(word in operator.name for word in _RANDOM):
        text += " It draws random numbers, so check how its generator is seeded."
    return _culprit("outputs", operator, text)


def _misled(operator: Operator, previous: Operator | None) -> Culprit:
    text = (
        f"The first operator whose outputs differ is {_described(operator)}. One of its inputs differs, "
        "though no earlier operator's output did: look for a value from Python or NumPy, or one kept "
        "between calls."
    )
    if previous and previous.module != operator.module:
        text += f" The operator before it is {_described(previous)}."
    return _culprit("inputs", operator, text)


def _culprit(kind: str, operator: Operator, text: str) -> Culprit:
    return Culprit(kind, operator.name, operator.module, operator.line, operator.backward, text)


def _described(operator: Operator) -> str:
    if operator.backward:
        where = "in the backward pass" + (f" of {operator.module}" if operator.module else "")
    else:
        where = f"in {operator.module}" if operator.module else "outside of any module"
    return f"{operator.name} {where}" + (f", at {operator.line}" if operator.line else "")
