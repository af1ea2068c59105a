"""What the tasks for a pretrained model share: the model, its state, evaluation and prediction."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from purestep.core.adapters import Lora, is_lora
from purestep.core.digests import tree_digest
from purestep.core.freezing import find_frozen_names
from purestep.core.graphs.loops import LoopGraphs
from purestep.core.state import TrainState
from purestep.core.step import EvalStep, TrainStep
from purestep.data.images.file_search import IMAGE_SUFFIXES
from purestep.data.images.image_checks import find_readable_files
from purestep.models.pretrained.answering import prepare_model_
from purestep.models.pretrained.introspection import get_position_limit
from purestep.models.pretrained.lora_layers import speed_up_lora_
from purestep.models.pretrained.model_specs import DTYPES
from purestep.models.pretrained.prompts import Answers, Prompt
from purestep.models.pretrained.vision_tower import list_tower_parameters
from purestep.tasks.common.reward_calls import Completion, Reward
from purestep.tasks.common.reward_scores import TextDraws, add_reward_scores
from purestep.tasks.common.text_rewards import vqa_accuracy
from purestep.tasks.common.weighted_rewards import Rewards
from purestep.tasks.generative.base_model import build_without_weights
from purestep.tasks.generative.example_preview import describe_example, format_example
from purestep.tasks.generative.examples import Examples
from purestep.tasks.generative.images import TRAINED_WITHOUT_CACHE, Encoder, pixel_encoder
from purestep.tasks.generative.peft_adapters import add_first_adapter_
from purestep.tasks.generative.prediction_questions import Question, holds_conversations, list_questions
from purestep.tasks.generative.reward_inputs import make_describer
from purestep.tasks.generative.scorer import Batch, Scorer, answer_greedily, list_tokens
from purestep.tasks.generative.token_limit import measure_longest_reference
from purestep.tasks.generative.transformers_format import TransformersFormat
from purestep.tasks.generative.vlm import CHAT_KINDS, Vlm
from purestep.tasks.interface import Evaluation, Query, Record, Setup, Sources, Task, Training
from purestep.utils import allocator
from purestep.utils.errors import join_some, require

log = logging.getLogger("purestep")

# A leaf of the state. Forks and evaluations don't call `init`, and this tells them that it has checked.
_TOWER_CHECKED = "vision_tower_matches_cache"
_NO_CACHE = "bind Vlm.cache_features=False."


@dataclass(frozen=True)
class VlmTask(Task):
    """The base of the tasks that tune a pretrained model. A subclass adds `training`.

    Attributes:
        vlm: the model and its data.
    """

    vlm: Vlm

    maximize = True
    starts_pretrained = True
    scores_batches = True
    follows_scoring = True
    predicts_for_text_alone = True

    @property
    def example_query(self) -> Sequence[tuple[str, object]]:  # type: ignore[override]
        """The arguments of `predict` that a model card shows."""
        if self.vlm.kind in CHAT_KINDS:
            return (("path", "conversations.jsonl"),)
        if self.vlm.has_questions():
            return (("path", "photo.jpg"), ("text", "What colour is the door?"))
        return (("path", "photo.jpg"),)

    def generates_in_evaluation(self) -> bool:
        """Returns whether an evaluation has the model answer."""
        return True

    def get_fewest_new_tokens(self) -> int:
        """Returns the least limit on a generated text that `get_max_new_tokens` chooses by itself."""
        return 32

    def get_max_new_tokens(self, setup: Setup, longest_scored: int = 0) -> int:
        """Returns `Vlm.max_new_tokens`, or else a quarter more tokens than the longest reference has.

        Args:
            setup: gives the training data's longest reference.
            longest_scored: the tokens of the longest reference in a split that is being scored.
        """
        if self.vlm.max_new_tokens:
            return self.vlm.max_new_tokens
        longest = max(longest_scored, self.vlm.get_longest_reference(setup))
        return max(self.get_fewest_new_tokens(), longest + longest // 4)

    def examples(self, setup: Setup) -> int:
        return len(self.vlm.get_training_examples(setup))

    def sources(self, setup: Setup) -> Sources:
        """Returns digests of the examples, by which a resume notices other data."""
        return self.vlm.get_splits(setup).sources()

    def example_digests(self, setup: Setup, split: str) -> list[list[str]] | None:
        digests = self.vlm.get_splits(setup).entry_digests(split)
        if not digests or split == "train":
            return digests
        examples = self.vlm.get_examples(setup, split)
        if not examples:
            return digests
        return [digests[examples.find_entry(index)] for index in range(len(examples))]

    def model(self, setup: Setup) -> Any:
        base = self.vlm.get_base_model(setup)
        paths = self.vlm.get_fast_paths(setup)
        require(
            setup.stage.lora or not base.adapter,
            f"Stage {setup.stage.name} would lose the adapter that Pretrained.name gives. "
            "Bind Stage.lora=@Lora().",
        )
        self.get_max_new_tokens(setup)  # An export holds the assets that are asked for here.
        model = base.build(base.load_weights(setup) if setup.new_weights else None, setup.lazy_weights)
        prepare_model_(model, paths, self.vlm.get_chat(setup).pad_token)
        allocator.release_freed_memory()  # The probe and the loading have freed other copies of the weights.
        return model

    def outline_model(self) -> Any:
        config = self.vlm.model.read_config()
        return config and build_without_weights(config, DTYPES[self.vlm.model.dtype], is_on_meta=True)

    def add_lora_(self, setup: Setup, model: Any, lora: Lora) -> None:
        base = self.vlm.get_base_model(setup)
        if base.adapter:
            add_first_adapter_(setup, base, model, lora)
        else:
            super().add_lora_(setup, model, lora)
        speed_up_lora_(model)

    def export_format(self, setup: Setup, model: Any) -> TransformersFormat:
        return TransformersFormat(self.vlm, setup, model, self.get_max_new_tokens(setup))

    def local_paths(self, setup: Setup) -> list[str]:
        location = self.vlm.get_base_model(setup).origin.location
        return [location if location else ""]

    def make_encoder(self, setup: Setup, model: Any, split: str) -> Encoder:
        """Returns `Vlm.make_encoder` for these arguments, and raises if a cached tower would be trained."""
        if self.vlm.uses_cache(setup):
            adapters = sorted(filter(is_lora, list_tower_parameters(model)))
            trained = list_trained_in_tower(setup, model) + adapters
            require(
                not trained,
                f"Cached features need a frozen vision tower and projector, but stage {setup.stage.name} "
                f"trains {join_some(trained, 2)}. Freeze them with Stage.frozen, or {_NO_CACHE}",
            )
        return self.vlm.make_encoder(setup, model, split)

    def make_training(
        self, setup: Setup, model: Any, make_batch: Callable[[int, int], Batch], train_step: TrainStep
    ) -> Training:
        """Returns the `Training` for a subclass's batches and step, after checking the stage's settings.

        Args:
            setup: the stage's.
            model: the module that the method `model` has made.
            make_batch: gives the input for a step and a shard.
            train_step: the pure step.
        """
        vlm, stage = self.vlm, setup.stage
        examples = vlm.get_training_examples(setup)
        vlm.get_examples(setup, "test")  # An example that is refused shouldn't wait for the training's end.
        require(not stage.compile, "Stage.compile isn't supported for pretrained models, whose shapes vary.")
        require(
            vlm.model.dtype in ("fp32", stage.precision),
            f"Pretrained.dtype={vlm.model.dtype!r} needs Stage.precision={vlm.model.dtype!r}.",
        )
        uses_cache = vlm.uses_cache(setup)
        setup.memoize((vlm, "announced"), lambda: self._announce(setup))
        # The driver loads `start_from` into the model between now and `init`.
        tower_may_change = uses_cache and stage.start_from
        cached_tower = _hash_tower(model) if tower_may_change else None

        def init() -> TrainState:
            require(
                not tower_may_change or _hash_tower(model) == cached_tower,
                f"Stage {stage.name} starts from a vision tower that has been trained, but cached features "
                f"are those of the pretrained one. So {_NO_CACHE}",
            )
            state = setup.init_state(model)
            rounded = [name for name, param in state.params.items() if param.dtype != torch.float32]
            require(
                not rounded,
                f"Updates of {join_some(rounded, 2)} would be lost to rounding. Bind "
                "Pretrained.dtype='fp32', or train only through Stage.lora.",
            )
            if not vlm.cache_features:
                return state
            return state.replace(
                extras={_TOWER_CHECKED: torch.ones((), dtype=torch.bool, device=setup.device)}
            )

        def show_example() -> str:
            encode = vlm.make_encoder(setup, model, "train")
            limit = vlm.get_token_limit(setup)
            return format_example(describe_example(vlm.get_chat(setup), encode, limit, examples[0]))

        def get_example_name(index: int) -> str:
            return f"train/{examples.split.names[examples.find_entry(index)]}"

        return Training(init, make_batch, train_step, get_example_name, show_example=show_example)

    def _announce(self, setup: Setup) -> None:
        log.info(self.vlm.get_fast_paths(setup).describe())
        if self.vlm.cache_features and not self.vlm.uses_cache(setup):
            log.info("No features are cached, since this model doesn't take them in the place of pixels.")
        if not self.vlm.get_chat(setup).has_template:
            log.info(
                "This model has no chat template, so each completion follows its prompt as it is written."
            )

    def get_rewards(self) -> tuple[Sequence[Reward], Sequence[float]]:
        """Returns the task's own reward functions and their weights."""
        return (), ()

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        examples = self.vlm.get_examples(setup, split)
        if examples is None:
            return None
        evaluation = self._make_usual_evaluation(setup, model, split, examples)
        scoring = setup.stage.scoring
        functions, weights = self.get_rewards()  # A run of `tune` has them only during that call.
        if scoring and scoring.rewards:
            functions, weights = scoring.rewards, scoring.reward_weights
        elif scoring and not functions and self.vlm.has_questions():
            functions = [vqa_accuracy]
        if not (functions or scoring):
            return evaluation

        chat = self.vlm.get_chat(setup)
        rewards = Rewards.from_functions(functions, weights, setup, self.vlm.get_splits(setup).train_split)
        describe = lru_cache(maxsize=1)(make_describer(examples, chat, rewards, split))

        def make_completion(index: int, record: Record) -> Completion:
            tokens = record["_tokens"]
            return Completion(describe(index), record["_text"], tokens, tokens[-1] in chat.ends)

        return add_reward_scores(evaluation, rewards, make_completion, scoring)

    def make_eval_step(self, setup: Setup, model: Any, function: Callable[[Any, Any], Any]) -> EvalStep:
        """Returns `setup.make_eval_step(model, function)`, which also checks that cached features fit."""
        uses_cache = self.vlm.uses_cache(setup)
        compute_outputs = setup.make_eval_step(model, function)

        def eval_step(state: TrainState, batch: Any) -> Any:
            if uses_cache and state.params:  # An export has none, and is scored on features of its own.
                require(state.extras and _TOWER_CHECKED in state.extras, TRAINED_WITHOUT_CACHE)
            return compute_outputs(state, batch)

        return eval_step

    def _make_usual_evaluation(self, setup: Setup, model: Any, split: str, examples: Examples) -> Evaluation:
        vlm = self.vlm
        chat = vlm.get_chat(setup)
        if not (self.generates_in_evaluation() or setup.stage.scoring):
            new_tokens = None
        elif vlm.max_new_tokens:
            new_tokens = vlm.max_new_tokens
        else:
            new_tokens = self.get_max_new_tokens(setup, measure_longest_reference(chat, examples))
        scorer = Scorer(
            examples=examples,
            chat=chat,
            encode=self.make_encoder(setup, model, split),
            paths=vlm.get_fast_paths(setup),
            limit=vlm.get_token_limit(setup),
            new_tokens=new_tokens,
            graphs=get_decoding_graphs(setup),
            draws=TextDraws.of(setup),
        )
        has_scores = new_tokens and (vlm.has_questions() or examples.split.item_count())
        return Evaluation(
            len(examples),
            scorer.make_batch,
            self.make_eval_step(setup, model, scorer.compute_outputs),
            scorer.make_records,
            scorer.score,
            scorer.make_display_sample,
            scorer.score_each_example if has_scores else None,
        )

    def readable_inputs(self, setup: Setup, paths: Sequence[Path]) -> tuple[list[Path], dict[str, str]]:
        readable: list[Path] = []
        causes: dict[str, str] = {}
        for path in paths:
            if holds_conversations(self.vlm, path):
                readable.append(path)
            else:
                files, unreadable = find_readable_files([path], IMAGE_SUFFIXES, setup.cache_dir)
                readable += files
                causes |= unreadable
        return readable, causes

    def prediction(self, setup: Setup, model: Any, query: Query) -> Evaluation:
        chat = self.vlm.get_chat(setup)
        paths = self.vlm.get_fast_paths(setup)
        length = self.get_max_new_tokens(setup)
        graphs = get_decoding_graphs(setup)
        questions = list_questions(self.vlm, setup, query)
        for question in questions:
            with question.example.name_in_errors():
                chat.require_readable(question.example.conversation)

        def make_batch(indices: range) -> list[Prompt]:
            return [self._encode_question(setup, model, questions[index]) for index in indices]

        def answer(model: Any, prompts: list[Prompt]) -> Answers:
            return answer_greedily(model, paths, chat, prompts, length, graphs)

        def make_records(indices: range, answers: Answers) -> list[Record]:
            records, cut = [], []
            for index, tokens in zip(indices, list_tokens(answers), strict=True):
                question = questions[index]
                records.append(question.identity | {question.field: chat.decode(tokens)})
                if tokens[-1] not in chat.ends:
                    cut.append(question.example.name)
            if cut:
                log.warning(f"Vlm.max_new_tokens={length} has cut the text for {join_some(cut)}.")
            return records

        return Evaluation(len(questions), make_batch, setup.make_eval_step(model, answer), make_records)

    def _encode_question(self, setup: Setup, model: Any, question: Question) -> Prompt:
        """Returns a prediction's prompt, and raises if that leaves no room for an answer."""
        example = question.example
        prompt = pixel_encoder(self.vlm.get_chat(setup), question.images)(example, example.conversation)
        count = len(prompt.tokens())
        positions = get_position_limit(model.config)
        require(
            positions is None or count < positions,
            f"{example.name} has {count:,} tokens, and the model takes {positions}.",
        )
        limit = self.vlm.get_token_limit(setup)
        if limit.is_ceiling and limit.tokens is not None:
            require(
                count <= limit.tokens,
                f"{example.name} has {count:,} tokens, and Vlm.ceiling is {limit.tokens}. If the memory "
                "suffices, raise it.",
            )
        return prompt


def get_decoding_graphs(setup: Setup) -> LoopGraphs:
    """Returns what replays decoding as CUDA graphs, if the `setup`'s stage asks for those."""
    is_on = setup.stage.cuda_graphs
    return setup.memoize(("decoding graphs", is_on), lambda: LoopGraphs("Decoding", is_on))


def without_step_graphs(setup: Setup) -> Setup:
    """Returns the `setup` for the gradient pass, which can't be a CUDA graph.

    That pass's prompts vary in length, and the model reads their values on the host.
    """
    return replace(setup, stage=replace(setup.stage, cuda_graphs=False))


def list_trained_in_tower(setup: Setup, model: Any) -> list[str]:
    """Returns the names of the parameters in the `model`'s vision tower that the `setup`'s stage trains."""
    frozen = find_frozen_names(model, setup.stage.frozen, setup.stage.train_last)
    return sorted(list_tower_parameters(model) - set(frozen))


def _hash_tower(model: Any) -> str:
    return tree_digest({name: model.get_parameter(name) for name in list_tower_parameters(model)})
