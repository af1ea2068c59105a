"""Bad files, PIL images, decoding settings, and bindings that have no effect."""

import shutil

import pytest
from PIL import Image

from purestep import UserError, load
from purestep.driver.run import open_run
from purestep.inference.export_writer import write_export
from purestep.inference.trained_model import load_checkpoint
from tests.commands import bind
from tests.support import ROOT, cli, refused, write_csv_data, write_images

SMALL = ["--gin_file=experiments/scst.gin", *bind("STEPS=1", "BATCH_SIZE=2", "Captioner.max_length=6")]
SAMPLING = "Decoding.temperature=5.0"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    cli(*SMALL, f"--data={write_csv_data(folder / 'data', 4, 2, 2)}", f"--workdir={folder / 'run'}")
    return folder / "run"


@pytest.fixture(params=["captioner", "classifier", "pretrained"])
def source(request, run):
    stored = {"classifier": ROOT / "tests/stored/1/export", "pretrained": ROOT / "tests/stored/2/export"}
    return stored.get(request.param, run)


def without_names(records):
    return [{key: value for key, value in record.items() if key != "image"} for record in records]


def test_predict_goes_past_a_bad_file_and_names_it(source, tmp_path):
    first, bad, last = (tmp_path / name for name in write_images(tmp_path, 3))
    bad.write_bytes(bad.read_bytes()[:60])
    ran = cli("predict", source, tmp_path, tmp_path / "gone.png", "--json", status=2)
    assert ran.json["predictions"] == cli("predict", source, first, last, "--json").json["predictions"]
    assert {skipped["path"] for skipped in ran.json["skipped"]} == {str(bad), str(tmp_path / "gone.png")}
    assert str(bad) in ran.err and str(bad) in refused("predict", source, bad)
    assert list(load(source).predict(tmp_path).skipped) == [str(bad)]


def test_pil_images_and_lists_give_what_their_files_give(source, tmp_path):
    files = [tmp_path / name for name in write_images(tmp_path, 3)]
    turned, cut = tmp_path / "turned.png", tmp_path / "cut.png"
    exif = Image.Exif()
    exif[0x0112] = 6  # To be upright, it has to be turned clockwise.
    with Image.open(files[1]) as image:
        image.rotate(90, expand=True).save(turned, exif=exif)
    cut.write_bytes(files[0].read_bytes()[:60])
    model = load(source)
    with Image.open(files[0]) as plain, Image.open(turned) as lying, Image.open(cut) as broken:
        records = model.predict([plain.convert("CMYK"), lying, broken], str(files[2]))
    assert without_names(records) == without_names(model.predict(files))
    assert [record["image"] for record in records] == ["<image 0>", "<image 1>", str(files[2])]
    assert list(records.skipped) == ["<image 2>"]
    with pytest.raises(UserError, match="PIL images, conversations and lists of them, not bytes"):
        model.predict(b"pixels")


def test_an_export_keeps_its_decoding_settings_until_they_are_overridden(run, tmp_path):
    photos, model = tmp_path / "photos", tmp_path / "model"
    write_images(photos, 2)
    greedy, sampled = load(run).predict(photos), load(run, bindings=SAMPLING).predict(photos)
    assert greedy != sampled
    write_export(load_checkpoint(open_run(run, bindings=[SAMPLING]), None, None), model)
    assert "Decoding.temperature = 5.0" in (model / "README.md").read_text().replace("\\", "")
    assert load(model).predict(photos) == sampled
    assert load(model, bindings=["Decoding.temperature=0.0"]).predict(photos) == greedy
    ran = cli("predict", model, photos, *bind("Decoding.temperature=0.0"), "--json")
    assert (ran.json["predictions"], ran.json["idle_bindings"]) == (greedy, [])


def test_a_binding_that_nothing_reads_is_named_and_no_other(run, tmp_path):
    run, photos = shutil.copytree(run, tmp_path / "run"), tmp_path / "photos"
    write_images(photos, 1)
    idle = [
        "Scst.temperature=0.1", "scst/adamw.learning_rate=0.5", "STEPS=9", "LOG_EVERY=3",
        "Captioning.captions_per_image=2", "xe/Decoding.beams=2", "scst/Stage.frozen=['backbone.*']",
    ]  # fmt: skip
    read = [SAMPLING.replace("Decoding", "scst/Decoding"), "SEED=3", "Stage.eval_batch_size=1"]
    names, files = {binding.partition("=")[0] for binding in idle}, set(run.glob("predictions/*"))
    ran = cli("evaluate", run, *bind(*idle), "--json")
    assert set(ran.json["idle_bindings"]) == names and "STEPS has no effect on an evaluation" in ran.err
    assert ran.json["scores"] == cli("evaluate", run, "--json").json["scores"]
    assert set(run.glob("predictions/*")) == files
    for verb in (("evaluate", run), ("predict", run, photos)):
        assert set(cli(*verb, *bind(*idle, *read), "--json").json["idle_bindings"]) == names


_OWN = """
from dataclasses import dataclass, replace

from purestep.tasks.captioning.cross_entropy import Captioning


@dataclass(frozen=True)
class InWorker(Captioning):
    fill: float = 0.0
    unread: int = 0
    ONLY_FOR_TRAINING = ("unread",)

    def evaluation(self, setup, model, split):
        usual = super().evaluation(setup, model, split)

        def batch(indices):
            inputs = usual.batch(indices)
            return inputs | {"noise": inputs["noise"] * self.fill}

        return replace(usual, batch=batch)


@dataclass(frozen=True)
class Deriving(InWorker):
    def __post_init__(self):
        object.__setattr__(self, "fill", float(self.unread))
"""


@pytest.mark.parametrize(("task", "idle"), [("InWorker", ["InWorker.unread"]), ("Deriving", [])])
def test_a_value_that_a_worker_reads_or_a_task_passes_on_has_an_effect(run, task, idle, tmp_path):
    (tmp_path / f"own_{task}.py").write_text(_OWN)
    (tmp_path / "own.gin").write_text(
        f"include 'experiments/scst.gin'\nimport own_{task}\nExperiment.stages = [@xe/Stage()]\n"
        f"xe/Stage.task = @own_{task}.{task}()\nown_{task}.{task}.captioner = @Captioner()\n"
    )
    data, custom_run = f"--data={run.parent / 'data'}", tmp_path / "run"
    cli(f"--gin_file={tmp_path / 'own.gin'}", *SMALL[1:], data, f"--workdir={custom_run}")
    bindings = bind(f"own_{task}.{task}.fill=0.5", f"own_{task}.{task}.unread=1", "WORKERS=1")
    named = cli("evaluate", custom_run, *bindings, "--json").json["idle_bindings"]
    assert [name.partition(".")[2] for name in named] == idle
