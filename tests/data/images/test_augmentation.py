"""A mirrored image says so, and its text is mirrored with it."""

import numpy as np

from purestep.data.images.augmentation import Augmentation, centre_crop, mirror_text
from purestep.data.scenes import scenes


def test_the_flip_exchanges_whole_words_only():
    assert (
        mirror_text("Left of the bright, upright leftmost one; RIGHT")
        == "Right of the bright, upright rightmost one; LEFT"
    )


def test_a_mirrored_view_says_so():
    images, flip_only = (
        scenes.SceneImages([scenes.make_scene("train", 0)]),
        Augmentation(min_area=1, flip=0.5, jitter=0),
    )
    plain = centre_crop(images, 0, 48)
    views = [flip_only(images, 0, 48, np.random.default_rng(seed)) for seed in range(8)]
    assert {mirrored for _, mirrored in views} == {True, False}
    for pixels, mirrored in views:
        assert np.array_equal(pixels, plain[:, ::-1] if mirrored else plain)
