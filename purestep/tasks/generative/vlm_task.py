"""What the objectives for a pretrained model share: the model, its state, evaluation and prediction."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from purestep.core.adapters import Lora, is_lora
from purestep.core.graphs.loops import LoopGraphs
from purestep.core.state import TrainState, frozen_names
from purestep.core.step import TrainStep
from purestep.core.trees import Params, tree_digest
from purestep.data.images.finding import IMAGE_SUFFIXES
from purestep.data.images.screening import screened
from purestep.models.pretrained.answering import prepare_model_
from purestep.models.pretrained.host_overhead import skip_lora_casts_
from purestep.models.pretrained.introspection import position_limit, vision_tower_names
from purestep.models.pretrained.prompts import Answers, Prompt
from purestep.tasks.generative.example_preview import describe_example, format_example
from purestep.tasks.generative.images import TRAINED_WITHOUT_CACHE, Encoder, pixel_encoder
from purestep.tasks.generative.peft_adapters import add_first_adapter_
from purestep.tasks.generative.prediction_questions import holds_conversations, list_questions
from purestep.tasks.generative.scorer import Batch, Scorer, answer_greedily, list_tokens
from purestep.tasks.generative.token_limit import longest_reference
from purestep.tasks.generative.transformers_format import TransformersFormat
from purestep.tasks.generative.vlm import Vlm
from purestep.tasks.interface import Evaluation, Query, Record, Setup, Sources, Task, Training
from purestep.utils.errors import require, some

log = logging.getLogger("purestep")

# A leaf of the state. Forks and evaluations don't call `init`, and this tells them that it has checked.
_TOWER_CHECKED = "vision_tower_matches_cache"
_NO_CACHE = "bind Vlm.cache_features=False."


@dataclass(frozen=True)
class VlmTask(Task):
    vlm: Vlm

    maximize = True
    starts_pretrained = True
    scores_batches = True
    predicts_for_text_alone = True

    @property
    def example_query(self) -> Sequence[tuple[str, object]]:  # type: ignore[override]
        if self.vlm.kind == "conversations":
            return (("path", "conversations.jsonl"),)
        return (("path", "photo.jpg"), *[("text", "What colour is the door?")] * self.vlm.has_questions())

    def generates(self) -> bool:
        """Returns whether an evaluation has the model answer."""
        return True

    def fewest_new_tokens(self) -> int:
        return 32

    def new_tokens(self, setup: Setup, longest_scored: int = 0) -> int:
        """Returns `Vlm.max_new_tokens`, or else a quarter more than the longest reference has."""
        if self.vlm.max_new_tokens:
            return self.vlm.max_new_tokens
        longest = max(longest_scored, self.vlm.longest_training_reference(setup))
        return max(self.fewest_new_tokens(), longest + longest // 4)

    def examples(self, setup: Setup) -> int:
        return len(self.vlm.training_examples(setup))

    def sources(self, setup: Setup) -> Sources:
        return self.vlm.splits(setup).sources()

    def example_digests(self, setup: Setup, split: str) -> list[list[str]] | None:
        digests = self.vlm.splits(setup).entry_digests(split)
        examples = self.vlm.examples(setup, split) if digests and split != "train" else None
        if not (digests and examples):
            return digests
        return [digests[examples.entry(index)] for index in range(len(examples))]

    def model(self, setup: Setup) -> Any:
        base, paths = self.vlm.base(setup), self.vlm.fast_paths(setup)
        require(
            setup.stage.lora or not base.adapter,
            f"Stage {setup.stage.name} would lose the adapter that Pretrained.name gives. "
            "Bind Stage.lora=@Lora().",
        )
        self.new_tokens(setup)  # An export holds the assets that are asked for here.
        model = base.build(base.weights(setup) if setup.new_weights else None)
        prepare_model_(model, paths, self.vlm.chat(setup).pad_token)
        return model

    def add_lora_(self, setup: Setup, model: Any, lora: Lora) -> None:
        if self.vlm.base(setup).adapter:
            add_first_adapter_(setup, self.vlm.base(setup), model, lora)
        else:
            super().add_lora_(setup, model, lora)
        skip_lora_casts_(model)

    def decoding_graphs(self, setup: Setup) -> LoopGraphs:
        """Returns what replays decoding as CUDA graphs, if the stage asks for those."""
        is_on = setup.stage.cuda_graphs
        return setup.memoize(("decoding graphs", is_on), lambda: LoopGraphs("Decoding", is_on))

    def without_step_graphs(self, setup: Setup) -> Setup:
        """Returns the setup for the gradient pass. Its prompts vary in length, and the model reads them."""
        return replace(setup, stage=replace(setup.stage, cuda_graphs=False))

    def export_format(self, setup: Setup, model: Any) -> TransformersFormat:
        return TransformersFormat(self.vlm, setup, model, self.new_tokens(setup))

    def local_paths(self, setup: Setup) -> list[str]:
        return [self.vlm.base(setup).origin.location or ""]

    def trained_in_tower(self, setup: Setup, model: Any) -> list[str]:
        return sorted(
            vision_tower_names(model) - set(frozen_names(model, setup.stage.frozen, setup.stage.train_last))
        )

    def encoder(self, setup: Setup, model: Any, split: str) -> Encoder:
        if self.vlm.uses_cache(setup):
            trained = self.trained_in_tower(setup, model) + sorted(filter(is_lora, vision_tower_names(model)))
            require(
                not trained,
                f"Cached features need a frozen vision tower and projector, but stage {setup.stage.name} "
                f"trains {some(trained, 2)}. Freeze them with Stage.frozen, or {_NO_CACHE}",
            )
        return self.vlm.encoder(setup, model, split)

    def usual_training(
        self, setup: Setup, model: Any, batch: Callable[[int, int], Batch], train_step: TrainStep
    ) -> Training:
        vlm, stage, examples = self.vlm, setup.stage, self.vlm.training_examples(setup)
        vlm.examples(setup, "test")  # An example that is refused shouldn't wait for the end of the training.
        require(not stage.compile, "Stage.compile isn't supported for pretrained models, whose shapes vary.")
        require(
            vlm.model.dtype in ("fp32", stage.precision),
            f"Pretrained.dtype={vlm.model.dtype!r} needs Stage.precision={vlm.model.dtype!r}.",
        )
        uses_cache = vlm.uses_cache(setup)
        setup.memoize((vlm, "announced"), lambda: self._announce(setup))

        def tower() -> Params:
            return {name: model.get_parameter(name) for name in vision_tower_names(model)}

        may_change = uses_cache and stage.start_from
        cached_tower = tree_digest(tower()) if may_change else None

        def init() -> TrainState:
            require(
                not may_change or tree_digest(tower()) == cached_tower,
                f"Stage {stage.name} starts from a vision tower that has been trained, but cached features "
                f"are those of the pretrained one. So {_NO_CACHE}",
            )
            state = setup.init_state(model)
            rounded = [name for name, param in state.params.items() if param.dtype != torch.float32]
            require(
                not rounded,
                f"Updates of {some(rounded, 2)} would be lost to rounding. Bind Pretrained.dtype='fp32', or "
                "train only through Stage.lora.",
            )
            mark = torch.ones((), dtype=torch.bool, device=setup.device)
            return state.replace(extras={_TOWER_CHECKED: mark}) if vlm.cache_features else state

        def show_example() -> str:
            encode = vlm.encoder(setup, model, "train")
            return format_example(describe_example(vlm.chat(setup), encode, vlm.limit(setup), examples[0]))

        def example_name(index: int) -> str:
            return f"train/{examples.split.names[examples.entry(index)]}"

        return Training(init, batch, train_step, example_name, show_example=show_example)

    def _announce(self, setup: Setup) -> None:
        log.info(self.vlm.fast_paths(setup).describe())
        if self.vlm.cache_features and not self.vlm.uses_cache(setup):
            log.info("No features are cached, since this model doesn't take them in the place of pixels.")
        if not self.vlm.chat(setup).has_template:
            log.info(
                "This model has no chat template, so each completion follows its prompt as it is written."
            )

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        vlm, examples = self.vlm, self.vlm.examples(setup, split)
        if examples is None:
            return None
        chat, new_tokens = vlm.chat(setup), vlm.max_new_tokens if self.generates() else None
        if self.generates() and not new_tokens:
            new_tokens = self.new_tokens(setup, longest_reference(chat, examples))
        encode, uses_cache = self.encoder(setup, model, split), vlm.uses_cache(setup)
        graphs = self.decoding_graphs(setup)
        scorer = Scorer(examples, chat, vlm.fast_paths(setup), encode, vlm.limit(setup), new_tokens, graphs)
        compute = setup.make_eval_step(model, scorer.compute)

        def eval_step(state: TrainState, batch: Batch) -> dict[str, Any]:
            require(not uses_cache or _TOWER_CHECKED in (state.extras or {}), TRAINED_WITHOUT_CACHE)
            return compute(state, batch)

        has_scores = new_tokens and (vlm.has_questions() or examples.split.item_count())
        return Evaluation(
            len(examples),
            scorer.batch,
            eval_step,
            scorer.records,
            scorer.score,
            scorer.sample,
            scorer.example_scores if has_scores else None,
        )

    def readable_inputs(self, setup: Setup, paths: Sequence[Path]) -> tuple[list[Path], dict[str, str]]:
        readable, causes = list[Path](), dict[str, str]()
        for path in paths:
            if holds_conversations(self.vlm, path):
                readable.append(path)
            else:
                files, unreadable = screened([path], IMAGE_SUFFIXES, setup.cache_dir)
                readable += files
                causes |= unreadable
        return readable, causes

    def prediction(self, setup: Setup, model: Any, query: Query) -> Evaluation:
        chat, paths, length = self.vlm.chat(setup), self.vlm.fast_paths(setup), self.new_tokens(setup)
        questions, limit = list_questions(self.vlm, setup, query), position_limit(model.config)
        graphs = self.decoding_graphs(setup)
        for question in questions:
            with question.example.named_in_errors():
                chat.require_readable(question.example.conversation)

        def encode(index: int) -> Prompt:
            example = questions[index].example
            prompt = pixel_encoder(chat, questions[index].images)(example, example.conversation)
            count = len(prompt.tokens())
            require(
                not limit or count < limit,
                f"{example.name} has {count:,} tokens, and the model takes {limit}.",
            )
            ceiling = self.vlm.limit(setup)
            require(
                not ceiling.is_ceiling or count <= (ceiling.tokens or 0),
                f"{example.name} has {count:,} tokens, and Vlm.ceiling is {ceiling.tokens}. If the memory "
                "suffices, raise it.",
            )
            return prompt

        def records(indices: range, answers: Answers) -> list[Record]:
            said = dict(zip(indices, list_tokens(answers), strict=True))
            if cut := [
                questions[i].example.name for i, tokens in said.items() if tokens[-1] not in chat.ends
            ]:
                log.warning(f"Vlm.max_new_tokens={length} has cut the text for {some(cut)}.")
            return [questions[i].identity | {questions[i].field: chat.decode(x)} for i, x in said.items()]

        return Evaluation(
            len(questions),
            lambda indices: list(map(encode, indices)),
            setup.make_eval_step(
                model, lambda model, prompts: answer_greedily(model, paths, chat, prompts, length, graphs)
            ),
            records,
        )
