"""An argument that another trainer would take is answered with purestep's counterpart."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import purestep as ps
from tests.fitting.points import POINTS, TRAIN, fit, network


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TRAIN)


TORCH_SGD = torch.optim.SGD(network().parameters(), 0.1)


@pytest.mark.parametrize(
    ("options", "counterpart"),
    [
        ({"gradient_accumulation_steps": 4}, "shards=N"),
        ({"sampler": range(3)}, "sample_weights=.*lengths=.*shuffle=False"),
        ({"scheduler": torch.optim.lr_scheduler.StepLR(TORCH_SGD, 1)}, "schedule=purestep.cosine"),
        ({"schedule": torch.optim.lr_scheduler.StepLR(TORCH_SGD, 1)}, "schedule=purestep.cosine"),
        ({"schedule": torch.optim.lr_scheduler.ReduceLROnPlateau(TORCH_SGD)}, "purestep.Plateau"),
        ({"schedule": lambda step: 1.0}, r"\(step, total_steps\)"),
        ({"schedule": ps.cosine}, r"Call the schedule"),
        ({"optimizer": TORCH_SGD}, r"from_torch\(lambda params: torch.optim.SGD"),
        ({"epochs": 3, "steps": None}, "steps='3 epochs'"),
        ({"dataset": DataLoader(TRAIN)}, r"loader's \.dataset"),
        ({"loss": nn.CrossEntropyLoss()}, "gets the model and a batch"),
        ({"dataset": (POINTS, POINTS)}, "TensorDataset"),
        ({"dataset": Stream()}, r"read from its start.*build any step's batch.*list\(dataset\)"),
        ({"sample_weights": [1, 2]}, "2 weights for 60 examples"),
    ],
)
def test_the_habits_of_other_trainers_are_told_their_counterpart(options, counterpart, run):
    with pytest.raises(ps.UserError, match=counterpart):
        fit(run, **options)
