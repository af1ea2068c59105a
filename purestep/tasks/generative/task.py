"""What the objectives for a pretrained model share: the model, its batches, evaluation and prediction.

Shapes: B prompts, K answers to each, T answer tokens.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from purestep.base.errors import require, some
from purestep.core.adapters import is_lora
from purestep.core.state import TrainState, frozen_names
from purestep.core.step import TrainStep
from purestep.core.trees import Params, tree_digest
from purestep.data.annotations.question_formats import question_id
from purestep.data.images.finding import IMAGE_SUFFIXES, expand
from purestep.data.images.loading import ImageFiles
from purestep.models.pretrained.answering import Answers, prepare_for_answers_, sample
from purestep.models.pretrained.families import in_vision_tower
from purestep.scoring.answers import accuracy_by_type, free_text_accuracy
from purestep.scoring.captions import caption_statistics, score_captions
from purestep.tasks.generative.exporting import TransformersFormat
from purestep.tasks.generative.images import pixel_reader
from purestep.tasks.generative.settings import Batch, Examples, Vlm, prompt_batch, prompts_of
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Scores, Setup, Sources, Task, Training

# A leaf of the state. Forks and evaluations don't call `init`, and this tells them that it has checked.
_TOWER_CHECKED = "vision_tower_matches_cache"
_NO_CACHE = "bind Vlm.cache_features=False."


@dataclass(frozen=True)
class VlmTask(Task):
    vlm: Vlm

    maximize = True
    starts_pretrained = True
    scores_batches = True

    @property
    def example_query(self) -> Sequence[tuple[str, object]]:  # type: ignore[override]
        return (("path", "photo.jpg"), *[("text", "What colour is the door?")] * self.vlm.has_questions())

    def default_metric(self, scores: Scores) -> str:
        return "accuracy" if self.vlm.has_questions() else "cider"

    def examples(self, setup: Setup) -> int:
        return len(Examples(self.vlm, self.vlm.splits(setup).train()))

    def sources(self, setup: Setup) -> Sources:
        return self.vlm.splits(setup).sources()

    def model(self, setup: Setup) -> Any:
        base = self.vlm.base(setup)
        model = base.build(base.weights(setup) if setup.new_weights else None)
        prepare_for_answers_(model)
        return model

    def export_format(self, setup: Setup, model: Any) -> TransformersFormat:
        return TransformersFormat(self.vlm, setup, model)

    def trained_in_tower(self, setup: Setup, model: Any) -> list[str]:
        fixed = frozen_names(model, setup.stage.frozen, setup.stage.train_last)
        return [
            name for name, _ in model.named_parameters() if name not in fixed and in_vision_tower(model, name)
        ]

    def prompt_loader(self, setup: Setup, model: Any, split: str) -> Callable[[Sequence[int]], Batch]:
        """A function from the indices of a split's examples to their prompts."""
        data = self.vlm.splits(setup).split(split)
        assert data is not None
        examples, chat = Examples(self.vlm, data), self.vlm.chat(setup, model)
        if self.vlm.cache_features:
            trained = self.trained_in_tower(setup, model)
            trained += [
                name for name, _ in model.named_parameters() if is_lora(name) and in_vision_tower(model, name)
            ]
            require(
                not trained,
                f"Cached features need a frozen vision tower and projector, but stage {setup.stage.name} "
                f"trains {some(trained, 2)}. Freeze them with Stage.frozen, or {_NO_CACHE}",
            )
        reader = self.vlm.reader(setup, model, split)

        def load(indices: Sequence[int]) -> Batch:
            read = cache(reader)  # An image may have several questions.
            images, texts = [read(examples.image(i)) for i in indices], list(map(examples.prompt, indices))
            return prompt_batch(model, chat, setup.stage, images, texts) | {"example": torch.tensor(indices)}

        return load

    def usual_training(
        self, setup: Setup, model: Any, batch: Callable[[int, int], Batch], train_step: TrainStep
    ) -> Training:
        stage, examples = setup.stage, Examples(self.vlm, self.vlm.splits(setup).train())
        require(not stage.compile, "Stage.compile isn't supported for pretrained models, whose shapes vary.")

        def tower() -> Params:
            return {name: x for name, x in model.named_parameters() if in_vision_tower(model, name)}

        may_change = self.vlm.cache_features and stage.start_from
        cached_tower = tree_digest(tower()) if may_change else None

        def init() -> TrainState:
            require(
                not may_change or tree_digest(tower()) == cached_tower,
                f"Stage {stage.name} starts from a vision tower that has been trained, but cached features "
                f"are those of the pretrained one. So {_NO_CACHE}",
            )
            state = setup.init_state(model, share_frozen=True)
            rounded = [name for name, param in state.params.items() if param.dtype != torch.float32]
            require(
                not rounded,
                f"Updates of {some(rounded, 2)} would be lost to rounding. Bind Pretrained.dtype='fp32', or "
                "train only through Stage.lora.",
            )
            mark = torch.ones((), dtype=torch.bool, device=setup.device)
            return state.replace(extras={_TOWER_CHECKED: mark}) if self.vlm.cache_features else state

        require(
            self.vlm.model.dtype in ("fp32", stage.precision),
            f"Pretrained.dtype={self.vlm.model.dtype!r} needs Stage.precision={self.vlm.model.dtype!r}.",
        )
        return Training(init, batch, train_step, lambda i: f"train/{examples.split.names[examples.image(i)]}")

    def greedy_answers(self, ends: Sequence[int], model: Any, batch: Batch) -> Answers:
        shape = (len(batch["tokens"]), 1, self.vlm.max_new_tokens)
        return sample(
            model, prompts_of(model, batch), ends, torch.zeros(shape, device=batch["tokens"].device), greedy=1
        )

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        data = self.vlm.splits(setup).split(split)
        if data is None:
            return None
        examples, chat, asks = Examples(self.vlm, data), self.vlm.chat(setup, model), self.vlm.has_questions()
        load = self.prompt_loader(setup, model, split)
        has_captions = self.vlm.kind == "captions" and data.item_count()
        answer = setup.make_eval_step(
            model, lambda model, batch: self.greedy_answers(chat.ends, model, batch)
        )

        def eval_step(state: TrainState, batch: Batch) -> Answers:
            is_checked = _TOWER_CHECKED in (state.extras or {})
            require(
                is_checked or "images" in batch,
                f"This stage was trained without cached features, so {_NO_CACHE}",
            )
            return answer(state, batch)

        def record(index: int, tokens: list[int]) -> Record:
            image, text = examples.image(index), chat.decode(tokens)
            private = {"_text": text, "_tokens": tokens, "_references": examples.references(index)}
            if not asks:
                return {"image_id": data.id(image), "caption": text} | private
            item = data.item(index)
            identifier = question_id(data.id(image), index - int(data.item_indices(image).start), item)
            return {"question_id": identifier, "answer": text, "_type": item.get("type")} | private

        def shown(index: int, record: Record) -> Sample:
            references = list(dict.fromkeys(record["_references"]))
            return Sample(record["_text"], examples.picture(index), references, examples.prompt(index) * asks)

        return Evaluation(
            len(examples),
            lambda indices: load(list(indices)),
            eval_step,
            lambda indices, answers: list(map(record, indices, _token_lists(answers))),
            _accuracies if asks else _caption_scores,
            shown,
            _accuracy_of_each if asks else _cider_of_each if has_captions else None,
        )

    def prediction(self, setup: Setup, model: Any, query: Query) -> Evaluation:
        """A `--text` is the question or, for a model that was tuned without any, the whole prompt."""
        vlm, chat = self.vlm, self.vlm.chat(setup, model)
        require(
            query.texts or not vlm.has_questions(), "Give the question: --text='What colour is the door?'."
        )
        paths = expand(query.paths, IMAGE_SUFFIXES)
        texts = [vlm.asking(text) if vlm.has_questions() else text for text in query.texts] or [
            vlm.template()
        ]
        reader = pixel_reader(chat, ImageFiles(paths))

        def batch(indices: range) -> Batch:
            read = cache(reader)
            images, prompts = (
                [read(i // len(texts)) for i in indices],
                [texts[i % len(texts)] for i in indices],
            )
            return prompt_batch(model, chat, setup.stage, images, prompts)

        def record(index: int, tokens: list[int]) -> Record:
            image, text = paths[index // len(texts)], chat.decode(tokens)
            if query.texts:
                return {"image": image, "text": query.texts[index % len(texts)], "answer": text}
            return {"image": image, "caption": text}

        return Evaluation(
            len(paths) * len(texts),
            batch,
            setup.make_eval_step(model, lambda model, batch: self.greedy_answers(chat.ends, model, batch)),
            lambda indices, answers: list(map(record, indices, _token_lists(answers))),
        )


def _token_lists(answers: Answers) -> list[list[int]]:
    lengths = answers.scored[:, 0].sum(1).tolist()
    return [tokens[:length] for tokens, length in zip(answers.tokens[:, 0].tolist(), lengths, strict=True)]


def _pairs(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    return [record["_text"] for record in records], [record["_references"] for record in records]


def _caption_scores(records: list[Record]) -> Scores:
    return score_captions(*_pairs(records)) if records[0]["_references"] else {}


def _cider_of_each(records: list[Record]) -> tuple[str, list[float]]:
    return "cider", caption_statistics(*_pairs(records))[:, 0].tolist()


def _accuracy_of_each(records: list[Record]) -> tuple[str, list[float]]:
    pairs = zip(*_pairs(records), strict=True)
    return "accuracy", [free_text_accuracy(text, group) if group else math.nan for text, group in pairs]


def _accuracies(records: list[Record]) -> Scores:
    labelled = [record for record in records if record["_references"]]
    return accuracy_by_type(_accuracy_of_each(labelled)[1], [record["_type"] for record in labelled])
