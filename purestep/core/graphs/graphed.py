"""Replays a function of tensors as CUDA graphs, one for each layout of its arguments, with the same bits.

A graph reads and writes fixed addresses. So the inputs are copied into buffers before each replay, and the
results are copied out afterwards. Only the weights are read where they lie, for as long as they stay there.
"""

import logging
import random
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor
from torch._C._functorch import get_interpreter_stack

from purestep.core.graphs.capture import NO_ROOM, Capturer, Uncapturable
from purestep.core.keys import fold_in, generators_of, seeded, seeded_with_python_and_numpy
from purestep.core.trees import Tree, copy_all_, leaf_digest, named_leaves, span

log = logging.getLogger("purestep")

MAX_GRAPHS = 32
_ALIGNMENT_BYTES = 64


class _Layout(NamedTuple):
    """All that a kernel knows of a tensor, apart from its values. Each part can change a result's bits."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int  # in elements, past an aligned address
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "_Layout":
        # Sums of integers are exact in any order, so their alignment doesn't matter.
        period = _ALIGNMENT_BYTES // tensor.itemsize if tensor.is_floating_point() else 1
        offset = int(tensor.storage_offset()) % period
        return _Layout(tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        if not self.offset:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        memory = torch.empty(
            self.offset + span(self.shape, self.strides), dtype=self.dtype, device=self.device
        )
        return memory.as_strided(self.shape, self.strides, self.offset)


class _Graph(NamedTuple):
    replay: Callable[[], object]
    copied: list[int]  # the indices of the leaves that go into `inputs`
    inputs: list[Tensor]
    outputs: list[Tensor]
    output_layouts: list[_Layout]
    output_structure: optree.PyTreeSpec

    def run(self, leaves: list[Any]) -> Tree:
        _copy_memory_(self.inputs, [leaves[index] for index in self.copied])
        self.replay()
        results = [layout.empty() for layout in self.output_layouts]
        _copy_memory_(results, self.outputs)
        return self.output_structure.unflatten(results)


class Graphed:
    """`function(weights, inputs)`, which returns a tree of tensors and changes neither argument.

    Each graph's first replay is compared with the eager result. If it differs, or the function can't be
    captured, a warning gives the reason once, and the function runs eagerly from then on.
    `subject` is what that warning calls it.
    """

    def __init__(self, function: Callable[[Tree, Tree], Tree], subject: str = "The step") -> None:
        self._function, self._subject = function, subject
        self.has_failed = self._is_full = False
        self._moving: set[int] = set()  # the indices of the weights that haven't kept their address
        self._in_place: dict[int, Tensor] = {}  # the others, which this keeps alive for the graphs
        self._graphs: dict[Hashable, _Graph] = {}
        # The graphs share these buffers and one memory pool, so another graph costs almost no memory.
        self._buffers: dict[Hashable, Tensor] = {}
        self._capturer: Capturer | None = None

    def __call__(self, rng: Tensor, device: torch.device, weights: Tree, inputs: Tree) -> Tree:
        """The function's result with the generators seeded by `rng`. The caller owns every tensor in it."""
        # Under vmap and the like, tensors are wrappers without an address.
        if not (self.has_failed or torch.compiler.is_compiling() or get_interpreter_stack()):
            try:
                return self._replayed(rng, device, weights, inputs)
            except Uncapturable as error:
                reason = str(error)
            except torch.OutOfMemoryError:
                reason = NO_ROOM
            log.warning(f"{self._subject} runs without CUDA graphs, because {reason}.")
            self.has_failed = True
            self._release()
        return self._eager(rng, device, weights, inputs)

    def _eager(self, rng: Tensor, device: torch.device, weights: Tree, inputs: Tree) -> Tree:
        with seeded_with_python_and_numpy(rng, device):
            return self._function(weights, inputs)

    def _replayed(self, rng: Tensor, device: torch.device, weights: Tree, inputs: Tree) -> Tree:
        if device.type != "cuda":
            raise Uncapturable(f"the state is on the device {device}")
        leaves, structure = optree.tree_flatten((weights, inputs))  # type: ignore[arg-type,var-annotated]
        signature = (structure, _torch_settings(device), *(_described(leaf, device) for leaf in leaves))
        addresses = [weight.data_ptr() for weight in leaves[: structure.child(0).num_leaves]]
        if moved := {i for i, alias in self._in_place.items() if addresses[i : i + 1] != [alias.data_ptr()]}:
            # The caller may still need what lies at the old addresses, so those can't be overwritten.
            self._moving |= moved
            self._release()
        if graph := self._graphs.get(signature):
            with seeded(rng, device):
                return graph.run(leaves)
        if self._capturer and not self._is_full:
            self._capturer.require_room()
        if len(self._graphs) < MAX_GRAPHS:
            self._graphs[signature], result = self._checked_graph(rng, device, leaves, structure)
            return result
        if not self._is_full:
            self._is_full = True
            log.warning(
                f"The batches come in more than {MAX_GRAPHS} shapes, so some run without CUDA graphs. "
                "Pad them to fewer lengths, which Stage.pad_to_multiple does for the built-in tasks."
            )
        return self._eager(rng, device, weights, inputs)

    def _checked_graph(
        self, rng: Tensor, device: torch.device, leaves: list[Any], structure: optree.PyTreeSpec
    ) -> tuple[_Graph, Tree]:
        """A new graph, and the result of its first replay."""
        with seeded_with_python_and_numpy(rng, device):
            host_rngs = _host_rng_states(device)
            result = self._function(*structure.unflatten(leaves))
            if _host_rng_states(device) != host_rngs:
                raise Uncapturable("it draws random numbers on the CPU, which a graph would repeat")
        expected, (outputs, output_structure) = _digests(result), optree.tree_flatten(result)
        layouts = [_Layout.of(output) for output in outputs]
        del result, outputs  # Or they would add to the peak memory of the capture.

        # A seed that got frozen into the graph must fail the comparison, so this is another.
        with seeded(fold_in(rng, "capture"), device):
            graph = self._captured(device, leaves, structure, layouts, output_structure)
        with seeded(rng, device):
            result = graph.run(leaves)
        if differing := [name for name, digest in _digests(result).items() if digest != expected[name]]:
            hint = ". It may need torch.use_deterministic_algorithms(True)"
            raise Uncapturable(
                f"a graph gave other bits than the eager step in {differing[0]}"
                + hint * (not torch.are_deterministic_algorithms_enabled())
            )
        return graph, result

    def _captured(
        self,
        device: torch.device,
        leaves: list[Any],
        structure: optree.PyTreeSpec,
        output_layouts: list[_Layout],
        output_structure: optree.PyTreeSpec,
    ) -> _Graph:
        capturer = self._capturer = self._capturer or Capturer(device)
        weights = range(structure.child(0).num_leaves)
        self._in_place = {index: leaves[index].detach() for index in weights if index not in self._moving}
        copied = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and i not in self._in_place]
        static = list(leaves)
        for index in copied:
            static[index] = self._buffer("input", index, _Layout.of(leaves[index]))
        inputs, arguments = [static[index] for index in copied], structure.unflatten(static)
        _copy_memory_(inputs, [leaves[index] for index in copied])
        capturer.warm_up(lambda: self._function(*arguments))

        # The results leave the pool within the graph, so that the graphs can be replayed in any order.
        outputs = [self._buffer("output", index, layout) for index, layout in enumerate(output_layouts)]
        torch._foreach_zero_(outputs)  # Memory that the eager result has left mustn't pass for a replay's.
        replay = capturer.capture(lambda: copy_all_(outputs, optree.tree_leaves(self._function(*arguments))))
        return _Graph(replay, copied, inputs, outputs, output_layouts, output_structure)

    def _buffer(self, role: str, index: int, layout: _Layout) -> Tensor:
        if (role, index, layout) not in self._buffers:
            self._buffers[role, index, layout] = layout.empty()
        return self._buffers[role, index, layout]

    def _release(self) -> None:
        """A pool goes with its last graph, so the next graph needs a new capturer."""
        self._in_place, self._graphs, self._buffers, self._capturer = {}, {}, {}, None


