"""Self-critical sequence training: the policy gradient of CIDEr-D or of other rewards.

A step samples captions (`sample_captions`), rewards them, and differentiates their likelihood
(`score_captions`). With CIDEr-D alone all of that is one pass that stays on the device. Reward functions in
Python need the texts on the host, so with those the same two methods run in two passes.

Shapes: B images, K samples per image, T tokens, R references per image, L words.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from purestep.core.foreach_kernels import host_can_read
from purestep.core.functional import use_mode
from purestep.core.gradient_shares import measure_row_shares
from purestep.core.losses import Loss, Mean
from purestep.core.state import TrainState
from purestep.core.trees import Tree
from purestep.data.text.tokenizer import END, PAD
from purestep.models.caption_decoding import sample_captions
from purestep.models.caption_model import CaptionModel
from purestep.models.text_decoder import Memory
from purestep.scoring.cider_reward import Frequencies, Spelling, cider_reward
from purestep.tasks.captioning.caption_task import IMAGE_PROMPT, CaptionTask
from purestep.tasks.captioning.captioner import ALPHABET, previous_tokens
from purestep.tasks.captioning.device_reward import build_spelling, can_spell_words, make_reference_hasher
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.policy_gradient import PolicyGradient, RewardedSamples
from purestep.tasks.common.reward_training import label_text_shares, make_two_pass_training
from purestep.tasks.common.rollouts import FOR_REWARDS, Policy, SampledTexts
from purestep.tasks.common.rounds import sample_prompts
from purestep.tasks.common.text_rewards import cider_d, load_cider_frequencies
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.interface import Record, Scores, Setup, Training
from purestep.utils.errors import require

T = TypeVar("T")


class _OnePass(NamedTuple):
    """What the single pass gives: the loss, tokens [B, K, T], rewards [B, K] and -ln p(token) [B, K, T]."""

    loss: Loss
    tokens: Tensor
    rewards: Tensor
    nll: Tensor


@dataclass(frozen=True)
class Scst(PolicyGradient, CaptionTask):
    """Self-critical sequence training: the policy gradient of CIDEr-D, or of other `rewards`.

    The how-to guide on rewards says more about the fields.

    Attributes:
        captioner: the model and its data.
        samples: how many captions are sampled for each image.
        baseline: for the estimator "scst", what a caption's reward is compared with. "leave_one_out" is the
            mean reward of the image's other samples, and "greedy" the reward of its greedy caption.
        temperature: divides the logits, both for sampling and in the loss.
        estimator: "scst", "rloo", "grpo", "gspo", "dr_grpo" or "dapo".
        kl_weight: the weight of a KL penalty against the stage's first weights.
        mask_truncated: whether a caption that has reached the length limit gets no loss.
        rewards: reward functions, which are called as TRL calls them. Without any, the reward is CIDEr-D.
        reward_weights: a weight for each of the `rewards`. By default all are 1.
        updates: how many steps learn from one round of samples, as TRL's `num_iterations`.
        clip_low: in those, how far below 1 the ratio of a new to an old probability may fall before it is
            clipped. None takes 0.2, or 0.0003 for "gspo".
        clip_high: likewise above 1. None takes 0.2, or 0.28 for "dapo" and 0.0004 for "gspo".
        replacements: how often a group whose rewards are all equal may be replaced by that of another
            example. None takes 3 for "dapo", and otherwise 0.

    Example:
        >>> from purestep.tasks.catalogue import Captioner, Scst, SmallCnn, Vision, cider_d, exact_match
        >>> captioner = Captioner(Vision(SmallCnn()))
        >>> as_in_the_paper = Scst(captioner, samples=1, baseline="greedy")
        >>> mixed = Scst(captioner, rewards=[cider_d, exact_match], reward_weights=[1.0, 0.5])
    """

    def dataset(self, setup: Setup) -> Dataset:
        """Returns the images with their captions and, for reward functions, the data's other columns."""
        dataset = super().dataset(setup)
        return replace(dataset, kind=dataset.kind._replace(with_columns=bool(self.rewards)))

    def examples(self, setup: Setup) -> int:
        return super().examples(setup) * self.updates  # An epoch takes each example for a whole round.

    def default_metric(self, scores: Scores) -> str:
        return "reward" if self.rewards else self.metric

    def sample_captions(self, model: CaptionModel, inputs: dict[str, Any]) -> SampledTexts:
        """Draws K captions for each image, and after them the greedy one if that is the baseline.

        Args:
            model: the captioner, with its decoder in eval mode.
            inputs: a shard. If it has "memories" from `model.encode`, the images aren't encoded again.
        """
        memories = _encode_images(model, inputs)
        keys = memories[0].keys
        greedy = self.count_greedy_texts()
        noise = torch.rand((len(keys), self.samples + greedy, model.decoder.max_length), device=keys.device)
        tokens = sample_captions(model.decoder, memories, ALPHABET, noise, self.get_sampling(), greedy)
        return SampledTexts(inputs, tokens, scored=tokens != PAD, finished=(tokens == END).any(-1))

    def score_captions(self, model: CaptionModel, captions: SampledTexts) -> tuple[Tensor, None]:
        """Returns -ln p(token) as float32 [B, K, T], and None in place of the entropy.

        Args:
            model: the captioner, with its decoder in eval mode.
            captions: what `sample_captions` has drawn, without the greedy caption.
        """
        memories = _encode_images(model, captions.inputs)
        offsets = ALPHABET.offsets(model.decoder)
        tokens = captions.tokens
        nll = model.decoder.negative_log_likelihood(
            memories, previous_tokens(tokens), tokens, captions.scored, offsets, self.temperature
        )
        return nll, None

    def training(self, setup: Setup, model: CaptionModel) -> Training:
        tokenizer = self.captioner.tokenizer(setup)
        self.text_limit(setup).check(*self.measure_lengths(setup))
        needs_two_passes = self.rewards or self.kl_weight or self.updates > 1 or self.count_replacements()
        if needs_two_passes or not can_spell_words(tokenizer):
            return self._make_two_pass_training(setup, model)
        return self._make_one_pass_training(setup, model)

    def loss(self, spelling: Spelling, frequencies: Frequencies, model: CaptionModel, batch: Inputs) -> Loss:
        """Returns the loss for CIDEr-D alone, from one pass that samples, rewards and scores.

        Args:
            spelling: turns tokens into words.
            frequencies: the train split's document frequencies.
            model: the captioner.
            batch: a shard, with the words of the "references" as int64 [B, R, L].
        """
        return self._run_one_pass(spelling, frequencies, model, batch).loss

    def _run_one_pass(
        self, spelling: Spelling, frequencies: Frequencies, model: CaptionModel, batch: Inputs
    ) -> _OnePass:
        # Without dropout, the distribution that is differentiated is the one that was sampled.
        with use_mode(model.decoder, training=False):
            drawn = self.sample_captions(model, {"memories": model.encode(batch)})
            length = drawn.tokens.shape[2]
            if host_can_read(drawn.tokens):  # On a GPU, asking for the length would make the host wait.
                length = int(drawn.scored.sum(-1).max())
            captions = drawn.trim(self.samples, length)
            nll, _ = self.score_captions(model, captions)

        words = spelling.words(drawn.tokens[..., :length])  # The greedy caption needs a reward too.
        rewards = cider_reward(words, batch["references"], frequencies)
        rewarded_samples = RewardedSamples(captions.scored, captions.finished, rewards)
        loss = self.policy_loss(nll, rewarded_samples, model.decoder.max_length)
        # The reward counts a caption's end as a word.
        word_counts = (words[:, : self.samples] != 0).sum(-1) - captions.finished.long()
        metrics = {**loss.metrics, "caption_length": Mean(word_counts.sum(), word_counts.numel())}
        return _OnePass(loss._replace(metrics=metrics), captions.tokens, rewards[:, : self.samples], nll)

    def _make_one_pass_training(self, setup: Setup, model: CaptionModel) -> Training:
        tokenizer = self.captioner.tokenizer(setup)
        examples = self.dataset(setup).training_examples()
        host_frequencies = load_cider_frequencies(setup, lambda: examples.split)
        frequencies = Frequencies(*(table.to(setup.device) for table in host_frequencies))
        spelling = build_spelling(tokenizer, model.decoder.max_length, setup.device)
        hash_captions = make_reference_hasher(
            tokenizer, examples.split, setup.stage, model.decoder.max_length
        )

        def batch(step: int, shard: int) -> Inputs:
            visits = setup.sample_examples(step, shard, len(examples))
            inputs, captions = examples.load_training_inputs(visits)
            return inputs | {"references": hash_captions(captions)}

        loss_fn = partial(self.loss, spelling, frequencies)
        train_step = setup.make_train_step(model, loss_fn, loss_per_shard=True)
        training = self.usual_training(setup, model, batch, train_step)
        one_pass = partial(self._run_one_pass, spelling, frequencies)
        replay_samples = partial(
            _replay_samples, setup, model, one_pass, training.example_name, tokenizer.caption
        )

        def compute_loss_and_nll(model: CaptionModel, shard: Inputs) -> tuple[Loss, Tensor]:
            result = one_pass(model, shard)
            return result.loss, result.nll

        def measure_shares(state: TrainState, batch: Tree) -> list[Record]:
            groups = replay_samples(state, batch)
            indices = [index for shard in batch.shards for index in shard["example"].tolist()]
            shares = measure_row_shares(train_step, state, batch, compute_loss_and_nll)
            return label_text_shares(indices, groups, shares)

        return replace(training, samples=replay_samples, shares=measure_shares)

    def _make_two_pass_training(self, setup: Setup, model: CaptionModel) -> Training:
        examples = self.dataset(setup).training_examples()
        split = examples.split
        rewards = Rewards.from_functions(self.rewards or [cider_d], self.reward_weights, setup, lambda: split)

        def batch(step: int, shard: int) -> dict[str, Any]:
            visits = sample_prompts(setup, self, step, shard, len(examples))
            inputs, captions, flips = examples.load_training_inputs_and_flips(visits)
            descriptions = []
            for (index, _), references, is_mirrored in zip(visits, captions, flips, strict=True):
                columns = split.image_columns(index)
                descriptions.append(
                    rewards.describe_example(
                        "train", split, index, IMAGE_PROMPT, references, columns, is_mirrored
                    )
                )
            return inputs | {FOR_REWARDS: descriptions}

        batch(0, 0)  # A reward that can't be called shouldn't wait for this stage's turn.
        policy = Policy(
            sample=partial(self._call_without_noise, self.sample_captions),
            score=partial(self._call_without_noise, self.score_captions),
            decode=self.captioner.tokenizer(setup).caption,
            max_length=model.decoder.max_length,
        )
        make_training = partial(self.usual_training, setup, model, batch)
        return make_two_pass_training(setup, model, self, policy, rewards, make_training)

    def _call_without_noise(
        self, function: Callable[[CaptionModel, Any], T], model: CaptionModel, inputs: Any
    ) -> T:
        """Turns the decoder's dropout off, so that the differentiated distribution is the sampled one.

        The encoder's dropout and BatchNorm are the same in both passes only for one update of one batch. With
        further updates or with replacements, the encoder is in eval mode too.
        """
        has_other_passes = self.updates > 1 or self.count_replacements()
        with use_mode(model if has_other_passes else model.decoder, training=False):
            return function(model, inputs)


