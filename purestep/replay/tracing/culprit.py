"""Finds the first operator at which two recordings of one step part."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from purestep.core.keys import key, seed_all_generators
from purestep.replay.tracing.operators import Operator, record_operators

NO_OPERATOR = (
    "No operator differed in traced calls. The cause is rare, lies outside of torch's operators, in compiled "
    "code or a CUDA graph, or is a read of uninitialised memory, as from torch.empty."
)
_RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial", "exponential", "dropout", "poisson")


@dataclass(frozen=True)
class Culprit:
    """The operator at which two recordings part.

    Attributes:
        kind: "outputs" if the operator gave other outputs on equal inputs. "inputs" if it read something that
            differs, and that no earlier operator had made. "sequence" if the other recording runs another
            operator here.
        operator: its name, such as "aten.mm.default".
        module: the innermost `nn.Module` that runs it.
        line: the innermost line outside of torch, such as "decoder.py:81".
        backward: whether it runs in the backward pass.
        text: all of that in words, with a hint at the cause.
    """

    kind: str
    operator: str
    module: str | None
    line: str | None
    backward: bool
    text: str


def find_unrepeatable_operator(function: Callable[[], object], repeats: int = 3) -> Culprit | None:
    """Returns the first operator that differs between calls of a function, or None if all calls agree.

    Args:
        function: what to call. Each call finds the global generators in another state.
        repeats: how many calls to compare.

    Example:
        >>> import torch
        >>> from purestep.replay.tracing.culprit import find_unrepeatable_operator
        >>> find_unrepeatable_operator(lambda: torch.ones(3) + torch.rand(3)).operator
        'aten.rand.default'
    """
    device = torch.device("cuda") if torch.cuda.is_initialized() else None
    previous = None
    for seed in range(repeats):
        with seed_all_generators(key(seed), device):
            _, operators = record_operators(function)
        if previous is not None:
            culprit = find_first_difference(previous, operators)
            if culprit:
                return culprit
        previous = operators
    return None


def find_first_difference(ours: Sequence[Operator], theirs: Sequence[Operator]) -> Culprit | None:
    """Returns the operator at which the recordings `ours` and `theirs` part, or None if they agree."""
    # An extra result that differs may be a workspace. Its operator is to blame only once another reads it.
    makers_of_extras: dict[str, Operator] = {}
    common_length = 0
    for our_call, their_call in zip(ours, theirs, strict=False):
        if our_call.name != their_call.name:
            break
        has_same_inputs = our_call.inputs == their_call.inputs
        if our_call.outputs != their_call.outputs:
            if has_same_inputs:
                return _blame_outputs(our_call)
            for checksum in our_call.inputs:
                if checksum in makers_of_extras:
                    return _blame_outputs(makers_of_extras[checksum])
            return _blame_inputs(our_call, previous=ours[common_length - 1] if common_length else None)
        if has_same_inputs:
            makers_of_extras |= dict.fromkeys(set(our_call.extras) - set(their_call.extras), our_call)
        common_length += 1
    return _compare_other_sequences(ours[common_length:], theirs[common_length:])


def _compare_other_sequences(ours: Sequence[Operator], theirs: Sequence[Operator]) -> Culprit | None:
    """Compares what is left of two recordings from where they run different operators."""
    if not ours and not theirs:
        return None
    # Another version of torch may take other operators to the same values, and differ only later.
    their_calls = _index_by_call(theirs)
    for call, operator in _index_by_call(ours).items():
        if call in their_calls and their_calls[call].outputs != operator.outputs:
            return _blame_outputs(operator)
    our_next = _describe(ours[0]) if ours else "no more"
    their_next = _describe(theirs[0]) if theirs else "no more"
    text = f"The operators themselves differ: one side runs {our_next}, and the other {their_next}."
    return _make_culprit("sequence", ours[0] if ours else theirs[0], text)


def _index_by_call(operators: Sequence[Operator]) -> dict[object, Operator]:
    """Returns the operators by name and inputs. Equal calls are numbered: random ones differ by right."""
    counts: Counter[object] = Counter()
    operators_by_call: dict[object, Operator] = {}
    for operator in operators:
        call = (operator.name, *operator.inputs)
        counts[call] += 1
        operators_by_call[call, counts[call]] = operator
    return operators_by_call


def _blame_outputs(operator: Operator) -> Culprit:
    text = f"The first operator whose outputs differ on equal inputs is {_describe(operator)}."
    if any(word in operator.name for word in _RANDOM):
        text += " It draws random numbers, so check how its generator is seeded."
    return _make_culprit("outputs", operator, text)


def _blame_inputs(operator: Operator, previous: Operator | None) -> Culprit:
    text = (
        f"The first operator whose outputs differ is {_describe(operator)}. One of its inputs differs, "
        "though no earlier operator's output did: look for a value from Python or NumPy, or one kept "
        "between calls."
    )
    if previous and previous.module != operator.module:
        text += f" The operator before it is {_describe(previous)}."
    return _make_culprit("inputs", operator, text)


def _make_culprit(kind: str, operator: Operator, text: str) -> Culprit:
    return Culprit(kind, operator.name, operator.module, operator.line, operator.backward, text)


def _describe(operator: Operator) -> str:
    if operator.backward:
        place = f"in the backward pass of {operator.module}" if operator.module else "in the backward pass"
    else:
        place = f"in {operator.module}" if operator.module else "outside of any module"
    if operator.line:
        place += f", at {operator.line}"
    return f"{operator.name} {place}"
