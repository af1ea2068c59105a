"""A user's project in a folder: a task on a table of points, with a helper module and a gin file."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from purestep.config.isolation import Isolation
from purestep.runtime import environment
from tests.support import cli

TASK = """
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from point_helpers import penalty
from purestep.tasks.interface import Evaluation, Task, Training

if "POINTS_MARKER" in os.environ:
    Path(os.environ["POINTS_MARKER"]).touch()


def read(file):
    rows = torch.tensor([[float(x) for x in line.split(",")] for line in Path(file).read_text().split()])
    return rows[:, :2], rows[:, 2].long()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 2)

    def forward(self, points):
        hidden = torch.tanh(self.first(points))
        return self.last(self.drop(hidden))


def loss(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"]) + penalty(model)


def classify(model, points):
    return model(points).softmax(1)[:, 1]


def records(rows, probabilities):
    return [{"p": p} for p in probabilities.tolist()]


@dataclass(frozen=True)
class Points(Task):
    notes: str | None = None

    metric = "error"

    def model(self, setup):
        return Net()

    def training(self, setup, model):
        x, y = read(setup.data / "train.csv")

        def batch(step, shard):
            rows = [visit.example for visit in setup.sample_examples(step, shard, len(x))]
            return {"x": x[rows], "y": y[rows], "example": torch.tensor(rows)}

        return Training(lambda: setup.init_state(model), batch, setup.make_train_step(model, loss))

    def evaluation(self, setup, model, split):
        x, y = read(setup.data / f"{split}.csv")

        def score(records):
            return {"error": (torch.tensor([record["p"] for record in records]) - y).abs().mean()}

        return self.over(setup, model, x * 1.0, score)

    def prediction(self, setup, model, query):
        return self.over(setup, model, read(query.paths[0])[0], lambda records: {})

    def over(self, setup, model, x, score):
        step = setup.make_eval_step(model, classify)
        return Evaluation(len(x), lambda rows: x[rows], step, records, score)
"""
GIN = """
include 'gin/base.gin'
import point_task
STEPS = 8
BATCH_SIZE = 4
THREADS = 1
EVAL_EVERY = 4
CHECKPOINT_EVERY = 4
Experiment.stages = [@Stage()]
Stage.name = 'fit'
Stage.task = @Points()
Stage.optimizer = @adam()
adam.learning_rate = 0.05
"""

# Each is the file, the old text and the new one.
HARMLESS_EDITS = {
    "a comment": ("point_task.py", "def loss(", "# The usual loss.\ndef loss("),
    "a renamed variable": ("point_task.py", "hidden", "activations"),
    "a print": ("point_task.py", "        return Net()", "        print('building')\n        return Net()"),
    "a new helper": ("point_helpers.py", "def penalty", "def unused():\n    pass\n\n\ndef penalty"),
}
OTHER_MODEL = ("point_task.py", "torch.tanh", "torch.relu")
OTHER_LOSS = ("point_helpers.py", "0.01 *", "0.5 *")


class Project:
    def __init__(self, folder):
        self.folder, self.run, self.data = folder, folder / "run", folder / "data"
        self.data.mkdir(parents=True)
        for seed, split in enumerate(("train", "val", "test")):
            rows = [((7 * i + seed) % 11 / 5 - 1, (3 * i + seed) % 7 / 3 - 1) for i in range(12)]
            (self.data / f"{split}.csv").write_text("".join(f"{a},{b},{int(a > b)}\n" for a, b in rows))
        (folder / "point_task.py").write_text(TASK)
        (folder / "point_helpers.py").write_text(
            "def penalty(model):\n    return 0.01 * model.last.weight.square().sum()\n"
        )
        (folder / "points.gin").write_text(GIN)

    def train(self, *arguments, status=0):
        flags = f"--gin_file={self.folder / 'points.gin'}", f"--data={self.data}", f"--workdir={self.run}"
        return cli_with_fresh_imports(*flags, *arguments, status=status)

    def edit(self, file, old, new):
        edit(self.folder / file, old, new)


def cli_with_fresh_imports(*arguments, status=0):
    """As in a new process, which imports the user's modules anew."""
    with Isolation().activate(), mock.patch("sys.dont_write_bytecode", True):
        return cli(*arguments, status=status)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@contextmanager
def on_another_machine(**changes):
    describe = environment.describe
    changes = changes or {"cpu": "Another Processor (AVX512)"}
    with mock.patch.object(environment, "describe", lambda device: describe(device) | changes):
        yield


@contextmanager
def as_another_user(home):
    with mock.patch.dict(os.environ, PURESTEP_CACHE=str(home), POINTS_MARKER=str(Path(f"{home}.imported"))):
        yield Path(f"{home}.imported")
