"""Gapped Text: which gap of a passage was a fragment cut from, if any?

Shapes: B examples, T tokens, G gaps, M chosen tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.losses import Loss
from purestep.data.corpus import read_corpus
from purestep.data.dataset import Data
from purestep.data.text.gaps import GAP, Gapped, cut_gaps, generated_files, read_generated
from purestep.data.text.masking import Masked, mask_tokens
from purestep.data.text.vocabulary import Vocabulary
from purestep.tasks.common.example_losses import (
    IGNORED,
    cross_entropy_and_accuracy,
    example_means,
    mean_scores,
    per_example_mean,
    sum_over_examples,
    sums_per_example,
)
from purestep.tasks.common.sequences import gather_positions, pad_rows
from purestep.tasks.common.supervised import make_evaluation_rngs
from purestep.tasks.common.task_splits import text_digest
from purestep.tasks.common.text_encoder import Text
from purestep.tasks.common.text_limits import Lengths, TextLimit, quote_start
from purestep.tasks.common.text_pairs import EpochFiles, add_gap_token_, encoder_inputs, pad_text_pairs
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Setup, Sources, Task, Training
from purestep.utils.errors import require, require_int
from purestep.utils.files import read_text
from purestep.utils.packed_strings import PackedStrings

Batch = dict[str, Tensor]

_CHOSEN_FRACTION = 0.15  # of the tokens, for masked language modelling


@dataclass(frozen=True)
class GappedText(Task):
    """The task of picking the gap in a passage that a fragment was cut from.

    The data is plain text, from which examples are cut anew in each epoch, or files of generated examples.

    Attributes:
        text: the text encoder and its tokenizer.
        data: how the data is read and split.
        passage_words: the number of words in a passage of plain text.
        gaps: how many fragments are cut out of such a passage.
        fragment_words: a fragment's least and most words.
        mlm_weight: above 0, it adds masked language modelling with this weight, by the encoder's own head.

    Example:
        >>> from purestep.tasks.catalogue import GappedText, Text
        >>> task = GappedText(Text("bert-base-uncased"), passage_words=100, fragment_words=(3, 10))
    """

    text: Text = field(default_factory=Text)
    data: Data = field(default_factory=Data)
    passage_words: int = 200
    gaps: int = 3
    fragment_words: tuple[int, int] = (5, 20)
    mlm_weight: float = 0.0

    metric = "accuracy"
    maximize = True
    example_query = (("path", "passage.txt"), ("text", "a fragment"))

    def __post_init__(self) -> None:
        require_int("GappedText.gaps", self.gaps)
        require(
            len(self.fragment_words) == 2 and 1 <= self.fragment_words[0] <= self.fragment_words[1],
            "GappedText.fragment_words must be a fragment's least and most words, such as (5, 20).",
        )
        require_int(
            "For these fragments, GappedText.passage_words",
            self.passage_words,
            self.gaps * (self.fragment_words[1] + 1) + 1,
        )
        require(self.mlm_weight >= 0, "GappedText.mlm_weight must be 0 or more.")

    def _read_splits(self, setup: Setup) -> dict[str, list[PackedStrings]]:
        """Returns each split's files. A file holds passages or, if they were generated, packed examples."""

        def read() -> dict[str, list[PackedStrings]]:
            if generated := generated_files(setup.data):
                splits = {name: list(map(read_generated, paths)) for name, paths in generated.items()}
                return _remove_held_out_from_training(splits)
            corpus = read_corpus(setup.data, self.passage_words, self.data)
            return {name: [passages] for name, passages in corpus.items()}

        require(list(setup.stage.train_on) == ["train"], "GappedText trains on the train split alone.")
        return setup.memoize(("gapped", self.passage_words, self.data), read)

    def _make_example_fn(self, setup: Setup) -> Callable[[PackedStrings, int, np.random.Generator], Gapped]:
        """Returns a function from a file, an index in it and a generator to an example."""
        if generated_files(setup.data):
            return lambda texts, index, rng: Gapped.unpack(texts[index])
        return lambda texts, index, rng: cut_gaps(texts, index, self.gaps, self.fragment_words, rng)

    def examples(self, setup: Setup) -> int:
        files = self._read_splits(setup)["train"]
        return round(sum(map(len, files)) / len(files))

    def sources(self, setup: Setup) -> Sources:
        """Returns digests of the examples, by which a resume notices other data."""
        sources = {}
        for split, files in self._read_splits(setup).items():
            for number, texts in enumerate(files, 1):
                sources[f"{split}/{number}"] = {"text": text_digest(list(texts))}
        return sources

    def example_digests(self, setup: Setup, split: str) -> list[list[str]]:
        files = self._read_splits(setup).get(split, [])
        return [[text_digest(text)] for text in chain(*files)]

    def _vocabulary(self, setup: Setup) -> Vocabulary:
        def read_training_texts() -> Iterable[str]:
            first_file = self._read_splits(setup)["train"][0]
            if not generated_files(setup.data):
                return first_file
            examples = map(Gapped.unpack, first_file)
            return chain.from_iterable([example.fragment, *example.parts] for example in examples)

        return self.text.vocabulary(setup, read_training_texts)

    def _measure_lengths(self, setup: Setup, split: str = "all") -> list[Lengths]:
        """Returns the lengths of the examples in each file of a split."""
        vocabulary = self._vocabulary(setup)

        def measure_file(split_name: str, texts: PackedStrings) -> Lengths:
            if generated_files(setup.data):
                return _measure_generated(f"{split_name} examples", texts, vocabulary)
            tokens = _bound_example_lengths(texts, vocabulary, self.gaps, self.fragment_words[1])
            title = f"{split_name} passages (with the longest fragment)"
            return Lengths(title, tokens, lambda index: quote_start(texts[index]))

        groups = []
        for name, files in self._read_splits(setup).items():
            if split in (name, "all"):
                for number, texts in enumerate(files):
                    memo_key = ("lengths", setup.stage.name, name, number)
                    groups.append(setup.memoize(memo_key, partial(measure_file, name, texts)))
        return groups

    def _text_limit(self, setup: Setup) -> TextLimit:
        return self.text.text_limit(setup, partial(self._measure_lengths, setup))

    def model(self, setup: Setup) -> nn.ModuleDict:
        vocabulary = self._vocabulary(setup)
        kind = "AutoModelForMaskedLM" if self.mlm_weight else "AutoModel"
        encoder = self.text.build_network(setup, vocabulary, kind, self._text_limit(setup).longest)
        add_gap_token_(encoder, vocabulary)
        return nn.ModuleDict({"encoder": encoder, "gap_score": nn.Linear(encoder.config.hidden_size, 1)})

    def _make_batch(
        self, setup: Setup, examples: Sequence[Gapped], rngs: Sequence[np.random.Generator] | None = None
    ) -> Batch:
        """Returns the tensors of `pad_text_pairs`, with the "gaps" and the right one's index as "target" [B].

        "gaps" [B, 1 + G] has the position of the first token, which stands for no gap, then that of each gap,
        and then -1. If there are `rngs` to mask words with, "places" and "words" [B, M] are the chosen ones.
        """
        vocabulary = self._vocabulary(setup)
        limit = self._text_limit(setup)
        rows = [_tokenize(example, vocabulary, limit.most) for example in examples]
        gaps = []
        for row in rows:
            gaps.append([0] + [position for position, token in enumerate(row) if token == vocabulary.size])
        batch = {
            "gaps": pad_rows(gaps, -1, setup.stage.padded_length(max(map(len, gaps)))),
            "target": torch.tensor([example.target for example in examples]),
        }
        if rngs and self.mlm_weight:
            masked_rows = [_mask_tokens(vocabulary, row, rng) for row, rng in zip(rows, rngs, strict=True)]
            masked_tokens, positions, targets = zip(*masked_rows, strict=True)
            rows = list(masked_tokens)
            chosen_count = limit.padded_length(setup.stage, max(map(len, positions)))
            batch["places"] = pad_rows(positions, 0, chosen_count)
            batch["words"] = pad_rows(targets, IGNORED, chosen_count)
        return batch | pad_text_pairs(setup, rows, vocabulary, limit)

    def forward(self, model: Any, batch: Batch) -> tuple[Loss, Tensor]:
        """Runs `model` on a `batch`. Returns the per-example loss, and the chosen gap [B], or 0 for none."""
        inputs = encoder_inputs(model.encoder, batch)
        outputs = model.encoder(**inputs, output_hidden_states=bool(self.mlm_weight))
        hidden = outputs.hidden_states[-1] if self.mlm_weight else outputs.last_hidden_state
        at_gaps = gather_positions(hidden, batch["gaps"].clamp(min=0))
        logits = model.gap_score(at_gaps)[..., 0].float().masked_fill(batch["gaps"] < 0, -torch.inf)
        chosen = logits.argmax(1)
        cross_entropy, accuracy = cross_entropy_and_accuracy(logits, batch["target"])
        terms = {"loss_gap": cross_entropy}
        metrics = {
            "accuracy": accuracy,
            "accuracy_any_gap": per_example_mean((chosen > 0) == (batch["target"] > 0)),
            "no_gap_share": per_example_mean(chosen == 0),
        }
        weights = {}
        if "words" in batch:
            word_logits = gather_positions(outputs.logits, batch["places"])
            word_loss, word_accuracy = cross_entropy_and_accuracy(word_logits, batch["words"])
            terms["loss_words"] = word_loss
            metrics["accuracy_words"] = word_accuracy
            weights["loss_words"] = self.mlm_weight
        return Loss(terms, metrics, weights), chosen

    def loss(self, model: Any, batch: Batch) -> Loss:
        """Returns the training loss of `model` on a `batch`."""
        example_loss, _ = self.forward(model, batch)
        return sum_over_examples(example_loss)

    def count_terms(self, batch: Batch) -> dict[str, Tensor | int]:
        """Returns the count that each term of the loss will have for a `batch`, without running the model."""
        counts: dict[str, Tensor | int] = {"loss_gap": len(batch["target"])}
        if "words" in batch:
            counts["loss_words"] = (batch["words"] != IGNORED).sum()
        return counts

    def training(self, setup: Setup, model: nn.Module) -> Training:
        require(
            not (self.mlm_weight and setup.stage.compile),
            "Stage.compile can't trace how Hugging Face gives both words and gaps. "
            "Set mlm_weight to 0, or don't compile.",
        )
        self._text_limit(setup).check(*self._measure_lengths(setup))
        files = self._read_splits(setup)["train"]
        make_example = self._make_example_fn(setup)
        epochs = EpochFiles(setup, list(map(len, files)))

        def batch(step: int, shard: int) -> Batch:
            visits = epochs.sample_examples(step, shard)
            examples = [make_example(files[file], visit.example, visit.rng) for file, visit in visits]
            indices = [epochs.overall_index(file, visit.example) for file, visit in visits]
            rngs = [visit.rng for _, visit in visits]
            return self._make_batch(setup, examples, rngs) | {"example": torch.tensor(indices)}

        train_step = setup.make_train_step(model, self.loss, self.count_terms)
        return Training(lambda: setup.init_state(model), batch, train_step, epochs.source_name)

    def evaluation(self, setup: Setup, model: nn.Module, split: str) -> Evaluation | None:
        splits = self._read_splits(setup)
        files = list(chain(*splits.values())) if split == "all" else splits.get(split)
        if files is None:
            return None
        self._text_limit(setup).check(*self._measure_lengths(setup, split))
        texts = files[0] if len(files) == 1 else PackedStrings(chain(*files))
        make_example = self._make_example_fn(setup)

        def make_examples(indices: Sequence[int]) -> list[Gapped]:
            rngs = make_evaluation_rngs(indices)
            return [make_example(texts, index, rng) for index, rng in zip(indices, rngs, strict=True)]

        def batch(indices: range) -> Batch:
            # No word is masked, so that the gap's accuracy is that of real use.
            return self._make_batch(setup, make_examples(indices))

        def make_records(indices: range, outputs: tuple[Loss, Tensor]) -> list[Record]:
            loss, chosen = outputs
            return [
                {"id": index, "gap": gap, "_sums": sums}
                for index, gap, sums in zip(indices, chosen.tolist(), sums_per_example(loss), strict=True)
            ]

        def show_example(index: int, record: Record) -> Sample:
            example = make_examples([index])[0]
            passage = f" {GAP} ".join(example.parts)
            prompt = f"{example.fragment} | {passage}"
            return Sample(f"gap {record['gap']}", references=[f"gap {example.target}"], prompt=prompt)

        return Evaluation(
            len(texts),
            batch,
            setup.make_eval_step(model, self.forward),
            make_records,
            score=mean_scores,
            sample=show_example,
            example_scores=partial(example_means, "accuracy"),
        )

    def prediction(self, setup: Setup, model: nn.Module, query: Query) -> Evaluation:
        require(query.texts, f"Give text files with {GAP} in them, and the fragment: --text='...'.")
        pairs = [(path, text) for path in query.paths for text in query.texts]
        examples = [Gapped.from_texts(text, read_text(path)) for path, text in pairs]
        tokens = [_count_tokens(example, self._vocabulary(setup)) for example in examples]
        self._text_limit(setup).check(Lengths("passages", tokens, lambda index: str(pairs[index][0])))

        def batch(indices: range) -> Batch:
            return self._make_batch(setup, [examples[index] for index in indices])

        def make_records(indices: range, outputs: tuple[Loss, Tensor]) -> list[Record]:
            _, chosen = outputs
            records: list[Record] = []
            for index, gap in zip(indices, chosen.tolist(), strict=True):
                path, text = pairs[index]
                records.append({"passage": str(path), "text": text, "gap": gap})
            return records

        return Evaluation(len(pairs), batch, setup.make_eval_step(model, self.forward), make_records)


