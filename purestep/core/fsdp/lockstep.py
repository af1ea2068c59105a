"""Makes the processes agree on each exchange before it starts.

A collective pairs calls by their order alone. So under plain FSDP2, processes that call different layers get
each other's weights without an error, and one that has finished leaves the others waiting. Here each process
first says what it wishes for. One that has nothing to gather, since its texts have ended or its chunks have
run out, hands its pieces to those that do. Any other wish must be everybody's.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import optree
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from purestep.core.fsdp.owners import as_bytes
from purestep.core.fsdp.pieces import get_piece, is_split
from purestep.core.lazy_tensors import make_lazy
from purestep.core.trees import Tree, map_tensors
from purestep.utils.errors import UserError, require
from purestep.utils.hashing import hash_text

_MOVED_ON = (
    "The pieces of this tensor lie on processes that have moved on. Read it while the callback runs, or keep "
    "its clone()."
)


def start_gather(output: Tensor, piece: Tensor, group: Any) -> list[Any]:
    """Starts to fill `output` [N · M] with each process's `piece` [M], and returns the `group`'s works."""
    if dist.get_backend(group) != "gloo":
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch has renamed it.
        return [gather(output, piece, group, async_op=True)]
    # gloo's own gather goes through another buffer of the whole size, and takes twice as long.
    slices = output.view(dist.get_world_size(group), -1).unbind()
    slices[dist.get_rank(group)].copy_(piece)
    return [dist.broadcast(part, rank, group, async_op=True) for rank, part in enumerate(slices)]


def gather_into(output: Tensor, piece: Tensor, group: Any) -> None:
    """Calls `start_gather` for the `output`, the `piece` and the `group`, and waits."""
    for work in start_gather(output, piece, group):
        work.wait()


class _Wish(NamedTuple):
    """What a process wants to do next.

    Attributes:
        place: for a gather, where its weights stand in the model.
        leaves: for a gather, the indices of those among the tensors that are being served.
        purpose: for anything else, a phrase such as "add up the gradient of layers.3".
    """

    place: int = 0
    leaves: tuple[int, ...] = ()
    purpose: str = ""


class _Served(NamedTuple):
    """The split `tensors` of a `serve` block, and the index of each by the address of its piece."""

    tensors: list[Any]
    indices: dict[int, int]


class Lockstep:
    """The agreement among the processes of a `mesh`, which is a `DeviceMesh` of all of them.

    The wishes go through torch's default group, on the host, so a GPU never waits for them.
    """

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        self._blocks: list[_Served] = []

    @contextmanager
    def serve(self, tree: Tree) -> Iterator[None]:
        """Gives a block in which each process may gather the split tensors of a `tree`, as often as it likes.

        Every process must enter it, and none leaves before all have come to its end. A collective inside it
        must follow a call of `meet`.
        """
        self.meet("go on to other weights")
        tensors = [leaf for leaf in optree.tree_leaves(tree) if is_split(leaf)]
        self._blocks.append(_Served(tensors, {_locate(x): index for index, x in enumerate(tensors)}))
        try:
            yield
            self.meet("finish its pass")
        finally:
            self._blocks.pop()

    def is_serving(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether the innermost `serve` block has all these split `tensors`."""
        return bool(self._blocks) and all(_locate(tensor) in self._blocks[-1].indices for tensor in tensors)

    def meet(self, purpose: str) -> None:
        """Serves the other processes until all have come here, and raises unless they have this `purpose`."""
        if self._blocks:
            self._wait_for_turn(_Wish(purpose=purpose))

    def wait_to_gather(self, place: int, tensors: Sequence[Tensor]) -> None:
        """Serves the others until all will gather these `tensors`. The caller must then do so, at once.

        Args:
            place: where the tensors stand in the model. Earlier ones go first, so that processes which have
                drifted apart come to want the same again.
            tensors: split ones. Their padded pieces are gathered side by side, as bytes.
        """
        require(self.is_serving(tensors), _MOVED_ON)
        self._wait_for_turn(_Wish(place, tuple(self._blocks[-1].indices[_locate(x)] for x in tensors)))

    def gather(self, tensor: Tensor) -> Tensor:
        """Returns a whole copy of a split `tensor` that is being served. The others needn't make the call."""
        self.wait_to_gather(-1, [tensor])
        whole_bytes = self._gather_bytes([tensor])[: tensor.numel() * tensor.dtype.itemsize]
        return whole_bytes.view(tensor.dtype).view(tensor.shape)

    def to_lazy(self, tree: Tree) -> Tree:
        """Returns the `tree` with lazy tensors that `gather` the split ones, until this block ends."""
        block = self._blocks[-1]

        def read(tensor: Tensor) -> Tensor:
            # A later step's weights lie in the same memory, and would be taken for these.
            require(any(block is open_block for open_block in self._blocks), _MOVED_ON)
            return self.gather(tensor)

        def convert(tensor: Tensor) -> Tensor:
            if not is_split(tensor):
                return tensor
            lazy = make_lazy(partial(read, tensor), tensor.shape, tensor.dtype, tensor.device)
            lazy.expires = True
            return lazy

        return map_tensors(convert, tree)

    def _wait_for_turn(self, wish: _Wish) -> None:
        while not self._is_everybodys(wish):
            wishes: list[Any] = [None] * self.mesh.size()
            dist.all_gather_object(wishes, wish)
            gathers = [other for other in wishes if other.leaves]
            if not gathers:
                raise UserError(_describe_disagreement(wishes))
            if min(gathers).leaves == wish.leaves:
                return
            self._gather_bytes([self._blocks[-1].tensors[index] for index in min(gathers).leaves])

    def _is_everybodys(self, wish: _Wish) -> bool:
        digest = int(hash_text(repr(wish))[:15], 16)
        extremes = torch.tensor([digest, -digest], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        highest, negated_lowest = extremes.tolist()
        return highest == -negated_lowest

    def _gather_bytes(self, tensors: Sequence[Any]) -> Tensor:
        """Gathers as FSDP2 does: each process gives its pieces, padded to the size of rank 0's."""
        padded = []
        for tensor in tensors:
            piece = as_bytes(get_piece(tensor))
            rows = math.ceil(tensor.shape[0] / self.mesh.size())
            size = rows * math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
            padded.append(piece if len(piece) == size else F.pad(piece, (0, size - len(piece))))
        sent = torch.cat(padded)
        received = sent.new_empty(len(sent) * self.mesh.size())
        gather_into(received, sent, self.mesh.get_group())
        return received


def _locate(tensor: Tensor) -> int:
    return get_piece(tensor).data_ptr()


def _describe_disagreement(wishes: list[_Wish]) -> str:
    rank = next(rank for rank, wish in enumerate(wishes) if wish != wishes[0])
    return (
        f"The processes have called different layers: process 0 is about to {wishes[0].purpose}, and process "
        f"{rank} to {wishes[rank].purpose}. With fsdp, every shard must call the trained units in the same "
        "order. Name only those that it does in Stage.fsdp_units (for fit, fsdp_units). The other layers "
        "may then be called in any way."
    )
