"""Trains the tiny model that ships as `Pretrained.name='scenes-vlm'`, and writes it into the package.

    python -m scripts.make_scenes_vlm

It stands in for a pretrained model, so it is left with something to learn. It captions the built-in scenes
and answers questions about them, but when it is asked to think first, it does so only half of the time. Its
scenes are none of those in the built-in splits.
"""

import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.data.formats.question_formats import CAPTION_PROMPT
from purestep.data.scenes import scenes
from purestep.data.scenes.scene_items import with_questions
from purestep.main import main
from purestep.models.pretrained.model_specs import SCENES_VLM_FOLDER

SCENES = 6000
REQUEST_TO_THINK = "First think between <think> and </think>, and then give only the answer."
BINDINGS = [
    "Experiment.stages=[@xe/Stage()]", "Vlm.kind='conversations'", "Vlm.max_new_tokens=40",
    "VlmCrossEntropy.generate=False", "RandomVlm.vocabulary_size=480", "STEPS=1500", "BATCH_SIZE=24",
    "THREADS=1", "Data.held_out=0.01", "xe/adamw.learning_rate=3e-3",
]  # fmt: skip
MODEL_FILES = ("*config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors")


def make_rows(scene: scenes.Scene, rng: random.Random) -> Iterator[dict[str, Any]]:
    """Yields rows with a "question" and its "answers" for one scene."""
    things = " and ".join(f"a {thing.size} {thing.colour} {thing.shape}" for thing in scene.things)
    yield {"question": CAPTION_PROMPT, "answers": [*scenes.describe(scene)[:2], things]}
    for item in rng.sample(with_questions(scene)[1], 2):
        (answer,) = item["answers"]
        answers = [answer, f"<think>i see {things}</think> {answer}"]
        yield {"question": f"{item['question']} {REQUEST_TO_THINK}", "answers": answers}
    item = rng.choice(with_questions(scene)[1])
    yield {"question": item["question"], "answers": item["answers"]}


def write_data(folder: Path) -> Path:
    """Writes the scenes and their rows into `folder`, and returns the file of the rows."""
    rng = random.Random(0)
    lines = []
    for index in range(SCENES):
        scene = scenes.make_scene("pretraining", index)
        scenes.draw(scene).save(folder / f"{index}.png")
        lines += [json.dumps({"image": f"{index}.png"} | row) for row in make_rows(scene, rng)]
    file = folder / "questions.jsonl"
    file.write_text("\n".join(lines))
    return file


def make_model() -> None:
    """Trains the model, and replaces the one in the package."""
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as scratch:
        run, export = Path(scratch, "run"), Path(scratch, "export")
        flags = ["--gin_file=experiments/vlm.gin", f"--data={write_data(Path(data))}", f"--workdir={run}"]
        assert main([*flags, *(f"--gin_bindings={binding}" for binding in BINDINGS)]) == 0
        assert main(["export", str(run), str(export)]) == 0
        SCENES_VLM_FOLDER.mkdir(exist_ok=True)
        for pattern in MODEL_FILES:
            for file in export.glob(pattern):
                shutil.copyfile(file, SCENES_VLM_FOLDER / file.name)


if __name__ == "__main__":
    make_model()
