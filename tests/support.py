"""Runs the command line, and writes small data sets in real formats."""

import csv
import io
import json
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from purestep import Sharded
from purestep.data.scenes import scenes
from purestep.driver.job import Job, build_job
from purestep.driver.run import Run, open_run
from purestep.driver.stage_state import restore_state
from purestep.main import main
from tests.commands import command, log_lines, results

ROOT = Path(__file__).parent.parent
TOY = f"--gin_file={ROOT}/tests/toy/toy.gin"


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        ran = Ran(main([str(argument) for argument in arguments]), out.getvalue(), err.getvalue())
    assert ran.status == status, ran.out + ran.err
    return ran


def refused(*arguments):
    """The message of a command that must fail as a user's mistake."""
    return cli(*arguments, status=2).err


def spawn(*arguments, processes=1, program=("-m", "purestep.main"), **options):
    line = command(*arguments, processes=processes, program=program)
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    return Ran(process.returncode, out, err)


def assert_same_run(first, second):
    assert results(first) == results(second)
    assert log_lines(first) == log_lines(second)
    assert log_lines(first, "fingerprints.jsonl") == log_lines(second, "fingerprints.jsonl")


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_images(folder, count, split="files"):
    """Returns each file's name with its captions."""
    folder.mkdir(parents=True, exist_ok=True)
    made = {f"{split}{index:02}.png": scenes.make_scene(split, index) for index in range(count)}
    for name, scene in made.items():
        scenes.draw(scene).save(folder / name)
    return {name: scenes.describe(scene) for name, scene in made.items()}


def write_csv_data(folder, train=10, val=3, test=3):
    rows = [
        (name, caption, split)
        for split, count in {"train": train, "val": val, "test": test}.items()
        for name, captions in write_images(folder / "images", count, split).items()
        for caption in captions
    ]
    with (folder / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption", "split"), *rows])
    return folder


def write_coco_data(folder, train=10, val=3):
    (folder / "annotations").mkdir(parents=True)
    for first_id, split, count in ((0, "train2017", train), (1000, "val2017", val)):
        images = list(enumerate(write_images(folder / split, count, split).items(), first_id))
        document = {
            "images": [{"id": number, "file_name": name} for number, (name, _) in images],
            "annotations": [
                {"image_id": number, "caption": text} for number, (_, texts) in images for text in texts
            ],
        }
        (folder / "annotations" / f"captions_{split}.json").write_text(json.dumps(document))
    return folder


@dataclass(frozen=True)
class RunsJob(Job):
    """A job together with its run."""

    run: Run

    def evaluation(self, split):
        return self.stage.task.evaluation(self.run.setup(self.stage), self.model, split)


def job_at(run, stage, step):
    """The stage's job, and its state after `step`."""
    job = build_job(run, stage)
    return RunsJob(**vars(job), run=run), restore_state(run, job, step)


def first_job(flags, workdir):
    """The first stage of a new run, and its state at step 0."""
    cli(*flags, f"--workdir={workdir}", "--stop_after=0")
    run = open_run(workdir)
    return job_at(run, run.stages()[0], 0)


def with_weights(job, state):
    """The job's module in eval mode, holding the state's weights."""
    for name, tensor in [*job.model.named_parameters(), *job.model.named_buffers()]:
        tensor.data = state.weights()[name].clone()
    return job.model.eval()


def sharded_batch(job, step):
    return Sharded([job.training.batch(step, shard) for shard in job.run.local_shards(job.stage)])
