import numpy as np
import pytest
from PIL import Image

from purestep import UserError
from purestep.data.images.augmentation import Augmentation, centre_crop, mirror_text
from purestep.data.images.features import FeatureCache
from purestep.data.images.loading import ImageFiles
from purestep.data.order import Draw
from purestep.data.scenes import scenes
from purestep.data.text.tokenizer import END, Tokenizer, train_tokenizer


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


def test_a_scenes_ground_truth_matches_its_picture():
    for scene in (scenes.make_scene("val", index) for index in range(30)):
        picture = scenes.draw(scene)
        for thing in scene.things:
            x0, y0, x1, y1 = thing.box
            assert picture.getpixel(((x0 + x1) // 2, (y0 + y1) // 2)) == scenes.COLOURS[thing.colour]
        assert len(set(scenes.describe(scene))) == 5


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 100, "PNG", (100, 100, 100)),
        ("I;16", 25700, "png", (100, 100, 100)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "tif", (255, 0, 0)),
    ],
)
def test_any_colour_mode_becomes_rgb(mode, colour, suffix, expected, tmp_path):
    Image.new(mode, (8, 8), colour).save(tmp_path / f"a.{suffix}")
    assert ImageFiles([str(tmp_path / f"a.{suffix}")]).open(0, 8).getpixel((3, 3)) == expected


def test_each_epoch_is_another_permutation_and_any_position_is_reached_directly():
    order = [visit.example for visit in Draw(0, range(100)).visits(50)]
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert order[:50] != order[50:]
    assert [visit.example for visit in Draw(0, range(48, 53)).visits(50)] == order[48:53]
    assert len({visit.example for visit in Draw(0, range(10**12, 10**12 + 50)).visits(50)}) == 50


def test_the_tokenizer_gives_back_unseen_text_and_keeps_the_end_token():
    tokenizer = Tokenizer(train_tokenizer(["a red circle", "a blue square"], 300))
    text = "a naïve 小狗 😀 <mask>"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode(text, max_length=4)[3:] == [END]


def test_the_feature_cache_survives_an_interruption_and_notices_an_edit(tmp_path):
    digests, computed = [str(index) for index in range(40)], []

    def encode(indices):
        computed.append(indices.start)
        if len(computed) == 2:
            raise KeyboardInterrupt
        return np.array(indices, np.float32).reshape(-1, 1, 1)

    with pytest.raises(KeyboardInterrupt):
        FeatureCache(tmp_path, digests, 16).fill(encode, "features")
    FeatureCache(tmp_path, digests, 16).fill(encode, "features")
    edited = FeatureCache(tmp_path, [*digests[:-1], "edited"], 16)
    edited.fill(encode, "features")
    assert computed == [0, 16, 16, 32, 32]
    assert [edited[index].item() for index in range(40)] == list(range(40))


def test_a_flipped_byte_in_the_feature_cache_is_noticed(tmp_path):
    cache = FeatureCache(tmp_path, ["only"], 16)
    cache.fill(lambda indices: np.ones((1, 2, 3), np.float32), "features")
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes().replace(b"\x80\x3f", b"\x81\x3f", 1))
    with pytest.raises(UserError, match="corrupt"):
        cache[0]
