"""Benchmarks of the containers: batches from each against those from files, and start-up with many rows."""

import hashlib
import io
import os
import statistics
import time
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import memory_mb
from benchmarks.workloads import Workload, make_captions
from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.images.augmentation import centre_crop
from purestep.data.packed_split import Split
from purestep.data.scenes import scenes
from purestep.utils.cache import cache_dir
from tests.data.containers.writers import WRITERS, Samples

BATCH_SIZE = 50


def photographs(count: int) -> Samples:
    """Flickr8k's with their first captions, if PURESTEP_DATA holds them. Otherwise drawn scenes."""
    folder = Path(os.environ.get("PURESTEP_DATA", ""), "flickr8k")
    if (folder / "images").is_dir():
        lines = (folder / "Flickr8k.token.txt").read_text().splitlines()
        captions = dict(line.split("\t") for line in lines)
        for file in islice(sorted((folder / "images").iterdir()), count):
            yield file.name, file.read_bytes(), captions[f"{file.name}#0"]
        return
    for index, texts in enumerate(make_captions(count)):
        scenes.draw(scenes.make_scene("benchmark", index)).resize((256, 192)).save(
            file := io.BytesIO(), "JPEG"
        )
        yield f"{index:07}.jpg", file.getvalue(), texts[0]


def generate_samples(count: int, image_bytes: int) -> Samples:
    """Tiny JPEGs, filled up with random bytes that a decoder ignores and no container can compress."""
    rng, texts = np.random.default_rng(0), [text for group in make_captions(200) for text in group]
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG")
    for index in range(count):
        yield f"{index:07}.jpg", file.getvalue() + rng.bytes(image_bytes - file.tell()), texts[index % 1000]


def _load(path: Path) -> Split:
    return Data().load(kinds.CAPTIONS, path, cache_dir(), whole=True)["all"]


def batches(work: Workload, data: Path, scratch: Path, count: int) -> dict[str, float]:
    """Seconds per batch. The containers take turns at each batch, and must give the same one.

    A centre crop is the cheapest use of an image, so reading has its largest share here.
    """
    splits = {name: _load(write(scratch / name, photographs(count), 250)) for name, write in WRITERS.items()}
    rng, seconds = np.random.default_rng(0), defaultdict(list)
    for _ in range(work.steps):
        indices, seen = rng.permutation(count)[:BATCH_SIZE].tolist(), set()
        for name in rng.permutation(list(splits)).tolist():
            split, started = splits[name], time.perf_counter()
            pixels = np.stack([centre_crop(split.images, index, work.image_size) for index in indices])
            captions = [split.items(index) for index in indices]
            seconds[name].append(time.perf_counter() - started)
            seen.add((hashlib.sha256(pixels.tobytes()).digest(), repr(captions)))
        assert len(seen) == 1, "The containers gave different batches."
    return {name: statistics.median(times) for name, times in seconds.items()}


def start(work: Workload, data: Path, scratch: Path, count: int) -> dict[str, float]:
    """From the data's path to a `Split` whose images have all been checked."""
    imports, started = memory_mb("VmRSS"), time.perf_counter()
    assert len(_load(data)) == count
    return {"seconds": time.perf_counter() - started, "peak": memory_mb("VmHWM") - imports}
