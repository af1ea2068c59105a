"""Captioning by cross-entropy: predict each next token of the references.

To follow a CSV file to a batch, start at `make_batch_fn`, and go on in `tasks/common/image_examples.py`.

Shapes: B images in a shard, K captions per image, T tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass

from purestep.core.gradients import CountFn
from purestep.core.losses import Loss
from purestep.models.caption_model import CaptionModel
from purestep.tasks.captioning.caption_task import CaptionTask
from purestep.tasks.captioning.captioner import pad_captions
from purestep.tasks.common.example_losses import sum_over_examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.interface import Setup, Training
from purestep.utils.errors import require_int


@dataclass(frozen=True)
class Captioning(CaptionTask):
    """Captioning by cross-entropy.

    Attributes:
        captioner: the model and its data.
        captions_per_image: each use of an image trains on up to so many of its captions, which are chosen at
            random and share one pass through the encoder.

    Example:
        >>> from purestep.tasks.catalogue import Captioner, Captioning, SmallCnn, Vision
        >>> task = Captioning(Captioner(Vision(SmallCnn())), captions_per_image=2)
        >>> task.metric
        'cider'
    """

    captions_per_image: int = 5

    def __post_init__(self) -> None:
        require_int("Captioning.captions_per_image", self.captions_per_image)

    def make_batch_fn(self, setup: Setup) -> Callable[[int, int], Inputs]:
        """Returns the function `batch(step, shard)`, which builds one shard of a step's batch.

        The driver calls it for each of a process's shards, and moves them to the device. The step gets them
        as the list `batch.shards`, and calls `loss` on each. A shard is a dictionary:

        - "pixels", uint8 [B, height, width, 3], or "features", float32 [B, regions, width], if those are
          cached or precomputed.
        - "targets", int64 [B, K, T]: the captions' tokens, each followed by END and then by PAD.
        - "example", int64 [B]: the images' indices in the train split.
        """
        # `setup.data` is the path from --data. This calls `Data.load` on it, once for all stages, and wraps
        # the split "train" as `Examples`.
        examples = self.dataset(setup).training_examples()
        tokenizer = self.captioner.tokenizer(setup)  # SentencePiece, trained on that split's captions
        max_length = self.text_limit(setup).most  # in tokens. It cuts only if Captioner.max_length is set.
        captions_per_image = min(self.captions_per_image, examples.split.most_items())
        # A step that is compiled or captured is fastest with few different shapes, so there K never varies.
        stage = setup.stage
        least_captions = captions_per_image if stage.compile or stage.pad_to_multiple else 0

        def batch(step: int, shard: int) -> Inputs:
            # Each epoch is a new shuffle, which follows from the seed. A visit is an image's index in this
            # shard's part of it, with a generator for all that is random about this use of the image.
            visits = setup.sample_examples(step, shard, len(examples))

            # The images as tensors, and for each the list of its captions as they were read.
            inputs, captions = examples.load_training_inputs(visits)

            tokens = []
            for visit, image_captions in zip(visits, captions, strict=True):
                chosen = visit.rng.permutation(len(image_captions))[:captions_per_image]
                # In lower case, and without punctuation.
                plain_texts = [tokenizer.rules.plain_words(image_captions[index]) for index in chosen]
                tokens.append([tokenizer.encode(text, max_length) for text in plain_texts])

            longest = max(len(caption) for image_tokens in tokens for caption in image_tokens)
            length = stage.padded_length(longest, max_length)
            return inputs | {"targets": pad_captions(tokens, (least_captions, length))}

        return batch

    def loss(self, model: CaptionModel, batch: Inputs) -> Loss:
        """Returns the cross-entropy of `model`, as a mean over the tokens of `batch["targets"]` but PAD."""
        return sum_over_examples(self.loss_per_image(model, batch))

    def make_count_fn(self) -> CountFn | None:
        """Returns None: a loss of one term needs no counts beforehand, which saves processes an exchange."""
        return None

    def training(self, setup: Setup, model: CaptionModel) -> Training:
        batch = self.make_batch_fn(setup)
        self.text_limit(setup).check(*self.measure_lengths(setup))
        train_step = setup.make_train_step(model, self.loss, self.make_count_fn())
        return self.usual_training(setup, model, batch, train_step)
