"""purestep's side of the training benchmarks, and the check that both sides compute the same."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # torch.func would import it later, and imports don't count as memory.
import torch.nn.functional as F
import torchvision

import purestep.driver.train  # noqa: F401 (likewise)
from benchmarks.measure import WARM_UP, add_clock, median_gap, median_seconds, memory_mb
from benchmarks.workloads import Workload
from purestep.core.state import TrainState
from purestep.core.step import TrainStep
from purestep.data.text.tokenizer import END, START
from purestep.driver.job import Job, build_job
from purestep.driver.launch import launch
from purestep.driver.request import Request
from purestep.driver.stage_state import build_first_state
from purestep.main import main
from purestep.models.caption_decoding import Decoding
from purestep.runtime.process_group import single_process_group
from purestep.tasks.captioning.captioner import ALPHABET
from purestep.tasks.interface import Training

XE_ALONE = "Experiment.stages=[@xe/Stage()]"


def through_driver(work: Workload, data: Path, scratch: Path, *bindings: str) -> dict[str, float]:
    """Runs the real command, with a clock around each step and each batch."""
    imports, steps, batches = memory_mb("VmRSS"), [], []

    def clocked_training(init: Any, batch: Any, *rest: Any) -> Training:
        return Training(init, add_clock(batch, batches), *rest)

    flags = work.flags(data, XE_ALONE, f"STEPS={WARM_UP + work.steps + 1}", *bindings)
    with (
        mock.patch.object(TrainStep, "donating", add_clock(TrainStep.donating, steps)),
        mock.patch("purestep.tasks.common.image_task.Training", clocked_training),
    ):
        assert main([*flags, f"--workdir={scratch / 'run'}"]) == 0
    steps.pop()  # The launch ends with a trial, after its checkpoint.
    first, last = steps[WARM_UP][0], steps[-1][0]
    in_steps, in_batches = (
        sum(end - start for start, end in spans if first <= start < last) for spans in (steps, batches)
    )
    return {
        "seconds": median_gap([start for start, _ in steps]),
        "memory": memory_mb("VmHWM") - imports,
        "driver_share": (last - first - in_steps - in_batches) / in_steps,
    }


def built_job(
    work: Workload, data: Path, scratch: Path, stage: str, *bindings: str, device: str = "cpu"
) -> tuple[Job, TrainState]:
    gin_file, captions, *settings = (flag.partition("=")[2] for flag in work.flags(data, *bindings))
    with launch(
        Request([gin_file], settings, Path(captions), scratch / "run"), single_process_group(device)
    ) as run:
        job = build_job(run, run.experiment.stage(stage))
        return job, build_first_state(run, job, as_template=True)


def scst(work: Workload, data: Path, scratch: Path) -> dict[str, float]:
    job, state = built_job(replace(work, max_length=work.sampled_length), data, scratch, "scst")
    state.params["decoder.output_bias"][END] = -1e4  # No caption ends early.
    batches = job.batches(range(1, 1000))

    def step() -> None:
        nonlocal state
        state, metrics = job.training.train_step.donating(state, next(batches).shards)
        assert metrics["unfinished"].value() == 1

    return {"seconds": median_seconds(step, max(1, work.steps // 2), warm_up=2)}


def same_computation(work: Workload, data: Path, scratch: Path) -> dict[str, float]:
    """Compares with the eager loop, without dropout: the loss, gradient norm and greedy captions."""
    from benchmarks import peers
    from benchmarks.peer_model import Captioner

    job, state = built_job(work, data, scratch, "xe", "Decoder.dropout=0.0")
    state.params["decoder.output_bias"][END] = -30
    ours, weights = job.model, state.weights()
    ours.load_state_dict(weights, assign=True)
    peer = Captioner(work, len(weights["decoder.output_bias"]), dropout=0.0)
    renamed = {
        name.replace("layers.", "transformer.layers."): x for name, x in ours.decoder.state_dict().items()
    }
    if work.backbone:
        names = (f"backbone.{name}" for name in peer.backbone.state_dict())
        renamed |= dict(zip(names, ours.backbone.state_dict().values(), strict=True))
    peer.load_state_dict(renamed)

    (batch,) = job.batches(range(1, 2))
    (shard,) = batch.shards.shards
    inputs = shard.get("features")
    if work.backbone:
        inputs = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(
            shard["pixels"].permute(0, 3, 1, 2) / 255
        )
    noise = torch.zeros(work.images, work.sampled_length)
    captions = Decoding()(ours.eval().decoder, ours.encode(shard), ALPHABET, noise)
    assert torch.equal(captions, peers.decode(peer.eval(), inputs, work.sampled_length, peers.greedy)[:, 1:])

    metrics = job.training.train_step(state, batch.shards)[1]
    loss = peer.train()(inputs, F.pad(shard["targets"].flatten(0, 1), (1, 0), value=START))
    loss.backward()
    expected = {
        "loss": loss.item(),
        "grad_norm": torch.nn.utils.clip_grad_norm_(peer.parameters(), 10.0).item(),
    }
    errors = {name: abs(metrics[name].item() / value - 1) for name, value in expected.items()}
    assert max(errors.values()) < 1e-3, errors
    return errors
