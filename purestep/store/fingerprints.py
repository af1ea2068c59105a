"""Makes and compares fingerprints, by which a replay tells whether a step gives the same bits.

A step's fingerprint is one line of `fingerprints.jsonl`. It has the step's examples, checksums of its batch
and of the state that it starts from, and the exact bits of its loss and its gradient's norm.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from purestep.core.fsdp.norms import compute_whole_norms
from purestep.core.fsdp.pieces import count_rows, get_piece, is_split
from purestep.core.losses import Mean
from purestep.core.state import TrainState
from purestep.core.step import SAMPLES, Metrics
from purestep.core.tensor_bytes import raw_bytes
from purestep.core.trees import Params, Tree, unpack_node
from purestep.store.logs import Line
from purestep.utils.hashing import crc32
from purestep.utils.reprs import strip_addresses

_RESULTS = ("loss", "grad_norm")
_REWARD = "reward/"
# This metric depends on the weights and the sampled tokens, and not on their rewards.
_ENTROPY = "entropy"
_STATE_KEYS = ("state", "params")  # A CPU's checksum has the first key, and a GPU's the second.
_BLOCK_BYTES = 4096
_FEWEST_BLOCKS = 4  # A smaller leaf goes into the CRC as it is.
_SMALL_LEAF_BYTES = 1 << 20

# By the address and the size of a small leaf, views of its whole blocks and of its other bytes.
LeafViews = dict[tuple[int, int], tuple[np.ndarray | None, np.ndarray]]


class ShardFingerprint(NamedTuple):
    """What identifies one shard of a batch.

    Attributes:
        examples: the indices of its examples, if the batch has them under "example".
        checksum: the `batch_checksum` of its values.
    """

    examples: list[int]
    checksum: str


def shard_fingerprint(shard: Tree) -> ShardFingerprint:
    """Returns the examples and the checksum of one `shard` of a batch."""
    examples = shard["example"].tolist() if isinstance(shard, dict) and "example" in shard else []
    return ShardFingerprint(examples, batch_checksum(shard))


def batch_checksum(batch: Tree) -> str:
    """Returns a CRC-32 of every value in a batch, as 8 hexadecimal digits."""
    checksum = 0
    for content in _list_contents(batch):
        checksum = crc32(content, checksum)
    return f"{checksum:08x}"


def _list_contents(batch: Tree) -> Iterator[bytes | memoryview]:
    for leaf in optree.tree_leaves(batch):
        if isinstance(leaf, Tensor):
            yield repr(tuple(leaf.shape)).encode()
            yield raw_bytes(leaf).data
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            yield repr(leaf.shape).encode() + leaf.tobytes()
        elif node := unpack_node(leaf):  # such as a `BatchEncoding`
            yield from _list_contents(node.children)
        elif isinstance(leaf, str):
            yield ascii(leaf).encode()
        else:
            yield strip_addresses(ascii(leaf)).encode()


def state_checksum(state: TrainState, views: LeafViews | None = None) -> Line:
    """Returns a fingerprint's entry for the state that its step starts from.

    Args:
        state: the state. If it has split tensors, every process must make the call, and gets the checksum of
            the whole. Its frozen weights are left out. On a GPU only its params count, and the entry
            holds a tensor until it is read, so that the host needn't wait.
        views: a cache for calls in a row. For a small model, making the views takes longer than the checksum.
    """
    if state.device().type != "cpu":
        return {"params": _norms(state.params)}
    if views is None:
        views = {}
    earlier_views = dict(views)
    views.clear()
    changing: Any = state.replace(frozen={})
    leaves = optree.tree_leaves(changing)
    of_split = _sum_blocks_of_pieces([leaf for leaf in leaves if is_split(leaf)])
    checksum = 0
    for leaf in leaves:
        if is_split(leaf):
            checksum = crc32(next(of_split).data, checksum)
            continue
        size = leaf.nbytes
        is_small = size <= _SMALL_LEAF_BYTES and leaf.is_contiguous()
        place = leaf.data_ptr(), size
        if is_small and place in earlier_views:
            blocks, rest = earlier_views[place]
        else:
            blocks, rest = _split_into_blocks(raw_bytes(leaf))
        if is_small:
            views[place] = blocks, rest
        if blocks is not None:
            # Adding is several times faster than a CRC, and integer sums are the same in any order. torch
            # adds on all threads, and NumPy takes less time to start.
            sums = np.add.reduce(blocks, 1) if is_small else torch.from_numpy(blocks).sum(1).numpy()
            checksum = crc32(sums.data, checksum)
        checksum = crc32(rest.data, checksum)
    return {"state": f"{checksum:08x}"}


def _split_into_blocks(bits: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Returns views of uint8 [N]: its whole blocks as int64 [blocks, 512], if worthwhile, and the rest."""
    if bits.nbytes < _FEWEST_BLOCKS * _BLOCK_BYTES:
        return None, bits
    end = bits.nbytes - bits.nbytes % _BLOCK_BYTES
    return bits[:end].view(np.int64).reshape(-1, _BLOCK_BYTES // 8), bits[end:]


def _sum_blocks_of_pieces(leaves: list[Any]) -> Iterator[np.ndarray]:
    """Yields for each split leaf the bytes that its checksum is of: its blocks' sums, and then its rest.

    Each process adds up its own words. A piece begins at a whole word, but may share a block with the next.
    """
    words_in_block = _BLOCK_BYTES // 8
    summaries, sizes = [], []
    for leaf in leaves:
        size = leaf.numel() * leaf.dtype.itemsize
        blocks = size // _BLOCK_BYTES if size >= _FEWEST_BLOCKS * _BLOCK_BYTES else 0
        sizes.append(size - blocks * (_BLOCK_BYTES - 8))
        summary = np.zeros(math.ceil(sizes[-1] / 8), np.int64)
        piece = raw_bytes(get_piece(leaf))
        mesh = leaf.device_mesh
        start = sum(count_rows(len(leaf), mesh.size())[: mesh.get_local_rank()]) * (size // len(leaf))
        in_blocks = min(len(piece), max(0, blocks * _BLOCK_BYTES - start))
        if in_blocks:
            words = piece[:in_blocks].view(np.int64)
            first_block, words_before = divmod(start // 8, words_in_block)
            starts = np.arange(-words_before, len(words), words_in_block).clip(min=0)
            summary[first_block : first_block + len(starts)] = np.add.reduceat(words, starts)
        place = 8 * blocks + max(0, start - blocks * _BLOCK_BYTES)
        summary.view(np.uint8)[place : place + len(piece) - in_blocks] = piece[in_blocks:]
        summaries.append(summary)
    flat = torch.from_numpy(np.concatenate(summaries))
    torch.distributed.all_reduce(flat)
    for summary, size in zip(flat.split([len(summary) for summary in summaries]), sizes, strict=True):
        yield summary.numpy().view(np.uint8)[:size]


def _norms(tensors: Params) -> Tensor:
    """Returns the L1 norms as float64 [N], which is precise enough to show one element's last bit."""
    return torch.stack(compute_whole_norms(tensors, order=1, dtype=torch.float64))


def _as_text(checksum: Tensor | str) -> str:
    """Returns a state's checksum as a fingerprint has it."""
    if isinstance(checksum, str):
        return checksum
    # A restored state may list its params in another order, so the norms are sorted.
    return f"{crc32(np.sort(checksum.cpu().numpy()).data):08x}"


def state_entry(line: Mapping[str, Any]) -> Line:
    """Returns the state's checksum as text, from a `line` that is a fingerprint or a `state_checksum`."""
    return {key: _as_text(line[key]) for key in _STATE_KEYS if key in line}


def states_differ(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Returns whether `first` and `second` have state checksums of the same kind, and those differ."""
    common_keys = (key for key in _STATE_KEYS if key in first and key in second)
    return any(_as_text(first[key]) != _as_text(second[key]) for key in common_keys)


def has_same_state(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Returns whether the fingerprints `first` and `second` have state checksums, and those are equal."""
    return any(key in first and first[key] == second.get(key) for key in _STATE_KEYS)


def make_fingerprint(
    stage: str, step: int, shards: Sequence[ShardFingerprint], metrics: Metrics, state: Mapping[str, Any] = {}
) -> Line:
    """Returns a step's fingerprint.

    Args:
        stage: the stage's name.
        step: the number of steps taken, with this one.
        shards: the fingerprints of the shards of all processes, in order.
        metrics: what the step has returned.
        state: the `state_checksum` of the state that the step started from, if one was taken.
    """
    names = list(_RESULTS)
    rewards = sorted(name for name in metrics if name.startswith(_REWARD))
    if rewards and SAMPLES in metrics:
        names += [*rewards, _ENTROPY]
    line: Line = {
        "stage": stage,
        "step": step,
        "examples": [example for shard in shards for example in shard.examples],
        "batch": "".join(shard.checksum for shard in shards),
        **{key: _as_text(checksum) for key, checksum in state.items()},
    }
    for name in names:
        if name in metrics:
            result: Any = metrics[name]
            line[name] = float(result.value() if isinstance(result, Mean) else result).hex()
    return line


def compare_fingerprints(first: Mapping[str, Any], second: Mapping[str, Any]) -> tuple[str, str] | None:
    """Compares the fingerprints `first` and `second`, apart from their states' checksums.

    Returns:
        What differs, which is "data", "reward" or "computation", and a description. None if nothing does.

    Example:
        >>> batch = [shard_fingerprint({"example": torch.tensor([4, 7])})]
        >>> first = make_fingerprint("xe", 1, batch, {"loss": torch.tensor(0.5)})
        >>> second = make_fingerprint("xe", 1, batch, {"loss": torch.tensor(0.25)})
        >>> compare_fingerprints(first, second)
        ('computation', 'on the same batch, loss is 0.5 against 0.25')
    """
    if first["examples"] != second["examples"]:
        return "data", "the batch holds other examples"
    # The checksums of batches that were cut into other numbers of shards say nothing about their content.
    if first["batch"] != second["batch"] and len(first["batch"]) == len(second["batch"]):
        return "data", "the batch has the same examples with other content"
    has_same_samples = _ENTROPY in first and first[_ENTROPY] == second.get(_ENTROPY)
    if has_same_samples and (rewards := _find_other_rewards(first, second)):
        means = " and ".join(repr(float.fromhex(line[rewards[0]])) for line in (first, second))
        function = rewards[0].removeprefix(_REWARD)
        return "reward", f"{function} isn't repeatable: it gave the same texts the means {means}"
    for name in _RESULTS:
        if first.get(name) != second.get(name):
            values = (float.fromhex(line.get(name, "nan")) for line in (first, second))
            return "computation", f"on the same batch, {name} is {' against '.join(map(repr, values))}"
    return None


def results_of(line: Mapping[str, Any]) -> dict[str, float]:
    """Returns the loss and the gradient's norm in a fingerprint's `line`, as far as its step gives them."""
    return {name: float.fromhex(line[name]) for name in _RESULTS if name in line}


def has_other_rewards_alone(first: Mapping[str, Any], second: Mapping[str, Any], tolerance: float) -> bool:
    """Returns whether two steps have sampled the same texts, and rewarded them otherwise.

    Args:
        first: one step's fingerprint.
        second: the other's.
        tolerance: the fraction by which rounding may make the entropies of the same texts differ.
    """
    if _ENTROPY not in first or _ENTROPY not in second:
        return False
    entropies = float.fromhex(first[_ENTROPY]), float.fromhex(second[_ENTROPY])
    return math.isclose(*entropies, rel_tol=tolerance) and bool(_find_other_rewards(first, second))


def _find_other_rewards(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Returns the sorted names of the rewards that both fingerprints have, with different means."""
    common = first.keys() & second.keys()
    return sorted(name for name in common if name.startswith(_REWARD) and first[name] != second[name])
