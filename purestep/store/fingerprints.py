"""A step's fingerprint: its examples, checksums of its batch and state, and the bits of two results."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from purestep.core.losses import Mean
from purestep.core.state import TrainState
from purestep.core.step import SAMPLES, Metrics
from purestep.core.trees import Tree, raw_bytes, unpacked
from purestep.utils.errors import UserError
from purestep.utils.reprs import strip_addresses

Line = dict[str, Any]
_RESULTS = ("loss", "grad_norm")
_REWARD = "reward/"
# It depends on the weights and the sampled tokens, and not on their rewards.
_SAMPLING = "entropy"
_STATES = ("state", "params")
_BLOCK_BYTES, _SMALL_BYTES = 4096, 1 << 20


class ShardFingerprint(NamedTuple):
    """What identifies one shard of a batch."""

    examples: list[int]
    checksum: str


def shard_fingerprint(shard: Tree) -> ShardFingerprint:
    examples = shard["example"].tolist() if isinstance(shard, dict) and "example" in shard else []
    return ShardFingerprint(examples, batch_checksum(shard))


def batch_checksum(batch: Tree) -> str:
    """Returns a CRC-32 of every value in a batch, as 8 hexadecimal digits."""
    checksum = 0
    for content in _contents(batch):
        checksum = zlib.crc32(content, checksum)
    return f"{checksum:08x}"


def _contents(batch: Tree) -> Iterator[bytes | memoryview]:
    for leaf in optree.tree_leaves(batch):
        if isinstance(leaf, Tensor):
            yield repr(tuple(leaf.shape)).encode()
            yield raw_bytes(leaf).data
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            yield repr(leaf.shape).encode() + leaf.tobytes()
        elif node := unpacked(leaf):  # such as a `BatchEncoding`
            yield from _contents(node.children)
        elif isinstance(leaf, str):
            yield ascii(leaf).encode()
        else:
            yield strip_addresses(ascii(leaf)).encode()


# By the address of a small leaf, views of its whole blocks and of its other bytes.
Views = dict[tuple[int, int], tuple[np.ndarray | None, np.ndarray]]


def state_checksum(state: TrainState, views: Views | None = None) -> Line:
    """The entry of a fingerprint for the state that its step starts from. The frozen weights are left out.

    On a GPU it covers the params alone, and is a tensor until it is read, so that the host needn't wait.
    `views` is a cache for calls in a row. For a small model, making them takes longer than the checksum.
    """
    if state.device().type != "cpu":
        return {"params": _norms(list(state.params.values()))}
    changing: Any = state.replace(frozen={})
    checksum, views = 0, {} if views is None else views
    earlier = dict(views)
    views.clear()
    for leaf in optree.tree_leaves(changing):
        place = leaf.data_ptr(), leaf.nbytes
        is_small = place[1] <= _SMALL_BYTES and leaf.is_contiguous()
        blocks, rest = (earlier.get(place) if is_small else None) or _split_into_blocks(raw_bytes(leaf))
        if is_small:
            views[place] = blocks, rest
        if blocks is not None:
            # Adding is several times faster than a CRC, and integer sums are the same in any order. torch
            # adds on all threads, and NumPy takes less time to start.
            sums = np.add.reduce(blocks, 1) if is_small else torch.from_numpy(blocks).sum(1).numpy()
            checksum = zlib.crc32(sums.data, checksum)
        checksum = zlib.crc32(rest.data, checksum)
    return {"state": f"{checksum:08x}"}


def _split_into_blocks(bits: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    if bits.nbytes < 4 * _BLOCK_BYTES:
        return None, bits
    end = bits.nbytes - bits.nbytes % _BLOCK_BYTES
    return bits[:end].view(np.int64).reshape(-1, _BLOCK_BYTES // 8), bits[end:]


def _norms(tensors: list[Tensor]) -> Tensor:
    """float64 [N]. That is precise enough to show a change in the last bit of one element."""
    return torch.stack(torch._foreach_norm(tensors, 1, torch.float64))


def _as_text(checksum: Tensor | str) -> str:
    """Sorted, since a restored state may list its params in another order."""
    if isinstance(checksum, str):
        return checksum
    return f"{zlib.crc32(np.sort(checksum.cpu().numpy()).data):08x}"


def states_differ(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether both have a checksum of the same kind, and those differ."""
    return any(_as_text(first[x]) != _as_text(second[x]) for x in _STATES if x in first and x in second)


