"""Says in which module, and on which line, the present operator runs."""

import inspect
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from purestep.core import functional, recomputation
from purestep.core.checks import scalar_losses
from purestep.core.functional import Caller

# A line in these says nothing about the model.
_PLUMBING = (
    *(f"{Path(file).parent}/" for file in (torch.__file__, __file__)),
    functional.__file__,
    recomputation.__file__,
    scalar_losses.__file__,
)


class Place(NamedTuple):
    module: str | None  # such as "decoder.layers.0 (Layer)"
    line: str | None  # the innermost outside of torch, such as "decoder.py:81"
    backward: bool  # If so, the other two are those of the forward operator.


class Places:
    """Reads the call stack. Unlike hooks, that also sees a module's methods other than `forward`."""

    def __init__(self, outermost: FrameType | None) -> None:
        self._outermost = outermost
        self._names: dict[nn.Module, str] = {}
        self._origins: dict[int, Place] = {}  # by the sequence number of an autograd node
        self._next_node = torch._C._autograd._get_sequence_nr()

    def now(self) -> Place:
        """Call it for every operator, so that it sees each autograd node that is made."""
        node, (module, line) = torch._C._current_autograd_node(), self._from_stack()
        place = Place(module, line, node is not None)
        if node is not None:
            origin = self._origins.get(node._sequence_nr(), place)
            place = Place(module or origin.module, line or origin.line, True)
        # Autograd has made an operator's node by the time that the operator runs.
        made = range(self._next_node, torch._C._autograd._get_sequence_nr())
        self._origins.update(dict.fromkeys(made, place))
        self._next_node = max(made.start, made.stop)
        return place

    def _from_stack(self) -> tuple[str | None, str | None]:
        modules, line, frame = [], None, inspect.currentframe()
        while frame and frame is not self._outermost and frame.f_code.co_name != "_engine_run_backward":
            code = frame.f_code
            if line is None and not code.co_filename.startswith(_PLUMBING):
                line = f"{Path(code.co_filename).name}:{frame.f_lineno}"
            if code.co_varnames[:1] == ("self",) and isinstance(own := frame.f_locals.get("self"), nn.Module):
                modules.append(own)
            frame = frame.f_back
        for module in reversed(modules):
            root = module.model if isinstance(module, Caller) else module
            if root not in self._names:
                self._names = {part: name for name, part in root.named_modules()} | self._names
        inner = next((module for module in modules if not isinstance(module, Caller)), None)
        return (
            None if inner is None else f"{self._names[inner] or 'the model'} ({type(inner).__name__})",
            line,
        )
