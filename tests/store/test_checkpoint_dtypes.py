import torch

from purestep.store.checkpoint_format import Manifest, read_checkpoint, write_checkpoint
from purestep.testing import assert_trees_equal


def test_any_dtype_and_shape_survives_a_checkpoint(tmp_path):
    dtypes = (torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool, torch.complex64)
    leaves = {
        f"a.b/{dtype}/{shape}": (torch.randn(shape) * 9).to(dtype)
        for dtype in dtypes
        for shape in ((), (0, 2), (3, 2))
    }
    leaves["transposed"] = torch.randn(3, 4).T
    write_checkpoint(tmp_path / "1", leaves, Manifest(1))
    assert_trees_equal(read_checkpoint(tmp_path / "1")[0], leaves)
