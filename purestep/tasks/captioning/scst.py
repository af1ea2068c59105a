"""Self-critical sequence training: the policy gradient of CIDEr-D or of other rewards.

Shapes: B images, K samples per image, T tokens.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from purestep.core.functional import mode
from purestep.core.losses import Loss, Mean
from purestep.core.state import TrainState
from purestep.core.trees import Tree, host_can_read
from purestep.data.text.tokenizer import END, PAD, Tokenizer
from purestep.models.captioner import CaptionModel
from purestep.models.decoder import Memory
from purestep.models.decoding import sample
from purestep.scoring.reward import OUT_OF_REACH, Frequencies, Spelling, cider_reward, hash_references
from purestep.tasks.captioning.captioner import ALPHABET, CaptionTask, previous_tokens
from purestep.tasks.common.dataset import Dataset
from purestep.tasks.common.policy_gradient import Group, PolicyGradient
from purestep.tasks.common.rewards import Completion, Rewards, cider_frequencies, with_reward_scores
from purestep.tasks.common.rollouts import FOR_REWARDS, Drawn, Policy, with_rollouts
from purestep.tasks.common.text_rewards import cider_d
from purestep.tasks.common.vision import Inputs
from purestep.tasks.interface import Evaluation, Record, Scores, Setup, Training
from purestep.utils.errors import require
from purestep.utils.words import UNICODE

_PROMPT = [{"role": "user", "content": [{"type": "image"}]}]


@dataclass(frozen=True)
class Scst(PolicyGradient, CaptionTask):
    """Self-critical sequence training: the policy gradient of CIDEr-D, or of `rewards`.

    The `baseline` is the mean reward of the image's other samples, or that of its greedy caption.
    The how-to guide on rewards explains the other fields.
    """

    def dataset(self, setup: Setup) -> Dataset:
        dataset = super().dataset(setup)
        return replace(dataset, kind=dataset.kind._replace(with_columns=bool(self.rewards)))

    def default_metric(self, scores: Scores) -> str:
        return "reward" if self.rewards else self.metric

    def loss(self, spelling: Spelling, frequencies: Frequencies, model: CaptionModel, batch: Inputs) -> Loss:
        """With CIDEr-D alone, sampling, the reward and the loss are one pass that stays on the device."""
        return self._one_pass(spelling, frequencies, model, batch)[0]

    def _one_pass(
        self, spelling: Spelling, frequencies: Frequencies, model: CaptionModel, batch: Inputs
    ) -> tuple[Loss, Tensor, Tensor]:
        """The loss, the sampled tokens [B, K, T] and their rewards [B, K]."""
        # Without dropout, the distribution that is differentiated is the one that was sampled.
        with mode(model.decoder, training=False):
            memories = model.encode(batch)
            drawn = self._sample(model, memories)
            if host_can_read(drawn):
                drawn = drawn[..., : int((drawn != PAD).sum(-1).max())]
            tokens = drawn[:, : self.samples]
            nll = self._negative_log_likelihood(model, memories, tokens)

        words, finished = spelling.words(drawn), (tokens == END).any(-1)
        group = Group(tokens != PAD, finished, cider_reward(words, batch["references"], frequencies))
        loss = self.policy_loss(nll, group, model.decoder.max_length)
        lengths = (words[:, : self.samples] != 0).sum(-1) - finished.long()
        metrics = {**loss.metrics, "caption_length": Mean(lengths.sum(), lengths.numel())}
        return loss._replace(metrics=metrics), tokens, group.rewards[:, : self.samples]

    def _sample(self, model: CaptionModel, memories: list[Memory]) -> Tensor:
        keys = memories[0].keys
        shape = (len(keys), self.samples + self.greedy(), model.decoder.max_length)
        noise = torch.rand(shape, device=keys.device)
        return sample(model.decoder, memories, ALPHABET, noise, self.temperature, greedy=self.greedy())

    def _negative_log_likelihood(self, model: CaptionModel, memories: list[Memory], tokens: Tensor) -> Tensor:
        offsets = ALPHABET.offsets(model.decoder)
        return model.decoder.negative_log_likelihood(
            memories, previous_tokens(tokens), tokens, tokens != PAD, offsets, self.temperature
        )

    def training(self, setup: Setup, model: CaptionModel) -> Training:
        tokenizer, max_length = self.captioner.tokenizer(setup), model.decoder.max_length
        self.text_limit(setup).check(*self.measure(setup))
        if self.rewards or self.kl_weight or not _spells_the_rewards_words(tokenizer):
            return self._training_in_two_passes(setup, model)
        examples = self.dataset(setup).training_examples()
        split = examples.split
        frequencies = Frequencies(
            *(table.to(setup.device) for table in cider_frequencies(setup, lambda: split))
        )
        # Pieces and references are folded alike. A character that is spelled in bytes can't be, in either.
        folds = {ord(each): UNICODE.folded(each) for each in _characters(tokenizer)}
        pieces = (piece.decode(errors="surrogateescape").translate(folds) for piece in tokenizer.spellings)
        # A Chinese character is a word by itself, even where a sample has no space beside it.
        pieces = (f" {piece.strip()} " if " " in UNICODE.cut(piece.strip()) else piece for piece in pieces)
        spelling = Spelling.of([piece.encode(errors="surrogateescape") for piece in pieces], END, max_length)
        spelling = Spelling(*(table.to(setup.device) for table in spelling))
        stage = setup.stage
        rows = split.most_items() if stage.compile or stage.pad_to_multiple else 0
        limit = _longest(map(UNICODE.plain, split.all_items())) if stage.compile else None
        reach = max_length + OUT_OF_REACH

        def batch(step: int, shard: int) -> Inputs:
            inputs, written = examples.drawn(setup.sample_examples(step, shard, len(split)))
            captions = [[UNICODE.plain(text) for text in texts] for texts in written]
            length = stage.padded_length(_longest(chain(*captions)), limit)
            folded = [[text if text.isascii() else text.translate(folds) for text in own] for own in captions]
            return inputs | {"references": hash_references(folded, (rows, length))[..., :reach].contiguous()}

        train_step = setup.make_train_step(
            model, partial(self.loss, spelling, frequencies), loss_per_shard=True
        )
        training = self.usual_training(setup, model, batch, train_step)
        one_pass = partial(self._one_pass, spelling, frequencies)
        return replace(
            training, samples=partial(_samples, setup, model, one_pass, training.example_name, tokenizer)
        )

    def _rewards(self, setup: Setup) -> Rewards:
        return Rewards.of(self.rewards or [cider_d], self.reward_weights, setup, self.dataset(setup).train)

    def _training_in_two_passes(self, setup: Setup, model: CaptionModel) -> Training:
        examples, rewards = self.dataset(setup).training_examples(), self._rewards(setup)
        split = examples.split

        def batch(step: int, shard: int) -> dict[str, Any]:
            visits = setup.sample_examples(step, shard, len(split))
            inputs, captions, flips = examples.drawn_with_flips(visits)
            told = [
                rewards.example("train", split, index, _PROMPT, texts, split.image_columns(index), flip)
                for (index, _), texts, flip in zip(visits, captions, flips, strict=True)
            ]
            return inputs | {FOR_REWARDS: told}

        def draw(model: CaptionModel, batch: Inputs) -> Drawn:
            with mode(model.decoder, training=False):
                tokens = self._sample(model, model.encode(batch))
            return Drawn(batch, tokens, tokens != PAD, (tokens == END).any(-1))

        def score(model: CaptionModel, drawn: Drawn) -> tuple[Tensor, None]:
            with mode(model.decoder, training=False):
                return self._negative_log_likelihood(model, model.encode(drawn.inputs), drawn.tokens), None

        batch(0, 0)  # A reward that can't be called shouldn't wait for this stage's turn.
        policy = Policy(draw, score, self.captioner.tokenizer(setup).caption, model.decoder.max_length)
        return with_rollouts(
            setup, model, self, policy, rewards, partial(self.usual_training, setup, model, batch)
        )

    def evaluation(self, setup: Setup, model: CaptionModel, split: str) -> Evaluation | None:
        evaluation, data = super().evaluation(setup, model, split), self.dataset(setup).split(split)
        if not (evaluation and data and data.item_count() and self.rewards):
            return evaluation
        rewards = self._rewards(setup)

        def completion(index: int, record: Record) -> Completion:
            example = rewards.example(
                split, data, index, _PROMPT, data.items(index), data.image_columns(index)
            )
            tokens = [token for token in record["_tokens"] if token != PAD]
            return Completion(example, record["caption"], tokens, END in tokens)

        return with_reward_scores(evaluation, rewards, completion)


def _samples(
    setup: Setup,
    model: CaptionModel,
    one_pass: Callable[[CaptionModel, Inputs], tuple[Loss, Tensor, Tensor]],
    example_name: Callable[[int], str],
    tokenizer: Tokenizer,
    state: TrainState,
    batch: Tree,
) -> list[Record]:
    """Runs the step again, and keeps what it draws. The step itself never brings that to the host."""
    require(
        not setup.stage.compile, "A compiled step draws its own random numbers, and doesn't show its samples."
    )
    drawn = []

    def loss(model: CaptionModel, shard: Inputs) -> Loss:
        result, *kept = one_pass(model, shard)
        drawn.append([shard["example"], *kept])
        return result

    setup.make_train_step(model, loss, loss_per_shard=True)(state, batch)
    return [
        {
            "example": example_name(example),
            "prompt": "",
            "completions": [
                {"text": tokenizer.caption(ids), "reward": reward, "rewards": {"cider_d": reward}}
                for ids, reward in zip(tokens, rewards, strict=True)
            ],
        }
        for shard in drawn[-len(batch.shards) :]  # The calls before these have checked the loss.
        for example, tokens, rewards in zip(*(each.detach().tolist() for each in shard), strict=True)
    ]


def _spells_the_rewards_words(tokenizer: Tokenizer) -> bool:
    """Returns whether the pieces add up to the words that CIDEr-D compares, as it needs on the device.

    A Thai piece spans several of those words. And a vocabulary's rules may keep punctuation that it drops.
    """
    characters = _characters(tokenizer)
    if UNICODE.runs_on(characters):
        return False
    # Each stands within a word, since both rules strip most punctuation from a word's ends.
    words = (f"a{character}a" for character in characters)
    return all(tokenizer.rules.plain(word) == UNICODE.plain(word) for word in words)


def _characters(tokenizer: Tokenizer) -> str:
    """Those that have a piece of their own."""
    return "".join({each for piece in tokenizer.spellings for each in piece.decode(errors="ignore")})


def _longest(references: Iterable[str]) -> int:
    """In words, of which the reward counts the end as one."""
    return 1 + max(len(text.split()) for text in references)
