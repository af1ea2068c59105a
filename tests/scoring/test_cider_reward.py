import json
import random
from collections import defaultdict

import pytest
import torch

from purestep.data.scenes import scenes
from purestep.data.text.tokenizer import END, SPECIALS, Tokenizer, plain_words, train_tokenizer
from purestep.scoring.cider_reward import Frequencies, Spelling, cider_reward, hash_references
from purestep.tasks.captioning.captioner import pad_captions
from tests.scoring.plain_cider import PlainCider

LENGTH = 24


def check_against_plain_cider(corpus, pieces):
    rng = random.Random(0)
    corpus = [[plain_words(text) for text in image[: rng.randint(1, 7)]] for image in corpus]
    tokenizer = Tokenizer(train_tokenizer((text for image in corpus for text in image), pieces))

    def samples_for(image):
        good, other = (tokenizer.encode(rng.choice(texts), LENGTH) for texts in (image, rng.choice(corpus)))
        by_bytes = [SPECIALS + byte for byte in f" {image[0]}".encode()][: LENGTH - 1]
        noise = [rng.randrange(SPECIALS, len(tokenizer)) for _ in range(LENGTH)]
        return [
            good,
            other,
            (good[:-1] * LENGTH)[:LENGTH],
            [*good[:3], *other[2:]][:LENGTH],
            [END],
            [*by_bytes, END],
            noise,
        ]

    images = corpus[:60]
    samples = [samples_for(image) for image in images]
    words = Spelling.of(tokenizer.spellings, END, LENGTH).words(pad_captions(samples))
    got = cider_reward(words, hash_references(images), Frequencies.of(corpus))

    def as_words(tokens):
        ended = END in tokens
        return (
            tokenizer.decode(tokens).split(" ")[: None if tokenizer.decode(tokens) else 0] + ["<end>"] * ended
        )

    corpus = [[[*text.split(), "<end>"] for text in image] for image in corpus]
    plain = PlainCider(corpus)
    expected = [
        plain.rewards([as_words(tokens) for tokens in group], corpus[i]) for i, group in enumerate(samples)
    ]
    assert got.max() > 3
    torch.testing.assert_close(got.double(), torch.tensor(expected, dtype=torch.float64), atol=1e-5, rtol=0)


@pytest.mark.parametrize("pieces", [300, 400])
def test_the_reward_equals_plain_cider_on_scenes(pieces):
    check_against_plain_cider([scenes.describe(scenes.make_scene("train", i)) for i in range(200)], pieces)


@pytest.mark.parametrize("images", [500, pytest.param(5000, marks=pytest.mark.long)])
def test_the_reward_equals_plain_cider_on_coco(images, real_data):
    by_image = defaultdict(list)
    for row in json.loads((real_data / "scoring/captions_val2017.json").read_text())["annotations"]:
        by_image[row["image_id"]].append(row["caption"])
    check_against_plain_cider(list(by_image.values())[:images], 1000)
