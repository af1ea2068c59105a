"""Only data that is known to stay true in a mirror is flipped, and boxes are scaled by their image's size."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from purestep.config import gin_syntax
from tests import formats, shrunken
from tests.commands import bind
from tests.support import ROOT, cli, first_job, refused

ONE_BATCH = bind("BATCH_SIZE=32", "SHARDS=1")
UNCROPPED = bind("Augmentation.min_area=1.0", "Vision.crop=None")


def write_arrows(folder, name="{}.png"):
    """An image of the class arrow_left is bright on its left."""
    for number, side in enumerate(["left", "right"] * 8):
        pixels = np.zeros((32, 32, 3), np.uint8)
        pixels[:, slice(16) if side == "left" else slice(16, None)] = 200 + number
        (folder / f"arrow_{side}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"arrow_{side}" / name.format(number))
    return folder


def count_mirrored(name, folder, *bindings, file_name="{}.png"):
    flags = shrunken.arguments(name, folder, lambda data: write_arrows(data, file_name))
    job, _ = first_job([*flags, *ONE_BATCH, *UNCROPPED, *bind(*bindings)], folder / "run")
    pixels, examples = (job.training.batch(0, 0)[key] for key in ("pixels", "example"))
    labels = torch.tensor(["arrow_left" in job.training.example_name(x) for x in examples.tolist()])
    return int(((pixels[:, 0, 0, 0] > 100) != labels).sum())


@pytest.mark.parametrize("name", ["finetune", "finetune_inaturalist", "probe_imagenet"])
def test_other_data_is_flipped_only_on_request(name, tmp_path):
    assert count_mirrored(name, tmp_path / "default") == 0
    assert count_mirrored(name, tmp_path / "asked", "Augmentation.flip=1.0") == 32


def test_a_recipe_flips_its_own_data_set_unless_told_not_to(tmp_path):
    imagenet = {"file_name": "n01440764_{}.JPEG"}
    assert 8 < count_mirrored("probe_imagenet", tmp_path / "a", **imagenet) < 24
    assert count_mirrored("probe_imagenet", tmp_path / "b", "Augmentation.flip=0.0", **imagenet) == 0


@pytest.mark.parametrize(
    ("recipe", "its_own", "another"),
    [
        ("scst_coco", "000000000009.jpg", "000000000001.jpg"),
        ("virtex_coco", "val2014/COCO_val2014_000000391895.jpg", "train2017/dog.jpg"),
        ("finetune_inaturalist", f"train_val2018/Plantae/7477/{'3b' * 16}.jpg", "train_val2018/a/1/b.jpg"),
        ("spatial_spatialsense", "flickr/5704634119_8b8ccf3229.jpg", "nyu/kitchen.png"),
        ("vlbert_captions", "train_image.zip@/00000000.jpg", "train_image/1.jpg"),
    ],
)
def test_a_recipe_knows_its_data_set_by_the_names(recipe, its_own, another):
    values = gin_syntax.read([ROOT / f"experiments/{recipe}.gin"]).values()
    pattern = values[gin_syntax.Key("", "Vision", "flip_names")]
    assert re.fullmatch(pattern, its_own) and not re.fullmatch(pattern, another)


def with_boxes(boxes, write=formats.hateful_memes):
    """Returns a writer of data whose region files have these boxes, and no size."""

    def write_data(folder):
        write(folder)
        for number, image in enumerate(sorted(folder.rglob("*.png"))):
            np.savez(image.with_suffix(".npz"), features=np.full((1, 8), number), boxes=np.array([boxes]))
        return folder

    return write_data


def test_boxes_in_pixels_need_a_size_if_the_model_reads_them(tmp_path):
    flags = shrunken.arguments("memes_hateful", tmp_path, with_boxes([6, 12, 24, 36]))
    message = refused(*flags, f"--workdir={tmp_path / 'run'}")
    assert re.search(r"\d\d\.npz has boxes in pixels", message) and "Precomputed.image_size" in message
    job, _ = first_job([*flags, *bind("Precomputed.image_size=(96, 48)")], tmp_path / "run")
    assert job.training.batch(0, 0)["boxes"][0].tolist() == [[0.0625, 0.25, 0.25, 0.75]]

    flags = shrunken.arguments(
        "vqa_photos", tmp_path / "b", with_boxes([6, 12, 24, 36], formats.question_table)
    )
    flags = [flag for flag in flags if "HuggingFace" not in flag]
    precomputed = bind("Vision.backbone=@Precomputed()", "Vision.cache_features=False")
    cli(*flags, *precomputed, f"--workdir={tmp_path / 'pythia'}", "--stop_after=1")


def test_boxes_within_one_are_fractions(tmp_path):
    flags = shrunken.arguments("memes_hateful", tmp_path, with_boxes([0.0, 0.25, 0.5, 0.75]))
    job, _ = first_job(flags, tmp_path / "run")
    assert job.training.batch(0, 0)["boxes"][0].tolist() == [[0.0, 0.25, 0.5, 0.75]]


def test_with_a_backbone_the_size_is_read_from_the_image(tmp_path):
    flags = shrunken.arguments("memes", tmp_path, with_boxes([6, 12, 24, 36]))
    job, _ = first_job([*flags, *bind("Vision.boxes=@Precomputed()")], tmp_path / "run")
    assert job.training.batch(0, 0)["rois"][0].tolist() == [[0.125, 0.25, 0.5, 0.75]]


def test_equal_files_of_boxes_dont_make_two_pictures_one(tmp_path):
    def write_data(folder):
        with_boxes([0.1, 0.1, 0.5, 0.5])(folder)
        first, *others = folder.rglob("*.npz")
        for file in others:
            file.write_bytes(first.read_bytes())
        return folder

    flags = [x for x in shrunken.arguments("memes", tmp_path, write_data) if "scenes" not in x]
    job, _ = first_job([*flags, *bind("Vision.boxes=@Precomputed()", "Vision.crop=None")], tmp_path / "run")
    assert job.stage.task.examples(job.run.setup(job.stage)) == 10
