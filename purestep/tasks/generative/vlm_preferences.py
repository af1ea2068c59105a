"""Tunes a pretrained model to prefer chosen answers to rejected ones, by direct preference optimization.

The reference's log-probabilities of a pair are computed at its first use, and then kept in the state.

Shapes: B pairs, T answer tokens, N training examples. An axis of 2 has the chosen answer, then the rejected.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.core.digests import tree_digest
from purestep.core.functional import use_mode
from purestep.core.gradient_shares import measure_row_shares
from purestep.core.losses import Loss, Mean
from purestep.core.shards import Sharded
from purestep.core.state import TRANSIENT, TrainState
from purestep.core.step import Metrics, TrainStep, choose_step
from purestep.core.trees import Params, Tree, list_tensors
from purestep.models.pretrained.answering import compute_log_probs, encode_images
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.prompts import Answers, Prompt, pad_answers
from purestep.tasks.common.two_passes import (
    REFERENCE,
    ForwardPass,
    add_extras,
    copy_as_reference,
    enumerate_shards,
    gather_rows,
    keep_as_transient,
    with_reference_weights,
)
from purestep.tasks.generative.preference_losses import PREFERENCE_LOSSES, measure_pairs
from purestep.tasks.generative.scorer import Batch
from purestep.tasks.generative.vlm_task import VlmTask, list_trained_in_tower, without_step_graphs
from purestep.tasks.interface import Evaluation, Record, Scores, Setup, Training
from purestep.utils.errors import require, require_choice

_NO_KEY = -1


class _Pairs(NamedTuple):
    """Some prompts with their two answers.

    Attributes:
        prompts: B of them, without targets.
        answers: with tensors [B, 2, T].
        reference: float32 [B, 2], the reference's ln p of each answer, once that is known.
    """

    prompts: list[Prompt]
    answers: Answers
    reference: Tensor | None = None


@dataclass(frozen=True)
class VlmPreferences(VlmTask):
    """Direct preference optimization (DPO) of a pretrained model, on pairs of a chosen and a rejected answer.

    The reference is the stage's first weights. The validation loss picks the best checkpoint.

    Attributes:
        vlm: the model and its data, whose kind is "preferences".
        loss: "sigmoid", which is DPO's own, or "ipo".
        beta: the higher it is, the closer the model stays to the reference.

    Example:
        >>> from purestep.tasks.catalogue import RandomVlm, Vlm, VlmPreferences
        >>> task = VlmPreferences(Vlm(RandomVlm(), kind="preferences"), loss="ipo", beta=0.5)
    """

    loss: str = "sigmoid"
    beta: float = 0.1

    maximize = False

    def __post_init__(self) -> None:
        require(self.vlm.kind == "preferences", "VlmPreferences needs Vlm.kind='preferences'.")
        require_choice("VlmPreferences.loss", self.loss, tuple(PREFERENCE_LOSSES))
        require(0 < self.beta < math.inf, "VlmPreferences.beta must be above 0.")

    def keeps_reference(self) -> bool:
        return True

    def _make_pair_reader(self, setup: Setup, model: Any, split: str) -> Callable[[Sequence[int]], _Pairs]:
        """Returns the function that encodes the pairs at some indices of a split."""
        examples = self.vlm.get_examples(setup, split)
        assert examples is not None
        chat, limit = self.vlm.get_chat(setup), self.vlm.get_token_limit(setup)
        encode = self.make_encoder(setup, model, split)

        def read_pairs(indices: Sequence[int]) -> _Pairs:
            prompts, answer_groups = [], []
            for index in indices:
                example = examples[index]
                answers = chat.encode_pair(example.conversation, example.references + example.rejected)
                prompt, answers = limit.apply(example, encode(example, example.conversation), answers)
                prompts.append(prompt)
                answer_groups.append(answers)
            return _Pairs(prompts, pad_answers(answer_groups, setup.stage.padded_length))

        return read_pairs

    def _measure(self, log_probs: Tensor, pairs: _Pairs) -> dict[str, Tensor]:
        """Returns each pair's "loss" and its metrics, float32 [B], for the model's `log_probs` [B, 2]."""
        assert pairs.reference is not None
        log_ratios = log_probs - pairs.reference
        losses = PREFERENCE_LOSSES[self.loss](log_ratios, pairs.answers.scored.sum(-1), self.beta)
        return {"loss": losses, **measure_pairs(log_ratios, self.beta)}

    def training(self, setup: Setup, model: Any) -> Training:
        size = len(self.vlm.get_training_examples(setup))
        paths = self.vlm.get_fast_paths(setup)
        read_pairs = self._make_pair_reader(setup, model, "train")
        trains_tower = bool(list_trained_in_tower(setup, model))
        encode = ForwardPass.of(setup, model, lambda model, pairs: _encode_images(model, paths, pairs))
        score = ForwardPass.of(setup, model, lambda model, pairs: _sum_log_probs(model, paths, pairs))

        def make_batch(step: int, shard: int) -> Batch:
            indices = [visit.example for visit in setup.sample_examples(step, shard, size)]
            pairs = read_pairs(indices)
            return {
                "example": torch.tensor(indices),
                "prompts": pairs.prompts,
                "answers": pairs.answers,
                "keys": torch.tensor(_list_keys(pairs)),
            }

        def add_reference(state: TrainState, shard: Batch) -> _Pairs:
            pairs = _Pairs(shard["prompts"], shard["answers"])
            if not trains_tower:  # Its features then serve the reference and the gradient pass.
                pairs = encode(state, state.rng, pairs)
            stored = {name: table[shard["example"]] for name, table in state.extras[TRANSIENT].items()}
            is_known = stored["keys"] == shard["keys"]
            if is_known.all():
                return pairs._replace(reference=stored["log_probs"])
            computed = score(with_reference_weights(state), state.rng, pairs)
            return pairs._replace(reference=torch.where(is_known[:, None], stored["log_probs"], computed))

        def compute_loss(model: Any, pairs: _Pairs) -> tuple[Loss, Tensor]:
            log_probs = _sum_log_probs(model, paths, pairs)
            means = {name: Mean(x.sum(), len(x)) for name, x in self._measure(log_probs, pairs).items()}
            return Loss({"loss": means.pop("loss")}, means), log_probs

        # Its shards hold the reference's results, so no check could join two of them.
        update = without_step_graphs(setup).make_train_step(
            model, lambda model, pairs: compute_loss(model, pairs)[0], loss_per_shard=True
        )

        def step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
            shards = enumerate_shards(setup, batch)
            all_pairs = [add_reference(state, shard) for _, shard in shards]
            state, metrics = choose_step(update, donate=donate)(state, Sharded(all_pairs))
            rows_by_shard: dict[int, Any] = {
                index: {"example": shard["example"], "keys": shard["keys"], "log_probs": pairs.reference}
                for (index, shard), pairs in zip(shards, all_pairs, strict=True)
            }
            tables = _enter_rows(state.extras[TRANSIENT], gather_rows(setup, rows_by_shard))
            return keep_as_transient(state, metrics, tables), metrics

        def measure_shares(state: TrainState, batch: Tree) -> list[Record]:
            shards = [shard for _, shard in enumerate_shards(setup, batch)]
            all_pairs = Sharded([add_reference(state, shard) for shard in shards])
            shares = measure_row_shares(update, state, all_pairs, compute_loss)
            indices = [index for shard in shards for index in shard["example"].tolist()]
            return [
                {"example": index} | share._asdict() for index, share in zip(indices, shares, strict=True)
            ]

        def make_extras(state: TrainState) -> dict[str, Tree]:
            tables = {
                "keys": torch.full((size,), _NO_KEY, device=state.device()),
                "log_probs": torch.zeros(size, 2, device=state.device()),
            }
            return copy_as_reference(state) | {TRANSIENT: tables}

        training = self.make_training(setup, model, make_batch, TrainStep(step, is_checked=True))
        return replace(add_extras(training, make_extras), shares=measure_shares)

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        examples = self.vlm.get_examples(setup, split)
        if examples is None:
            return None
        paths = self.vlm.get_fast_paths(setup)
        read_pairs = self._make_pair_reader(setup, model, split)
        score = self.make_eval_step(setup, model, lambda model, pairs: _sum_log_probs(model, paths, pairs))
        # A stage's reference never changes, so each chunk's results serve all its validations.
        references_by_chunk: dict[str, Tensor] = {}

        def make_batch(indices: range) -> tuple[_Pairs, str]:
            pairs = read_pairs(indices)
            return pairs, repr(_list_keys(pairs))

        def eval_step(state: TrainState, batch: tuple[_Pairs, str]) -> dict[str, Tensor]:
            pairs, chunk = batch
            log_probs = score(state, pairs)
            per_token = log_probs / pairs.answers.scored.sum(-1).clamp(min=1)
            outputs = {"chosen_loss": -per_token[:, 0], "rejected_loss": -per_token[:, 1]}
            if REFERENCE not in (state.extras or {}):  # An export has none.
                return outputs
            if chunk not in references_by_chunk:
                references_by_chunk[chunk] = score(with_reference_weights(state), pairs)
            return self._measure(log_probs, pairs._replace(reference=references_by_chunk[chunk])) | outputs

        def make_records(indices: range, outputs: dict[str, Tensor]) -> list[Record]:
            columns = {name: values.tolist() for name, values in outputs.items()}
            records = []
            for row, index in enumerate(indices):
                scores = {name: values[row] for name, values in columns.items()}
                records.append(examples.identify(index) | scores | {"_scores": scores})
            return records

        of_pairs = Evaluation(
            len(examples),
            make_batch,
            eval_step,
            make_records,
            _average_records,
            example_scores=_list_accuracies,
        )
        of_texts = super().evaluation(setup, model, split) if setup.stage.scoring else None
        return _join_evaluations(of_pairs, of_texts) if of_texts else of_pairs


def _encode_images(model: Any, paths: FastPaths, pairs: _Pairs) -> _Pairs:
    with use_mode(model, training=False):
        return pairs._replace(prompts=encode_images(model, paths, pairs.prompts))


def _sum_log_probs(model: Any, paths: FastPaths, pairs: _Pairs) -> Tensor:
    """Returns ln p of each answer, float32 [B, 2]. Dropout is off, or it would count as a preference."""
    with use_mode(model, training=False):
        return compute_log_probs(model, paths, pairs.prompts, pairs.answers).answers.sum(-1)


def _list_keys(pairs: _Pairs) -> list[int]:
    """Returns a number for each pair's content, so that a fork on other data takes no stale reference."""
    keys = []
    for prompt, tokens, scored in zip(pairs.prompts, pairs.answers.tokens, pairs.answers.scored, strict=True):
        digest = tree_digest([*list_tensors(prompt), tokens[0][scored[0]], tokens[1][scored[1]]])
        keys.append(int(digest[:15], 16))
    return keys