def _count_tokens(example: Gapped, vocabulary: Vocabulary) -> int:
    """Returns the length of an example that isn't cut."""
    piece_count = sum(len(vocabulary.pieces(text)) for text in (example.fragment, *example.parts))
    return piece_count + _count_special_tokens(example, vocabulary)


def _count_special_tokens(example: Gapped, vocabulary: Vocabulary) -> int:
    """Counts the start, the separators after the fragment, and the gap or the end after each part."""
    return 1 + vocabulary.separators + len(example.parts)


def _measure_generated(title: str, texts: PackedStrings, vocabulary: Vocabulary) -> Lengths:
    """Returns the lengths of a file's packed examples."""

    def name_example(index: int) -> str:
        return f"Number {index + 1}, {quote_start(Gapped.unpack(texts[index]).fragment)},"

    return Lengths(title, [_count_tokens(Gapped.unpack(text), vocabulary) for text in texts], name_example)


def _bound_example_lengths(
    passages: PackedStrings, vocabulary: Vocabulary, gaps: int, fragment_words: int
) -> np.ndarray:
    """Returns for each passage a number of tokens that no example made of it exceeds.

    The fragment may be the longest of any other passage.
    """
    count_pieces = cache(lambda word: len(vocabulary.pieces(word)))
    passage_lengths = []
    longest_fragment = 0
    for passage in passages:
        word_ends = [0, *accumulate(map(count_pieces, passage.split()))]
        passage_lengths.append(word_ends[-1])
        spans = zip(word_ends, word_ends[fragment_words:], strict=False)
        longest_fragment = max([longest_fragment, *(end - start for start, end in spans)])
    return np.array(passage_lengths) + longest_fragment + 2 + vocabulary.separators + gaps


