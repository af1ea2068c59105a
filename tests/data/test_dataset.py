import pytest

from purestep import UserError
from purestep.data import kinds
from purestep.data.dataset import Data
from tests.support import write_csv_data


def test_a_larger_subset_contains_splits_smaller_one(tmp_path):
    folder = write_csv_data(tmp_path / "data")

    def names(*limits):
        splits = Data(max_images=limits).load(kinds.CAPTIONS, folder, tmp_path)
        return {name: list(split.names) for name, split in splits.items()}

    whole, larger, smaller = names(None, None, None), names(6, 99, None), names(3, 2, 0)
    assert [len(splits["train"]) for splits in (whole, larger, smaller)] == [10, 6, 3]
    assert set(smaller["train"]) < set(larger["train"]) != set(whole["train"][:6])
    assert (larger["val"], len(smaller["val"]), "test" in smaller) == (whole["val"], 2, False)
    with pytest.raises(UserError, match="three sizes"):
        Data(max_images=500)


def test_the_repr_stays_as_runs_have_stored_it():
    assert repr(Data("photos", 0.2, join="a.csv:id")) == (
        "Data(image_dir='photos', held_out=0.2, split_seed=0, max_missing=0.01, skip_broken=False, "
        "shuffle_images=False, scenes=(8000, 500, 500), max_images=(None, None, None), files=(), "
        "format=None, encoding=None, sheet=None, columns=None, split_names=None, split_by='image', "
        "label_separator=None, labels_per_image=None, label_case=None, decimal_mark=None, image_path=None, "
        "join='a.csv:id', image_bits=None)"
    )
