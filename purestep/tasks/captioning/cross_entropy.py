"""Captioning by cross-entropy: predict each next token of the references."""

from dataclasses import dataclass
from itertools import chain

from purestep.core.gradients import CountFn
from purestep.core.losses import Loss
from purestep.models.captioner import CaptionModel
from purestep.tasks.captioning.captioner import CaptionTask, padded_tokens
from purestep.tasks.common.terms import summed
from purestep.tasks.common.vision import Inputs
from purestep.tasks.interface import Setup, Training
from purestep.utils.errors import require_int


@dataclass(frozen=True)
class Captioning(CaptionTask):
    """Captioning by cross-entropy.

    Each use of an image trains on up to `captions_per_image` of its captions, with one encoder pass.
    """

    captions_per_image: int = 5

    def __post_init__(self) -> None:
        require_int("Captioning.captions_per_image", self.captions_per_image)

    def loss(self, model: CaptionModel, batch: Inputs) -> Loss:
        """The mean over the real tokens of `targets`, int64 [B, K, T]: K captions for each of B images."""
        return summed(self.likelihood(model, batch))

    def count_fn(self) -> CountFn | None:
        """A loss of one term needs none, which saves an exchange between the processes."""
        return None

    def training(self, setup: Setup, model: CaptionModel) -> Training:
        split, tokenizer = self.dataset(setup).train(), self.captioner.tokenizer(setup)
        load, limit = self.make_loader(setup), self.text_limit(setup)
        limit.check(*self.measure(setup))
        max_length, most = limit.most, min(self.captions_per_image, split.most_items())
        stage = setup.stage
        rows = most if stage.compile or stage.pad_to_multiple else 0

        def batch(step: int, shard: int) -> Inputs:
            visits = setup.sample_examples(step, shard, len(split))
            inputs, captions = load(visits)
            chosen = [
                [tokenizer.encode(texts[row], max_length) for row in visit.rng.permutation(len(texts))[:most]]
                for visit, texts in zip(visits, captions, strict=True)
            ]
            length = stage.padded_length(max(map(len, chain(*chosen))), max_length)
            return inputs | {"targets": padded_tokens(chosen, (rows, length))}

        return self.usual_training(
            setup, model, batch, setup.make_train_step(model, self.loss, self.count_fn())
        )