def _enter_rows(tables: Params, rows: Params) -> Params:
    """Returns the `tables` [N, ...] with each of the `rows` [B, ...] at the place of its "example"."""
    # A small data set may give a batch one example twice, and the last one counts.
    rows_by_example = {example: row for row, example in enumerate(rows["example"].tolist())}
    chosen = torch.tensor(list(rows_by_example.values()), device=rows["example"].device)
    return {
        name: table.index_copy(0, rows["example"][chosen], rows[name][chosen])
        for name, table in tables.items()
    }


def _average_records(records: list[Record]) -> Scores:
    names = records[0]["_scores"]
    return {name: math.fsum(record["_scores"][name] for record in records) / len(records) for name in names}


def _list_accuracies(records: list[Record]) -> tuple[str, list[float]]:
    return "preference_accuracy", [record.get("preference_accuracy", math.nan) for record in records]


def _join_evaluations(of_pairs: Evaluation, of_texts: Evaluation) -> Evaluation:
    """Returns the evaluation of generated texts, with the records and the scores of the pairs added."""

    def eval_step(state: TrainState, batch: Tree) -> Tree:
        return of_pairs.eval_step(state, batch[0]), of_texts.eval_step(state, batch[1])

    def make_records(indices: range, outputs: Tree) -> list[Record]:
        both = zip(of_pairs.records(indices, outputs[0]), of_texts.records(indices, outputs[1]), strict=True)
        return [pair | text for pair, text in both]

    return replace(
        of_texts,
        batch=lambda indices: (of_pairs.batch(indices), of_texts.batch(indices)),
        eval_step=eval_step,
        records=make_records,
        score=lambda records: of_texts.score(records) | of_pairs.score(records),
    )
