"""The controls that follow a validation score match torch's."""

import random

import pytest
import torch

from purestep.core.validation_controls import Plateau


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
@pytest.mark.parametrize(
    "options", [{"patience": 1, "cooldown": 2}, {"patience": 0, "threshold": 0.05, "factor": 0.5}]
)
def test_plateau_matches_torch(mode, sign, options):
    optimizer, rng, plateau = (
        torch.optim.SGD([torch.zeros(1)], 1.0),
        random.Random(0),
        Plateau(**options, min_factor=1e-3),
    )
    theirs, counters = (
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, min_lr=1e-3, **options),
        plateau.init(),
    )
    for step in range(40):
        score = 2 + sign * (step / 50 + 0.2 * rng.random())
        theirs.step(score)
        counters = plateau.observe(counters, sign * score)
        assert counters["lr_factor"].item() == pytest.approx(optimizer.param_groups[0]["lr"])
    assert counters["lr_factor"] < 0.1