def _encode_images(model: CaptionModel, inputs: dict[str, Any]) -> list[Memory]:
    """Returns what the decoder attends to, and computes that only if `inputs` doesn't hold it."""
    if "memories" in inputs:
        return inputs["memories"]
    return model.encode(inputs)


def _replay_samples(
    setup: Setup,
    model: CaptionModel,
    one_pass: Callable[[CaptionModel, Inputs], _OnePass],
    example_name: Callable[[int], str],
    decode: Callable[[list[int]], str],
    state: TrainState,
    batch: Tree,
) -> list[Record]:
    """Runs a step of one pass again, and returns its captions, which the step itself leaves on the device."""
    require(
        not setup.stage.compile, "A compiled step draws its own random numbers, and doesn't show its samples."
    )
    calls = []

    def recording_loss(model: CaptionModel, shard: Inputs) -> Loss:
        loss, tokens, rewards, _ = one_pass(model, shard)
        calls.append((shard["example"], tokens, rewards))
        return loss

    setup.make_train_step(model, recording_loss, loss_per_shard=True)(state, batch)
    groups: list[Record] = []
    for call in calls[-len(batch.shards) :]:  # The calls before these have checked the loss.
        examples, tokens, rewards = (tensor.detach().tolist() for tensor in call)
        for example, image_tokens, image_rewards in zip(examples, tokens, rewards, strict=True):
            completions = [
                {"text": decode(caption), "reward": reward, "rewards": {"cider_d": reward}}
                for caption, reward in zip(image_tokens, image_rewards, strict=True)
            ]
            groups.append({"example": example_name(example), "prompt": "", "completions": completions})
    return groups
