"""Every kind of file gives the same regions, and one whose layout is in doubt is refused."""

import numpy as np
import pytest

from purestep import UserError
from purestep.data.images.bottom_up_tsv import index_tsv
from purestep.data.images.regions import read_regions
from tests import formats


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


def test_every_file_of_regions_gives_the_same_arrays(tmp_path):
    regions = formats.random_regions(7)
    formats.write_tsv(tmp_path / "all.tsv", [6, 7, 8])
    formats.write_json(tmp_path / "7.json", formats.encode_regions(regions))
    np.savez(tmp_path / "7.npz", **regions)
    for location in (
        index_tsv(tmp_path / "all.tsv", tmp_path)["7"][0],
        tmp_path / "7.json",
        tmp_path / "7.npz",
    ):
        features, boxes, _ = read_regions(str(location))
        assert np.array_equal(features, regions["features"])
        np.testing.assert_allclose(boxes, regions["boxes"] / 48, rtol=1e-6)


def test_a_tsv_is_indexed_once_and_a_cut_one_is_named(tmp_path, monkeypatch):
    formats.write_tsv(tmp_path / "all.tsv", [1, 2])
    rows = index_tsv(tmp_path / "all.tsv", tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr("purestep.data.images.bottom_up_tsv._scan_lines")
        assert index_tsv(tmp_path / "all.tsv", tmp_path) == rows
    whole = (tmp_path / "all.tsv").read_bytes()
    for lost in (7, 34, 66):
        (tmp_path / "all.tsv").write_bytes(whole[:-lost])
        with pytest.raises(UserError, match="line 2"):
            index_tsv(tmp_path / "all.tsv", tmp_path)


def test_a_tsv_with_white_space_around_its_lines_and_a_damaged_index(tmp_path):
    file = tmp_path / "all.tsv"
    formats.write_tsv(file, [1, 2])
    plain = index_tsv(file, tmp_path / "first")
    expected = read_regions(plain["2"][0]).features
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n\n "))
    spaced = index_tsv(file, tmp_path / "cache")
    assert spaced["2"][1] == plain["2"][1]
    assert np.array_equal(read_regions(spaced["2"][0]).features, expected)
    (index,) = tmp_path.glob("cache/indexes/*/*")
    index.write_text("{")
    assert index_tsv(file, tmp_path / "cache") == spaced