def _described(leaf: object, device: torch.device) -> Hashable:
    """What must be equal for two calls to share a graph. A plain value is frozen into it."""
    if isinstance(leaf, Tensor):
        if leaf.device != device or leaf.layout != torch.strided:
            raise Uncapturable(f"the batch holds a tensor that isn't a dense one on {device}")
        return _Layout.of(leaf)
    if type(leaf) not in (bool, int, float, str):
        raise Uncapturable(f"the batch holds a {type(leaf).__name__}, whose contents a graph can't follow")
    return repr(leaf)


def _torch_settings(device: torch.device) -> Hashable:
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return autocast, torch.are_deterministic_algorithms_enabled()


def _host_rng_states(device: torch.device) -> object:
    *on_host, _ = generators_of(device)
    _, numpy_key, *numpy_position = np.random.get_state()
    states = [generator.get_state().tolist() for generator in on_host]
    return states, random.getstate(), list(numpy_key), numpy_position


def _digests(tree: Tree) -> dict[str, str]:
    return {name: leaf_digest(leaf) for name, leaf in named_leaves(tree).items()}


def _copy_memory_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies between tensors of equal layout, also where they are expanded or have gaps."""

    def memory(x: Tensor) -> Tensor:
        return x if x.is_contiguous() else x.as_strided((span(x.shape, x.stride()),), (1,))

    with torch.no_grad():
        copy_all_([memory(target) for target in targets], [memory(source) for source in sources])
