"""Replays a function of tensors as CUDA graphs, one for each layout of its arguments, with the same bits.

A graph reads and writes fixed addresses. So the inputs are copied into buffers before each replay, and the
results are copied out afterwards. Only the weights are read where they lie, for as long as they stay there.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from purestep.core.digests import digest_leaves
from purestep.core.foreach_kernels import copy_all_
from purestep.core.graphs.capture import NO_ROOM, Capturer, Uncapturable
from purestep.core.keys import fold_in, host_generator_states, seed_all_generators, seeded
from purestep.core.tensor_bytes import count_spanned_elements
from purestep.core.trees import Tree
from purestep.core.vmap_support import is_transformed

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
    def from_tensor(tensor: Tensor) -> "_Layout":
        # Sums of integers are exact in any order, so their alignment doesn't matter.
        period = _ALIGNMENT_BYTES // tensor.itemsize if tensor.is_floating_point() else 1
        offset = int(tensor.storage_offset()) % period
        return _Layout(tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.device)

    def allocate(self) -> Tensor:
        """Returns an uninitialised tensor of this layout."""
        if not self.offset:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        size = self.offset + count_spanned_elements(self.shape, self.strides)
        memory = torch.empty(size, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides, self.offset)


class _Graph(NamedTuple):
    """One captured graph, with the buffers that it reads and writes."""

    replay: Callable[[], object]
    copied: list[int]  # the indices of the arguments' leaves that go into `inputs`
    inputs: list[Tensor]
    outputs: list[Tensor]
    output_layouts: list[_Layout]
    output_structure: optree.PyTreeSpec

    def run(self, leaves: list[Any]) -> Tree:
        """Replays the graph on the `leaves` of the arguments, and returns a copy of its result."""
        _copy_memory_(self.inputs, [leaves[index] for index in self.copied])
        self.replay()
        results = [layout.allocate() for layout in self.output_layouts]
        _copy_memory_(results, self.outputs)
        return self.output_structure.unflatten(results)


class Graphed:
    """A function that runs as CUDA graphs where those give the same bits, and otherwise eagerly.

    Each graph's first replay is compared with the eager result. If it differs, or the function can't be
    captured, a warning gives the reason once, and the function runs eagerly from then on.

    Args:
        function: `function(weights, inputs)` returns a tree of tensors, and changes neither argument.
        subject: what the warning calls the function.

    Attributes:
        has_failed: whether the function has fallen back to running eagerly.
    """

    def __init__(self, function: Callable[[Tree, Tree], Tree], subject: str = "The step") -> None:
        self._function = function
        self._subject = subject
        self.has_failed = False
        self._is_full = False  # whether a call has found MAX_GRAPHS graphs, and none that fits
        self._moving: set[int] = set()  # the indices of the weights that haven't kept their address
        self._in_place: dict[int, Tensor] = {}  # the other weights, which this keeps alive for the graphs
        self._graphs: dict[Hashable, _Graph] = {}
        # The graphs share these buffers and one memory pool, so another graph costs almost no memory.
        self._buffers: dict[Hashable, Tensor] = {}
        self._capturer: Capturer | None = None

    def __call__(self, rng: Tensor, device: torch.device, weights: Tree, inputs: Tree) -> Tree:
        """Returns `function(weights, inputs)`. The caller may overwrite every tensor in the result.

        Args:
            rng: the key that seeds the global generators.
            device: the device of all tensors.
            weights: tensors that usually keep their addresses from call to call, and then aren't copied.
            inputs: tensors that are copied for each call, and plain values.
        """
        if not (self.has_failed or is_transformed()):  # Under vmap and the like, tensors have no address.
            try:
                return self._run_as_graph(rng, device, weights, inputs)
            except Uncapturable as error:
                reason = str(error)
            except torch.OutOfMemoryError:
                reason = NO_ROOM
            log.warning(f"{self._subject} runs without CUDA graphs, because {reason}.")
            self.has_failed = True
            self._release_graphs()
        return self._run_eagerly(rng, device, weights, inputs)

    def _run_eagerly(self, rng: Tensor, device: torch.device, weights: Tree, inputs: Tree) -> Tree:
        with seed_all_generators(rng, device):
            return self._function(weights, inputs)

    def _run_as_graph(self, rng: Tensor, device: torch.device, weights: Tree, inputs: Tree) -> Tree:
        """Replays the graph that fits the arguments, after capturing it if there is none yet."""
        if device.type != "cuda":
            raise Uncapturable(f"the state is on the device {device}")
        leaves, structure = optree.tree_flatten((weights, inputs))  # type: ignore[arg-type,var-annotated]
        signature = (structure, _read_settings(device), *(_describe_leaf(leaf, device) for leaf in leaves))
        moved = self._find_moved_weights(leaves[: structure.child(0).num_leaves])
        if moved:
            # The caller may still need what lies at the old addresses, so those can't be overwritten.
            self._moving |= moved
            self._release_graphs()
        graph = self._graphs.get(signature)
        if graph:
            with seeded(rng, device):
                return graph.run(leaves)
        if self._capturer and not self._is_full:
            self._capturer.require_room()
        if len(self._graphs) < MAX_GRAPHS:
            self._graphs[signature], result = self._capture_and_check(rng, device, leaves, structure)
            return result
        if not self._is_full:
            self._is_full = True
            log.warning(
                f"The batches come in more than {MAX_GRAPHS} shapes, so some run without CUDA graphs. "
                "Pad them to fewer lengths, which Stage.pad_to_multiple does for the built-in tasks."
            )
        return self._run_eagerly(rng, device, weights, inputs)

    def _find_moved_weights(self, weights: list[Tensor]) -> set[int]:
        """Returns the indices of the weights that no longer lie where the graphs read them."""
        return {
            index
            for index, alias in self._in_place.items()
            if index >= len(weights) or weights[index].data_ptr() != alias.data_ptr()
        }

    def _capture_and_check(
        self, rng: Tensor, device: torch.device, leaves: list[Any], structure: optree.PyTreeSpec
    ) -> tuple[_Graph, Tree]:
        """Returns a new graph and the result of its first replay, which must have the eager result's bits."""
        with seed_all_generators(rng, device):
            states_before = host_generator_states()
            result = self._function(*structure.unflatten(leaves))
            if host_generator_states() != states_before:
                raise Uncapturable("it draws random numbers on the CPU, which a graph would repeat")
        expected = digest_leaves(result)
        outputs, output_structure = optree.tree_flatten(result)
        layouts = [_Layout.from_tensor(output) for output in outputs]
        del result, outputs  # Otherwise they would add to the peak memory of the capture.

        # A seed that got frozen into the graph must fail the comparison, so this is another.
        with seeded(fold_in(rng, "capture"), device):
            graph = self._capture(device, leaves, structure, layouts, output_structure)
        with seeded(rng, device):
            result = graph.run(leaves)
        differing = [name for name, digest in digest_leaves(result).items() if digest != expected[name]]
        if differing:
            reason = f"a graph gave other bits than the eager step in {differing[0]}"
            if not torch.are_deterministic_algorithms_enabled():
                reason += ". It may need torch.use_deterministic_algorithms(True)"
            raise Uncapturable(reason)
        return graph, result

    def _capture(
        self,
        device: torch.device,
        leaves: list[Any],
        structure: optree.PyTreeSpec,
        output_layouts: list[_Layout],
        output_structure: optree.PyTreeSpec,
    ) -> _Graph:
        """Returns a graph of the function for arguments like the `leaves`."""
        if self._capturer is None:
            self._capturer = Capturer(device)
        weight_indices = range(structure.child(0).num_leaves)
        self._in_place = {i: leaves[i].detach() for i in weight_indices if i not in self._moving}
        copied = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and i not in self._in_place]
        static_leaves = list(leaves)
        for index in copied:
            static_leaves[index] = self._get_buffer("input", index, _Layout.from_tensor(leaves[index]))
        inputs = [static_leaves[index] for index in copied]
        arguments = structure.unflatten(static_leaves)
        _copy_memory_(inputs, [leaves[index] for index in copied])
        self._capturer.warm_up(lambda: self._function(*arguments))

        # The results leave the pool within the graph, so that the graphs can be replayed in any order.
        outputs = [self._get_buffer("output", index, layout) for index, layout in enumerate(output_layouts)]
        torch._foreach_zero_(outputs)  # Memory that the eager result has left mustn't pass for a replay's.
        replay = self._capturer.capture(
            lambda: copy_all_(outputs, optree.tree_leaves(self._function(*arguments)))
        )
        return _Graph(replay, copied, inputs, outputs, output_layouts, output_structure)

    def _get_buffer(self, role: str, index: int, layout: _Layout) -> Tensor:
        if (role, index, layout) not in self._buffers:
            self._buffers[role, index, layout] = layout.allocate()
        return self._buffers[role, index, layout]

    def _release_graphs(self) -> None:
        self._in_place = {}
        self._graphs = {}
        self._buffers = {}
        self._capturer = None  # A pool goes with its last graph, so the next graph needs a new capturer.


def _describe_leaf(leaf: object, device: torch.device) -> Hashable:
    """Returns what must be equal in a leaf for two calls to share a graph. A plain value is frozen in."""
    if isinstance(leaf, Tensor):
        if leaf.device != device or leaf.layout != torch.strided:
            raise Uncapturable(f"the batch holds a tensor that isn't a dense one on {device}")
        return _Layout.from_tensor(leaf)
    if type(leaf) not in (bool, int, float, str):
        raise Uncapturable(f"the batch holds a {type(leaf).__name__}, whose contents a graph can't follow")
    return repr(leaf)


def _read_settings(device: torch.device) -> Hashable:
    """Returns torch's global settings that decide which kernels a graph holds."""
    autocast_dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    return autocast_dtype, torch.are_deterministic_algorithms_enabled()


def _copy_memory_(targets: list[Tensor], values: list[Tensor]) -> None:
    """Copies between tensors of equal layout, also where they are expanded or have gaps."""

    def view_memory(tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        return tensor.as_strided((count_spanned_elements(tensor.shape, tensor.stride()),), (1,))

    with torch.no_grad():
        copy_all_([view_memory(target) for target in targets], [view_memory(value) for value in values])
