"""A seeded property test of checkpoints: every run generates the same cases."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from purestep.store import checkpoint_format
from purestep.testing import assert_trees_equal

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@st.composite
def tensors(draw):
    dtype = draw(
        st.sampled_from(
            [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8]
        )
    )
    shape = torch.Size(draw(st.lists(st.integers(0, 3), max_size=3)))
    raw = draw(st.binary(min_size=shape.numel() * dtype.itemsize, max_size=shape.numel() * dtype.itemsize))
    flat = torch.tensor(list(raw), dtype=torch.uint8).view(dtype) if raw else torch.empty(0, dtype=dtype)
    return flat.reshape(shape).permute(draw(st.permutations(range(len(shape)))))


@settings(seeded, max_examples=20)
@given(st.dictionaries(st.from_regex(r"params/[a-z0-9é._]{1,8}", fullmatch=True), tensors(), max_size=5))
def test_a_checkpoint_gives_back_every_bit(tmp_path_factory, leaves):
    leaves, folder = leaves | {"step": torch.tensor(1)}, tmp_path_factory.mktemp("checkpoint") / "1"
    checkpoint_format.write_checkpoint(folder, leaves, checkpoint_format.Manifest(1))
    assert_trees_equal(checkpoint_format.read_checkpoint(folder)[0], leaves)
