"""Names a training example exactly, and finds the examples that `Stage.leave_out` names.

Several examples may have one name, as the questions about an image do. "NAME#2" then is the third of them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

from purestep.task import Training
from purestep.task_setup import Setup
from purestep.utils.errors import join_some, require


def name_exactly(example_name: Callable[[int], str], index: int) -> str:
    """Returns the name that stands for the example at `index` alone, given the task's `example_name`.

    Example:
        >>> names = ["a.jpg", "b.jpg", "b.jpg"]
        >>> [name_exactly(names.__getitem__, index) for index in range(3)]
        ['a.jpg', 'b.jpg#0', 'b.jpg#1']
    """
    name = example_name(index)
    first = index
    while first > 0 and example_name(first - 1) == name:
        first -= 1
    is_shared = first < index
    with suppress(LookupError):  # It may be the last example.
        is_shared = is_shared or example_name(index + 1) == name
    return f"{name}#{index - first}" if is_shared else name


def leave_out_examples_(setup: Setup, training: Training) -> None:
    """Keeps the examples that the `setup`'s stage names out of the batches of its `training`, or raises."""
    find = cache(
        partial(_find_examples, [str(name) for name in setup.stage.leave_out], training.example_name)
    )
    setup.internals.left_out.find = find
    training.batch(0, 0)
    require(
        find.cache_info().currsize,
        f"Stage.leave_out doesn't work with {type(setup.stage.task).__name__}, which doesn't draw its "
        "examples with Setup.sample_examples. Remove them from the data instead.",
    )


def _find_examples(names: Sequence[str], example_name: Callable[[int], str], size: int) -> frozenset[int]:
    """Returns the indices of the examples with these names, among the first `size`."""
    wanted = {*names, *(name.rpartition("#")[0] for name in names)}
    indices_by_name = defaultdict(list)
    for index in range(size):
        name = example_name(index)
        if name in wanted:
            indices_by_name[name].append(index)
            indices_by_name[name_exactly(example_name, index)].append(index)
    unknown = [name for name in names if name not in indices_by_name]
    require(
        not unknown,
        f"Stage.leave_out: no training example is named {join_some([repr(name) for name in unknown])}. "
        f"The first one is {name_exactly(example_name, 0)!r}.",
    )
    return frozenset(index for name in names for index in indices_by_name[name])
