"""A batch is split along its examples, or refused if it does not show them."""

from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

import purestep as ps
from purestep.core.batch_splitting import split_batch
from purestep.testing import assert_trees_equal

X = torch.arange(12.0).view(4, 3) / 10


@dataclass(frozen=True)
class Example:
    x: torch.Tensor
    names: list


@pytest.mark.parametrize("container", [dict, UserDict, BatchEncoding, lambda items: Example(**items)])
@pytest.mark.parametrize("column", [list, tuple, np.array, lambda names: [[name, "too"] for name in names]])
def test_whatever_has_an_item_for_each_example_is_cut_with_the_tensors(container, column):
    shards = split_batch(container({"x": X, "names": column(list("abcd"))}), range(2), 2)
    expected = [
        container({"x": X[:2], "names": column(["a", "b"])}),
        container({"x": X[2:], "names": column(["c", "d"])}),
    ]
    assert list(map(type, shards)) == list(map(type, expected))
    assert_trees_equal(shards, expected)


def test_lists_of_columns_and_constants_are_not_taken_for_examples():
    batch = {"pair": [X, -X], "classes": ["a", "b", "c"], "mean": np.ones(3), "texts": [tuple("pqrs")] * 3}
    expected = batch | {"pair": [X[2:], -X[2:]], "texts": [("r", "s")] * 3}
    assert_trees_equal(split_batch(batch, range(1, 2), 2), [expected])


def test_a_list_of_images_beside_their_captions_is_not_cut_by_channel():
    with pytest.raises(ps.UserError, match="Sharded"):
        split_batch({"images": [torch.ones(3, 2, 2)] * 4, "captions": list("abcd")}, range(2), 2)


def test_a_ragged_list_of_tensors_has_one_for_each_example():
    boxes = [torch.ones(count, 4) for count in (1, 2, 4, 3)]
    assert_trees_equal(split_batch((X, boxes), range(1, 2), 2), [(X[2:], boxes[2:])])


@pytest.mark.parametrize("odd", [SimpleNamespace(y=X), [tuple("abcd")] * 4, [X] * 4, torch.ones(3)])
def test_a_batch_that_cannot_be_cut_for_certain_is_refused(odd):
    with pytest.raises(ps.UserError, match="Sharded"):
        split_batch({"x": X, "odd": odd}, range(2), 2)
