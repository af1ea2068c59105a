"""Checks that the device holds a large frozen model once, in every command."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import purestep as ps
from purestep.tasks.interface import Evaluation, Setup, Task, Training
from scripts.gpu_checks import Checks
from tests.commands import bind
from tests.fake_gpu import is_pretending
from tests.support import cli

_LAYERS = 16
# Beside the weights, the device holds one of them in transit, a small state, and the libraries' workspaces.
_ALLOWED = 1.4
_GIN = """
import scripts.gpu_checks.memory

include 'gin/stages/single.gin'
STEPS = 4
BATCH_SIZE = 2
WORKERS = 0
EVAL_EVERY = 2
Experiment.stages = [@first/Stage(), @second/Stage()]
adamw.learning_rate = 0.01
Stage.task = @Tall()
Stage.frozen = ['body.*']
first/Stage.name = 'first'
second/Stage.name = 'second'
second/Stage.start_from = @Weights()
"""


def build_tall_model(width: int) -> nn.Module:
    """Returns a model whose `body` has nearly all its bytes."""
    body = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(_LAYERS)))
    return nn.ModuleDict({"body": body, "head": nn.Linear(width, 1)})


def body_bytes(width: int) -> int:
    return 4 * _LAYERS * width**2


def loss(model: nn.Module, x: torch.Tensor) -> ps.Mean:
    return ps.Mean((model.head(model.body(x)) - 1).square().sum(), len(x))


@dataclass(frozen=True)
class Tall(Task):
    width: int = 256

    def model(self, setup: Setup) -> nn.Module:
        return build_tall_model(self.width)

    def training(self, setup: Setup, model: nn.Module) -> Training:
        step = setup.make_train_step(model, loss)
        return Training(lambda: setup.init_state(model), lambda *_: torch.randn(2, self.width), step)

    def evaluation(self, setup: Setup, model: nn.Module, split: str) -> Evaluation:
        return Evaluation(
            size=6,
            batch=lambda indices: torch.ones(len(indices), self.width),
            eval_step=setup.make_eval_step(model, lambda model, x: model.head(model.body(x))[:, 0]),
            records=lambda indices, outputs: [{"output": output} for output in outputs.tolist()],
            score=lambda records: {"loss": records[0]["output"]},  # Training raises it, so the best is early.
        )

    def prediction(self, setup: Setup, model: nn.Module, query: object) -> Evaluation:
        return self.evaluation(setup, model, "val")


def write_gin(folder: Path, width: int) -> list[str]:
    """Returns the flags of an experiment that trains `Tall` in two stages."""
    (folder / "tall.gin").write_text(_GIN)
    return [f"--gin_file={folder / 'tall.gin'}", *bind(f"Tall.width={width}")]


def assert_weights_once(action: Callable[[], object], weight_bytes: int, allowed: float = _ALLOWED) -> None:
    """Raises unless the action puts weights of that size on the device, and holds no second copy of them."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    action()
    copies = (torch.cuda.max_memory_allocated() - before) / weight_bytes
    assert 1 <= copies < allowed, f"The device has held {copies:.2f} times the weights."


def check_memory(folder: Path) -> Checks:
    width = 256 if is_pretending() else 3072
    flags, run, rows = write_gin(folder, width), folder / "run", list(torch.randn(8, width))

    def fit(device: str, **options: object) -> None:
        with ps.seeded(ps.key(0)):
            model = build_tall_model(width).to(device)
        options |= {"steps": 4, "batch_size": 2, "workers": 0, "frozen": ["body.*"], "seed": 0}
        ps.fit(model, loss, ps.adamw(0.1), rows, validation=rows, workdir=folder / device, **options)

    actions = {
        "at a first launch": lambda: cli(*flags, f"--workdir={run}", "--stop_after=3"),
        "in a resume into the next stage": lambda: cli(*flags, f"--workdir={run}", "--stop_after=4"),
        "in a resume of that stage": lambda: cli(*flags, f"--workdir={run}"),
        "in evaluate": lambda: cli("evaluate", run),
        "in export": lambda: cli("export", run, folder / "export"),
        "in predict": lambda: cli("predict", folder / "export", folder),
        "in replay": lambda: cli("replay", run, "--all"),
        "in a fork": lambda: cli(
            f"--from={run}", "--stage=second", "--step=0", f"--workdir={folder / 'fork'}"
        ),
        "in fit": lambda: fit("cpu"),
        "in fit with a model that is there": lambda: fit("cuda", stop_after=2),
        "in its resume": lambda: fit("cuda"),
    }
    for title, action in actions.items():
        yield (
            f"holds the weights once {title}",
            lambda action=action: assert_weights_once(action, body_bytes(width)),
        )
