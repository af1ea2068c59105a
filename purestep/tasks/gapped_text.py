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
from purestep.data.splits import Data
from purestep.data.text.gaps import GAP, Gapped, cut, generated_files, read_generated
from purestep.data.text.masking import Masked, masked
from purestep.data.text.vocabulary import Vocabulary
from purestep.tasks.common.dataset import text_digest
from purestep.tasks.common.supervised import fixed_rngs
from purestep.tasks.common.terms import (
    IGNORED,
    classified,
    each,
    example_means,
    gathered,
    mean_scores,
    padded,
    summed,
    sums_per_example,
)
from purestep.tasks.common.text import Text
from purestep.tasks.common.text_limits import Lengths, TextLimit, quote_start
from purestep.tasks.common.text_pairs import EpochFiles, add_gap_token_, encoder_inputs, pair_batch
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Setup, Sources, Task, Training
from purestep.utils.errors import require, require_int
from purestep.utils.files import read_text
from purestep.utils.strings import Strings

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class GappedText(Task):
    """Picks the gap in a passage that a fragment was cut from.

    From plain text, an example is a passage of `passage_words` with `gaps` fragments cut out of it.

    `fragment_words` gives a fragment's least and most words. An `mlm_weight` above 0 adds masked language
    modelling, with the encoder's own head.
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

    def _splits(self, setup: Setup) -> dict[str, list[Strings]]:
        """Each split's passages or, if they were generated beforehand, each of its files' examples."""

        def read() -> dict[str, list[Strings]]:
            if files := generated_files(setup.data):
                return _without_copies({name: list(map(read_generated, x)) for name, x in files.items()})
            corpus = read_corpus(setup.data, self.passage_words, self.data)
            return {name: [passages] for name, passages in corpus.items()}

        require(list(setup.stage.train_on) == ["train"], "GappedText trains on the train split alone.")
        return setup.memoize(("gapped", self.passage_words, self.data), read)

    def _maker(self, setup: Setup) -> Callable[[Strings, int, np.random.Generator], Gapped]:
        if generated_files(setup.data):
            return lambda texts, index, rng: Gapped.unpacked(texts[index])
        return lambda texts, index, rng: cut(texts, index, self.gaps, self.fragment_words, rng)

    def examples(self, setup: Setup) -> int:
        files = self._splits(setup)["train"]
        return round(sum(map(len, files)) / len(files))

    def sources(self, setup: Setup) -> Sources:
        splits = self._splits(setup).items()
        return {
            f"{name}/{n}": {"text": text_digest(list(x))}
            for name, files in splits
            for n, x in enumerate(files, 1)
        }

    def example_digests(self, setup: Setup, split: str) -> list[list[str]]:
        return [[text_digest(text)] for texts in self._splits(setup).get(split, []) for text in texts]

    def _vocabulary(self, setup: Setup) -> Vocabulary:
        def texts() -> Iterable[str]:
            first = self._splits(setup)["train"][0]
            if generated_files(setup.data):
                return chain.from_iterable([x.fragment, *x.parts] for x in map(Gapped.unpacked, first))
            return first

        return self.text.vocabulary(setup, texts)

    def _measure(self, setup: Setup, split: str | None = None) -> list[Lengths]:
        """Returns the lengths of the examples in each file of a split, or of all."""
        vocabulary = self._vocabulary(setup)

        def measure(title: str, texts: Strings) -> Lengths:
            if not generated_files(setup.data):
                tokens = _most_tokens(texts, vocabulary, self.gaps, self.fragment_words[1])
                return Lengths(
                    f"{title} passages (with the longest fragment)",
                    tokens,
                    lambda index: quote_start(texts[index]),
                )
            return Lengths(
                f"{title} examples",
                [_count_tokens(Gapped.unpacked(text), vocabulary) for text in texts],
                lambda index: f"Number {index + 1}, {quote_start(Gapped.unpacked(texts[index]).fragment)},",
            )

        return [
            setup.memoize(("lengths", setup.stage.name, name, number), partial(measure, name, texts))
            for name, files in self._splits(setup).items()
            if split in (name, None)
            for number, texts in enumerate(files)
        ]

    def _limit(self, setup: Setup) -> TextLimit:
        return self.text.limit(setup, partial(self._measure, setup))

    def model(self, setup: Setup) -> nn.ModuleDict:
        vocabulary, kind = self._vocabulary(setup), "AutoModelForMaskedLM" if self.mlm_weight else "AutoModel"
        encoder = self.text.network(setup, vocabulary, kind, self._limit(setup).longest)
        add_gap_token_(encoder, vocabulary)
        return nn.ModuleDict({"encoder": encoder, "gap_score": nn.Linear(encoder.config.hidden_size, 1)})

    def _batch(
        self, setup: Setup, examples: Sequence[Gapped], rngs: Sequence[np.random.Generator] | None
    ) -> Batch:
        """`gaps` [B, 1 + G] has the positions of the first token and each gap, then -1. `rngs` mask words."""
        vocabulary, limit = self._vocabulary(setup), self._limit(setup)
        rows = [_tokens(example, vocabulary, limit.most) for example in examples]
        gaps = [[0, *(index for index, token in enumerate(row) if token == vocabulary.size)] for row in rows]
        batch = {
            "gaps": padded(gaps, -1, setup.stage.padded_length(max(map(len, gaps)))),
            "target": torch.tensor([example.target for example in examples]),
        }
        if rngs and self.mlm_weight:
            rows, positions, targets = zip(*map(partial(_masked, vocabulary), rows, rngs), strict=True)  # type: ignore[assignment]
            chosen = limit.padded_length(setup.stage, max(map(len, positions)))
            batch |= {"places": padded(positions, 0, chosen), "words": padded(targets, IGNORED, chosen)}
        return batch | pair_batch(setup, rows, vocabulary, limit)

    def forward(self, model: Any, batch: Batch) -> tuple[Loss, Tensor]:
        """The loss per example, and the chosen gap [B]."""
        inputs = encoder_inputs(model.encoder, batch)
        outputs = model.encoder(**inputs, output_hidden_states=bool(self.mlm_weight))
        hidden = outputs.hidden_states[-1] if self.mlm_weight else outputs.last_hidden_state
        at_gaps = gathered(hidden, batch["gaps"].clamp(min=0))
        logits = model.gap_score(at_gaps)[..., 0].float().masked_fill(batch["gaps"] < 0, -torch.inf)
        chosen, target = logits.argmax(1), batch["target"]
        cross_entropy, accuracy = classified(logits, target)
        terms = {"loss_gap": cross_entropy}
        metrics = {
            "accuracy": accuracy,
            "accuracy_any_gap": each((chosen > 0) == (target > 0)),
            "no_gap_share": each(chosen == 0),
        }
        if "words" in batch:
            terms["loss_words"], metrics["accuracy_words"] = classified(
                gathered(outputs.logits, batch["places"]), batch["words"]
            )
        return Loss(terms, metrics, {"loss_words": self.mlm_weight} if "words" in batch else {}), chosen

    def counts(self, batch: Batch) -> dict[str, Tensor | int]:
        words = {"loss_words": (batch["words"] != IGNORED).sum()} if "words" in batch else {}
        return {"loss_gap": len(batch["target"]), **words}

    def training(self, setup: Setup, model: nn.Module) -> Training:
        require(
            not (self.mlm_weight and setup.stage.compile),
            "Stage.compile can't trace how Hugging Face gives both words and gaps. "
            "Set mlm_weight to 0, or don't compile.",
        )
        self._limit(setup).check(*self._measure(setup))
        files, make = self._splits(setup)["train"], self._maker(setup)
        epochs = EpochFiles(setup, list(map(len, files)))

        def batch(step: int, shard: int) -> Batch:
            chosen = epochs.visits(step, shard)
            examples = [make(files[file], *own) for file, own in chosen]
            numbers = torch.tensor([epochs.number(file, own.example) for file, own in chosen])
            return self._batch(setup, examples, [own.rng for _, own in chosen]) | {"example": numbers}

        train_step = setup.make_train_step(
            model, lambda model, batch: summed(self.forward(model, batch)[0]), self.counts
        )
        return Training(lambda: setup.init_state(model), batch, train_step, epochs.name)

    def evaluation(self, setup: Setup, model: nn.Module, split: str) -> Evaluation | None:
        files = (
            self._splits(setup).get(split) if split != "all" else list(chain(*self._splits(setup).values()))
        )
        if files is None:
            return None
        self._limit(setup).check(*self._measure(setup, None if split == "all" else split))
        texts, make = files[0] if len(files) == 1 else Strings(chain(*files)), self._maker(setup)

        def examples(indices: range) -> list[Gapped]:
            return [make(texts, index, rng) for index, rng in zip(indices, fixed_rngs(indices), strict=True)]

        def records(indices: range, outputs: tuple[Loss, Tensor]) -> list[Record]:
            columns = zip(indices, outputs[1].tolist(), sums_per_example(outputs[0]), strict=True)
            return [{"id": index, "gap": gap, "_sums": sums} for index, gap, sums in columns]

        def sample(index: int, record: Record) -> Sample:
            ((fragment, parts, target),) = examples(range(index, index + 1))
            return Sample(
                f"gap {record['gap']}", None, [f"gap {target}"], f"{fragment} | {f' {GAP} '.join(parts)}"
            )

        # No word is masked, so that the gap's accuracy is that of real use.
        return Evaluation(
            len(texts),
            lambda indices: self._batch(setup, examples(indices), None),
            setup.make_eval_step(model, self.forward),
            records,
            mean_scores,
            sample,
            partial(example_means, "accuracy"),
        )

    def prediction(self, setup: Setup, model: nn.Module, query: Query) -> Evaluation:
        require(query.texts, f"Give text files with {GAP} in them, and the fragment: --text='...'.")
        pairs = [(path, text) for path in query.paths for text in query.texts]
        examples = [Gapped.of(text, read_text(path)) for path, text in pairs]
        tokens = [_count_tokens(example, self._vocabulary(setup)) for example in examples]
        self._limit(setup).check(Lengths("passages", tokens, lambda index: str(pairs[index][0])))

        def records(indices: range, outputs: tuple[Loss, Tensor]) -> list[Record]:
            columns = zip(indices, outputs[1].tolist(), strict=True)
            return [{"passage": str(pairs[i][0]), "text": pairs[i][1], "gap": gap} for i, gap in columns]

        def batch(indices: range) -> Batch:
            return self._batch(setup, [examples[index] for index in indices], None)

        return Evaluation(len(pairs), batch, setup.make_eval_step(model, self.forward), records)


def _count_tokens(example: Gapped, vocabulary: Vocabulary) -> int:
    pieces = sum(len(vocabulary.pieces(text)) for text in (example.fragment, *example.parts))
    return pieces + 1 + vocabulary.separators + len(example.parts)


def _most_tokens(passages: Strings, vocabulary: Vocabulary, gaps: int, fragment_words: int) -> np.ndarray:
    """Returns for each passage a number of tokens that no example made of it exceeds.

    The fragment may be the longest of any other passage.
    """
    count_pieces = cache(lambda word: len(vocabulary.pieces(word)))
    totals, longest_fragment = [], 0
    for passage in passages:
        ends = [0, *accumulate(map(count_pieces, passage.split()))]
        totals.append(ends[-1])
        spans = zip(ends, ends[fragment_words:], strict=False)
        longest_fragment = max([longest_fragment, *(end - start for start, end in spans)])
    return np.array(totals) + longest_fragment + 2 + vocabulary.separators + gaps


def _without_copies(splits: dict[str, list[Strings]]) -> dict[str, list[Strings]]:
    """Leaves the generated examples that val or test also has out of training."""
    held_out = {text for name in ("val", "test") for texts in splits.get(name, []) for text in texts}
    epochs = [Strings(text for text in texts if text not in held_out) for texts in splits["train"]]
    require(all(map(len, epochs)), "An epoch's file holds no example that dev or test doesn't have too.")
    return splits | {"train": epochs}


def _tokens(example: Gapped, vocabulary: Vocabulary, max_length: int) -> list[int]:
    """The fragment, then the passage. To fit, the longest piece loses its middle, so no gap is lost."""
    pieces = [vocabulary.pieces(text) for text in (example.fragment, *example.parts)]
    room = max_length - 1 - vocabulary.separators - len(example.parts)
    require(room > 0, f"Text.max_length is too short for a passage with {len(example.parts) - 1} gaps.")
    for _ in range(sum(map(len, pieces)) - room):
        longest = max(pieces, key=len)
        del longest[len(longest) // 2]
    fragment, first, *others = pieces
    passage = chain(first, *([vocabulary.size, *part] for part in others))
    return [vocabulary.cls, *fragment, *[vocabulary.sep] * vocabulary.separators, *passage, vocabulary.sep]


def _masked(vocabulary: Vocabulary, tokens: list[int], rng: np.random.Generator) -> Masked:
    special = (vocabulary.cls, vocabulary.sep, vocabulary.size)
    chosen = [[index] for index, token in enumerate(tokens) if token not in special and rng.random() < 0.15]
    return masked(tokens, chosen, vocabulary.mask, vocabulary.ordinary, rng)
