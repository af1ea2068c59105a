"""The two models that are timed, and generated data for them in real formats."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from purestep.data.scenes import scenes
from purestep.data.text.tokenizer import plain_words, train_tokenizer

SAMPLES = 5


@dataclass(frozen=True)
class Workload:
    backbone: str | None  # None reads features [17, 384], as DINOv2-small gives with a 4 x 4 grid
    layers: int
    width: int
    heads: int
    images: int  # per step
    captions: int  # per image, in a cross-entropy step
    steps: int  # timed ones
    vocabulary: int = 10_000
    image_size: int = 224
    max_length: int = 30
    sampled_length: int = 16  # Every SCST caption is this long, on both sides.

    def flags(self, data: Path, *bindings: str) -> list[str]:
        """purestep's command line for this model."""
        vision = [f"Torchvision.name='{self.backbone}'", f"Vision.image_size={self.image_size}"]
        if self.backbone is None:
            vision = [
                "Vision.backbone=@Precomputed()",
                f"Precomputed.path='{data}/features'",
                "Vision.augmentation=None",
            ]
        settings = [
            *vision, f"BATCH_SIZE={self.images}",
            f"Decoder.layers={self.layers}", f"Decoder.width={self.width}", f"Decoder.heads={self.heads}",
            f"Captioner.vocabulary_size={self.vocabulary}", f"Captioner.max_length={self.max_length}",
            f"Captioning.captions_per_image={self.captions}", *bindings,
        ]  # fmt: skip
        gin_file = Path(__file__).with_name("captioner.gin")
        return [
            f"--gin_file={gin_file}",
            f"--data={data}/captions.jsonl",
            *(f"--gin_bindings={binding}" for binding in settings),
        ]


def workload(name: str, quick: bool) -> Workload:
    full = {
        "resnet": Workload("resnet50", layers=1, width=1024, heads=16, images=12, captions=1, steps=8),
        "features": Workload(None, layers=3, width=256, heads=8, images=10, captions=5, steps=40),
    }[name]
    tiny = {
        "layers": 1,
        "width": 16,
        "heads": 2,
        "images": 2,
        "steps": 2,
        "image_size": 64,
        "sampled_length": 4,
    }
    return replace(full, backbone=full.backbone and "resnet18", vocabulary=500, **tiny) if quick else full


def make_captions(images: int, seed: int = 0) -> list[list[str]]:
    """Five per image, with Zipf's law for the words and about COCO's lengths."""
    rng = np.random.default_rng(seed)
    letters = np.array(list("aeioubdgklmnprst"))
    words = np.array(
        ["".join(rng.choice(letters, 2 + min(rank.bit_length() // 2, 5))) for rank in range(20_000)]
    )
    weights = 1 / np.arange(1, len(words) + 1) ** 1.15
    lengths = 8 + rng.poisson(rng.exponential(2.5, images * 5))
    drawn = words[rng.choice(len(words), lengths.sum(), p=weights / weights.sum())].tolist()
    ends = np.cumsum(lengths)
    texts = [
        " ".join(drawn[end - length : end]).capitalize() + "."
        for end, length in zip(ends, lengths, strict=True)
    ]
    return [texts[start : start + 5] for start in range(0, len(texts), 5)]


def write_data(folder: Path, images: int, vocabulary: int | None = None, side: int = 480) -> Path:
    """JPEGs, features and captions. The files are links to a few dozen different ones."""
    rng, distinct = np.random.default_rng(0), 32
    for kind in ("images", "features"):
        (folder / kind).mkdir(parents=True)
    for index in range(images):
        image, features = folder / f"images/{index}.jpg", folder / f"features/{index}.npy"
        if index < distinct:
            picture = np.asarray(
                scenes.draw(scenes.make_scene("benchmark", index)).resize((side * 4 // 3, side))
            )
            Image.fromarray(picture // 2 + rng.integers(40, size=picture.shape, dtype=np.uint8)).save(
                image, quality=90
            )
            np.save(features, rng.normal(size=(17, 384)).astype(np.float32))
        else:
            os.link(image.with_stem(str(index % distinct)), image)
            os.link(features.with_stem(str(index % distinct)), features)
    captions = make_captions(images)
    rows = (
        {"image": f"{i}.jpg", "captions": texts, "split": "val" if i < 2 else "train"}
        for i, texts in enumerate(captions)
    )
    (folder / "captions.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    if vocabulary:  # For the peers. purestep trains the same one for itself.
        texts = (plain_words(text) for group in captions[2:] for text in group)
        (folder / "tokenizer.model").write_bytes(train_tokenizer(texts, vocabulary))
    return folder
