"""The seed, and the order of the examples."""

from collections import Counter

import numpy as np
import pytest
import torch

import purestep as ps
from purestep.testing import assert_trees_equal
from tests.fitting.points import TRAIN, examples_of, fit, network


def test_a_new_run_takes_torchs_seed_and_a_resume_the_runs(tmp_path):
    model, orders = network(), []
    for seed in (1, 2, 3):
        torch.manual_seed(seed)
        fit(tmp_path / str(seed), model, stop_after=2)
        orders.append(str(examples_of(tmp_path / str(seed))))
    assert len(set(orders)) == 3
    with pytest.raises(ps.UserError, match=r"Experiment.seed: 1 -> 3.*manual_seed"):
        fit(tmp_path / "1", model)
    torch.seed()
    assert_trees_equal(fit(tmp_path / "1", model), fit(tmp_path / "given", model, seed=1))


def test_each_order_is_a_function_of_seed_and_step(tmp_path):
    lengths, orders = np.arange(60) * 7 % 60, {}
    for name, options in {
        "fixed": {"shuffle": False},
        "weighted": {"sample_weights": torch.tensor([0.0] * 20 + [1.0] * 20 + [9.0] * 20)},
        "similar": {"lengths": lengths.tolist()},
        "whole": {"drop_last": True},
    }.items():
        options |= {"steps": 30, "batch_size": 8}
        fit(tmp_path / name, stop_after=11, shards=2, **options)
        fit(tmp_path / name, shards=2, **options)
        fit(tmp_path / f"{name}_straight", **options)
        orders[name] = np.array(examples_of(tmp_path / name))
        assert orders[name].tolist() == examples_of(tmp_path / f"{name}_straight")

    assert orders["fixed"].ravel().tolist() == [*range(60)] * 4
    drawn = Counter((orders["weighted"].ravel() // 20).tolist())
    assert drawn[0] == 0 and 10 < drawn[1] < 45
    epochs = orders["similar"].reshape(4, 60)
    assert (np.sort(epochs) == np.arange(60)).all() and len({tuple(epoch) for epoch in epochs}) == 4
    assert np.median(np.ptp(lengths[orders["similar"]], axis=1)) <= 9
    assert [len(set(epoch)) for epoch in orders["whole"][:28].reshape(4, 56).tolist()] == [56] * 4
    with pytest.raises(ps.UserError, match="sample_weights differ"):
        fit(tmp_path / "weighted", steps=30, batch_size=8, sample_weights=[1] * 60)


def test_a_dataset_that_draws_only_for_some_examples_has_the_same_batches_after_a_resume(run, tmp_path):
    class Rarely(torch.utils.data.Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return TRAIN[index][0] + (np.random.rand() if index % 20 == 19 else 0), TRAIN[index][1]

    fit(run, dataset=Rarely(), stop_after=5)
    assert_trees_equal(fit(run, dataset=Rarely()), fit(tmp_path / "straight", dataset=Rarely()))
