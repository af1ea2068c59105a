import numpy as np
import pytest

from purestep import UserError
from purestep.data.images.regions import read_regions


@pytest.mark.parametrize("shape", [(1, 14, 14, 2048), (14, 14, 8), (1, 7, 10, 64), (1, 36, 16), (1, 1, 1, 5)])
def test_a_grid_of_features_becomes_regions_row_by_row(shape, tmp_path):
    grid = np.random.default_rng(0).random(shape, np.float32)
    np.save(tmp_path / "a.npy", np.asfortranarray(grid))
    np.savez(tmp_path / "a.npz", feat=grid, image_w=3)
    cells = [grid[index] for index in np.ndindex(shape[:-1])]
    for name in ("a.npy", "a.npz"):
        np.testing.assert_array_equal(read_regions(str(tmp_path / name)).features, cells, strict=True)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1, 2048, 14, 14), "channels may come first"),
        ((8, 14, 14), "channels may come first"),
        ((64, 7, 10), "channels may come first"),
        ((1, 64, 1, 1), "channels may come first"),
        ((4, 4, 4), "channels may come first"),
        ((36, 7, 7, 64), "several grids"),
        ((0, 3, 64), "not .regions, width"),
    ],
)
def test_features_whose_axes_are_in_doubt_are_refused(shape, cause, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(shape, np.float32))
    with pytest.raises(UserError, match=rf"a\.npy: their shape is .*{cause}"):
        read_regions(str(tmp_path / "a.npy"))
