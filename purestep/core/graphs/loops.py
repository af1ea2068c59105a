"""Replays the body of a loop as a CUDA graph that lasts as long as the loop."""

from collections.abc import Callable

import torch

from purestep.core.graphs.graphed import Graphed
from purestep.core.keys import key
from purestep.core.trees import Tree


class LoopGraphs:
    """A maker of CUDA graphs for loops. Each loop gets a new graph, so no memory is held between loops.

    Once a body can't be captured, a warning gives the reason, and later loops don't try again.

    Args:
        subject: what that warning calls the loops, such as "Decoding".
        is_on: if False, every body runs eagerly.
    """

    def __init__(self, subject: str, is_on: bool) -> None:
        self._subject = subject
        self._is_on = is_on

    def wrap(self, body: Callable[[Tree], Tree], device: torch.device) -> Callable[[Tree], Tree]:
        """Returns a function that gives the bits of `body`, from a graph where that is possible.

        Args:
            body: a function of a tree of tensors, which must have the same shapes in each call. It may read
                other tensors, if they keep their addresses while the result is in use. It may write to them
                too, if a second run on the same inputs changes nothing more. It must draw no random numbers.
            device: where the body computes. Anywhere but on a GPU, it runs eagerly.
        """
        if not self._is_on or device.type != "cuda":
            return body
        graphed = Graphed(lambda weights, inputs: body(inputs), self._subject)
        rng = key(0)

        def replay(inputs: Tree) -> Tree:
            result = graphed(rng, device, (), inputs)
            self._is_on = not graphed.has_failed
            return result

        return replay