def _remove_held_out_from_training(splits: dict[str, list[PackedStrings]]) -> dict[str, list[PackedStrings]]:
    """Leaves the generated examples that val or test also has out of the training files."""
    held_out = set(chain(*splits.get("val", []), *splits.get("test", [])))
    training_files = [
        PackedStrings(text for text in texts if text not in held_out) for texts in splits["train"]
    ]
    require(
        all(map(len, training_files)), "An epoch's file holds no example that dev or test doesn't have too."
    )
    return splits | {"train": training_files}


def _tokenize(example: Gapped, vocabulary: Vocabulary, max_length: int) -> list[int]:
    """Returns the fragment and then the passage. To fit, the longest text loses its middle, so gaps stay."""
    texts = [vocabulary.pieces(text) for text in (example.fragment, *example.parts)]
    room = max_length - _count_special_tokens(example, vocabulary)
    require(room > 0, f"Text.max_length is too short for a passage with {len(example.parts) - 1} gaps.")
    for _ in range(sum(map(len, texts)) - room):
        longest = max(texts, key=len)
        del longest[len(longest) // 2]

    fragment, first_part, *later_parts = texts
    gap_token = vocabulary.size
    tokens = [vocabulary.cls, *fragment, *[vocabulary.sep] * vocabulary.separators, *first_part]
    for part in later_parts:
        tokens += [gap_token, *part]
    return [*tokens, vocabulary.sep]


def _mask_tokens(vocabulary: Vocabulary, tokens: list[int], rng: np.random.Generator) -> Masked:
    """Chooses some ordinary tokens to predict, and masks most of those, as BERT does."""
    special = (vocabulary.cls, vocabulary.sep, vocabulary.size)
    chosen = []
    for position, token in enumerate(tokens):
        if token not in special and rng.random() < _CHOSEN_FRACTION:
            chosen.append([position])
    return mask_tokens(tokens, chosen, vocabulary.mask, vocabulary.ordinary, rng)