def has_same_state(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return any(x in first and first[x] == second.get(x) for x in _STATES)


def fingerprint(
    stage: str, step: int, shards: Sequence[ShardFingerprint], metrics: Metrics, state: Mapping[str, Any] = {}
) -> Line:
    """`shards` are those of all processes, in order. `state` is from `state_checksum`."""
    rewards = [name for name in sorted(metrics) if name.startswith(_REWARD) and SAMPLES in metrics]
    names = [*_RESULTS, *rewards, *[_SAMPLING] * bool(rewards)]
    results: dict[str, Any] = {name: metrics[name] for name in names if name in metrics}
    return {
        "stage": stage,
        "step": step,
        "examples": [example for shard in shards for example in shard.examples],
        "batch": "".join(shard.checksum for shard in shards),
        **{name: _as_text(checksum) for name, checksum in state.items()},
        **{name: float(x.value() if isinstance(x, Mean) else x).hex() for name, x in results.items()},
    }


def compare(first: Mapping[str, Any], second: Mapping[str, Any]) -> tuple[str, str] | None:
    """Whether the "data", a "reward" or the "computation" differs, and a description. None if none does."""
    if first["examples"] != second["examples"]:
        return "data", "the batch holds other examples"
    # The checksums of batches that were cut into other numbers of shards say nothing about their content.
    if first["batch"] != second["batch"] and len(first["batch"]) == len(second["batch"]):
        return "data", "the batch has the same examples with other content"
    same_samples = _SAMPLING in first and first[_SAMPLING] == second.get(_SAMPLING)
    for name in sorted(first.keys() & second.keys()) if same_samples else ():
        if name.startswith(_REWARD) and first[name] != second[name]:
            means = " and ".join(repr(float.fromhex(line[name])) for line in (first, second))
            function = name.removeprefix(_REWARD)
            return "reward", f"{function} isn't repeatable: it gave the same texts the means {means}"
    for name in _RESULTS:
        if first.get(name) != second.get(name):
            values = (float.fromhex(line.get(name, "nan")) for line in (first, second))
            return "computation", f"on the same batch, {name} is {' against '.join(map(repr, values))}"
    return None


def results_of(line: Mapping[str, Any]) -> dict[str, float]:
    """Returns a fingerprint's loss and gradient norm, as far as its step gives them."""
    return {name: float.fromhex(line[name]) for name in _RESULTS if name in line}


def has_other_rewards_alone(first: Mapping[str, Any], second: Mapping[str, Any], tolerance: float) -> bool:
    """Returns whether both steps have sampled the same texts, up to rounding, and rewarded them otherwise."""
    if _SAMPLING not in first or _SAMPLING not in second:
        return False
    entropies = float.fromhex(first[_SAMPLING]), float.fromhex(second[_SAMPLING])
    rewards = [name for name in first.keys() & second.keys() if name.startswith(_REWARD)]
    return math.isclose(*entropies, rel_tol=tolerance) and any(first[x] != second[x] for x in rewards)


def state_entry(line: Mapping[str, Any]) -> Line:
    """Returns the checksum of a state, from `state_checksum` or from a fingerprint, as the latter has it."""
    return {name: _as_text(line[name]) for name in _STATES if name in line}


def read_lines(file: Path, stage: str, offset: int = 0) -> Iterator[Line]:
    """One stage's objects in a log, from a byte offset on. A last line that was cut off is left out."""
    if not file.exists():
        return
    with file.open("rb") as lines:
        lines.seek(offset)
        for text in lines:
            if not text.endswith(b"\n"):
                return
            try:
                line = json.loads(text)
                is_wanted = line["stage"] == stage and type(line["step"]) is int
            except (ValueError, KeyError, TypeError):
                raise UserError(
                    f"{file} is corrupt at byte {offset}: {text[:60]!r} is not a log line."
                ) from None
            offset += len(text)
            if is_wanted:
                yield line
