"""Captioning by cross-entropy: predict each next token of the references."""

from dataclasses import dataclass

from purestep.core.errors import require_whole
from purestep.core.losses import Mean
from purestep.data.tokenizer import PAD
from purestep.models.captioner import CaptionModel
from purestep.tasks.captioner import CaptionTask, padded_tokens, previous_tokens
from purestep.tasks.interface import Setup, Training
from purestep.tasks.vision import Inputs


def cross_entropy(model: CaptionModel, batch: Inputs) -> Mean:
    """The mean over the real tokens of `targets`, int64 [B, K, T]: K captions for each of B images."""
    targets, scored = batch["targets"], batch["targets"] != PAD
    surprisal = model.decoder.surprisal(model.encode(batch), previous_tokens(targets), targets, scored)
    return Mean(surprisal.sum(), scored.sum())


@dataclass(frozen=True)
class Captioning(CaptionTask):
    """Each visit of an image trains on up to `captions_per_image` of its captions, with one encoder pass."""

    captions_per_image: int = 5

    def __post_init__(self) -> None:
        require_whole("Captioning.captions_per_image", self.captions_per_image)

    def training(self, setup: Setup, model: CaptionModel) -> Training:
        split, tokenizer, load = self.train_split(setup), self.tokenizer(setup), self.make_loader(setup)
        max_length, most = self.captioner.max_length, min(self.captions_per_image, split.most_captions())
        shape = (most, max_length) if setup.stage.compile else (0, 0)

        def batch(step: int, shard: int) -> Inputs:
            visits = setup.visits(step, shard, len(split))
            inputs, captions = load(visits)
            chosen = [
                [tokenizer.encode(texts[row], max_length) for row in visit.rng.permutation(len(texts))[:most]]
                for visit, texts in zip(visits, captions, strict=True)
            ]
            return inputs | {"targets": padded_tokens(chosen, shape)}

        train_step = setup.make_train_step(model, cross_entropy)
        return Training(lambda: setup.init_state(model), batch, train_step, self.example_name(setup))
