"""Says in which module, and on which line of source code, the present operator runs."""

import inspect
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from purestep.core.checks.scalar_losses import TermTracer
from purestep.core.functional import Caller
from purestep.core.recomputation import call_recomputed

# These folders and files lie between the model's code and an operator, and say nothing about the model.
_SKIPPED_PATHS = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parent}/",
    inspect.getfile(Caller),
    inspect.getfile(call_recomputed),
    inspect.getfile(TermTracer),
)


class CallSite(NamedTuple):
    """Where an operator runs.

    Attributes:
        module: the innermost `nn.Module`, such as "decoder.layers.0 (Layer)".
        line: the innermost line outside of torch, such as "decoder.py:81".
        backward: whether it runs in the backward pass. The other two are then its forward operator's.
    """

    module: str | None
    line: str | None
    backward: bool


class CallSiteFinder:
    """A reader of the call stack. Unlike hooks, it also sees a module's methods other than `forward`.

    Args:
        outermost: the frame at which to stop reading.
    """

    def __init__(self, outermost: FrameType | None) -> None:
        self._outermost = outermost
        self._module_names: dict[nn.Module, str] = {}
        self._forward_sites: dict[int, CallSite] = {}  # by the sequence number of an autograd node
        self._next_node = torch._C._autograd._get_sequence_nr()

    def find_current(self) -> CallSite:
        """Returns the present operator's site. Call it for every operator, so it sees each autograd node."""
        node = torch._C._current_autograd_node()
        module, line = self._read_stack()
        site = CallSite(module, line, backward=node is not None)
        if node is not None:
            forward_site = self._forward_sites.get(node._sequence_nr(), site)
            site = CallSite(module or forward_site.module, line or forward_site.line, backward=True)
        # Autograd has made an operator's node by the time that the operator runs.
        new_nodes = range(self._next_node, torch._C._autograd._get_sequence_nr())
        self._forward_sites.update(dict.fromkeys(new_nodes, site))
        self._next_node = max(new_nodes.start, new_nodes.stop)
        return site

    def _read_stack(self) -> tuple[str | None, str | None]:
        """Returns the innermost module and the innermost line of the model's code."""
        modules, line = [], None
        frame = inspect.currentframe()
        while frame and frame is not self._outermost and frame.f_code.co_name != "_engine_run_backward":
            code = frame.f_code
            if line is None and not code.co_filename.startswith(_SKIPPED_PATHS):
                line = f"{Path(code.co_filename).name}:{frame.f_lineno}"
            if code.co_varnames[:1] == ("self",):
                instance = frame.f_locals.get("self")
                if isinstance(instance, nn.Module):
                    modules.append(instance)
            frame = frame.f_back
        return self._name_innermost(modules), line

    def _name_innermost(self, modules: list[nn.Module]) -> str | None:
        """Returns the name of the first of the running modules, as the outermost one knows it."""
        for module in reversed(modules):
            root = module.model if isinstance(module, Caller) else module
            if root not in self._module_names:
                self._module_names = {part: name for name, part in root.named_modules()} | self._module_names
        for module in modules:
            if not isinstance(module, Caller):
                return f"{self._module_names[module] or 'the model'} ({type(module).__name__})"
        return None
