"""`tune` turns its arguments into bindings for `experiments/chat.gin`, trains that, and exports it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from purestep.config import gin_syntax
from purestep.config.build import build_experiment
from purestep.config.isolation import Isolation
from purestep.core.memory import park_on_host
from purestep.core.run_lengths import Length
from purestep.driver.launch import launch
from purestep.driver.request import BuiltExperiment, Request
from purestep.driver.train import train
from purestep.fitting.code_digests import digest_code
from purestep.fitting.defaults import choose_seed
from purestep.fitting.fit import reporting_to_program
from purestep.inference.export_writer import write_export
from purestep.inference.open_model import open_checkpoint
from purestep.runtime import environment
from purestep.runtime.process_group import ProcessGroup, join_processes
from purestep.runtime.signals import Signals
from purestep.store.checkpoints import last_trained_stage
from purestep.store.definition import make_config_provenance
from purestep.store.provenance import make_provenance
from purestep.store.run_folder import EXPORT_DESCRIPTION, RunFolder
from purestep.tuning.stored_inputs import store_model, store_rows
from purestep.utils.errors import UserError, require
from purestep.utils.files import read_json

_USUAL_SHARDS = 4  # those of chat.gin
_BINDINGS_FOR_REWARDS = (
    "Stage.name='rl'",
    "Stage.task=@VlmPolicyGradient()",
    "VlmPolicyGradient.vlm=@Vlm()",
    "adamw.learning_rate=5e-5",
)
_BINDINGS_FOR_PREFERENCES = (
    "Stage.name='dpo'",
    "Stage.task=@VlmPreferences()",
    "VlmPreferences.vlm=@Vlm()",
    "Vlm.kind='preferences'",
    "adamw.learning_rate=5e-5",
)


def tune(
    model: Any,
    rows: Any,
    *,
    workdir: str | Path,
    validation: Any = None,
    rewards: Sequence[Callable[..., Any]] = (),
    reward_weights: Sequence[float] = (),
    preferences: bool = False,
    processor: Any = None,
    steps: Length | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    bindings: str | Sequence[str] = (),
    device: str | None = None,
    fork_from: str | Path | None = None,
) -> Path:
    """Tunes a LoRA adapter of a pretrained model, and exports its best checkpoint.

    It trains `experiments/chat.gin`, and the same call resumes the run.

    Args:
        model: a name on the Hub, the folder of a model or of a LoRA adapter, or a model of transformers or
            peft, which is left as it is.
        rows: a list of dictionaries, a `datasets.Dataset` or `DatasetDict`, or a path as for `--data`. Each
            row is a conversation or a question. Its images may be PIL images or paths.
        workdir: the run folder, which gets the checkpoints, the logs and the export.
        validation: further rows, which pick the best checkpoint. Without them, some of `rows` are held out.
        rewards: reward functions as for TRL. With any, it trains by GRPO instead of cross-entropy.
        reward_weights: a weight for each reward function, by default 1.
        preferences: whether to train by DPO instead, on rows with a "chosen" and a "rejected" answer.
        processor: the processor or the tokenizer of a model, unless it is the one of the model's name.
        steps: a number, or a text such as "3 epochs", which is the default.
        batch_size: the conversations in a step, 8 by default.
        learning_rate: AdamW's highest, by default 3e-4, or 5e-5 with rewards or preferences.
        bindings: any further settings, such as "Lora.rank=8". Without "SEED", a new run takes torch's seed.
        device: "cpu" or "cuda". By default it is CUDA if there is a GPU.
        fork_from: another run, whose latest weights, optimizer state and step count a new run starts from.

    Returns:
        The export's folder, `workdir/adapter`, which peft and `purestep.load` open.

    Raises:
        UserError: if `workdir` holds a run with another model, other rows or other settings.
        FloatingPointError: if a step isn't finite. The state from before that step is saved.
    """
    folder = Path(workdir).expanduser()
    origin = Path(fork_from) if fork_from else None
    adapter_folder = folder / "adapter"
    inputs_folder = folder / "inputs"
    require(
        RunFolder(folder).is_run() or not adapter_folder.exists(),
        f"{folder} is not a run folder, and the export would take the place of its adapter. "
        "Choose another workdir.",
    )
    if callable(rewards):
        rewards = [rewards]
    if isinstance(bindings, str):
        bindings = [bindings]
    require(not (rewards and preferences), "Give tune either rewards or preferences=True.")
    settings = {"STEPS": steps, "BATCH_SIZE": batch_size, "adamw.learning_rate": learning_rate}
    if batch_size and batch_size < _USUAL_SHARDS:
        settings["SHARDS"] = batch_size

    with ExitStack() as stack:
        stack.enter_context(Isolation().activate())
        stack.enter_context(environment.preserve_torch_settings())
        stack.enter_context(reporting_to_program(f"run purestep replay {folder}"))
        signals = stack.enter_context(Signals().install())
        group = stack.enter_context(join_processes(device))
        if isinstance(model, nn.Module):  # The run loads a copy, so the GPU needn't hold the user's too.
            stack.enter_context(park_on_host(model))
        with _tidying_up_after_refusal(inputs_folder, group):
            data = group.from_rank_0(lambda: store_rows(rows, validation, inputs_folder))
            model_settings = group.from_rank_0(lambda: store_model(model, processor, inputs_folder))
            settings |= {f"Pretrained.{name}": value for name, value in model_settings.items()}
            settings["SEED"] = group.from_rank_0(lambda: choose_seed(folder, origin))
            built = _build_recipe(settings, bindings, rewards, reward_weights, preferences)
            request = Request(data=data, workdir=folder, fork_from=origin, built=built)
            run = stack.enter_context(launch(request, group))
        with environment.explain_torch_errors():
            train(run, signals)
            del run
            group.from_rank_0(lambda: _export_best(folder, adapter_folder, ProcessGroup(group.device)))
    return adapter_folder


@contextmanager
def _tidying_up_after_refusal(inputs_folder: Path, group: ProcessGroup) -> Iterator[None]:
    """At a `UserError`, deletes the inputs that were stored meanwhile, and says how `tune` takes a flag."""
    earlier_inputs = set(inputs_folder.glob("*"))
    try:
        yield
    except UserError as error:
        if group.is_rank_0:
            for unused in set(inputs_folder.glob("*")) - earlier_inputs:
                shutil.rmtree(unused)
        if "--columns" in str(error):  # The readers' messages advise flags, which `tune` doesn't have.
            example = "--columns=image=NAME is bindings=\"Data.columns={'image': 'NAME'}\""
            raise UserError(f"{error}\nFor tune, {example}.") from error
        raise


def _build_recipe(
    settings: dict[str, Any],
    users_bindings: Sequence[str],
    rewards: Sequence[Callable[..., Any]],
    reward_weights: Sequence[float],
    preferences: bool,
) -> BuiltExperiment:
    """Builds chat.gin with the `settings` that aren't None. The user's bindings override those."""
    bindings: list[str] = list(_BINDINGS_FOR_REWARDS) if rewards else []
    if preferences:
        bindings += _BINDINGS_FOR_PREFERENCES
    bindings += [f"{name}={value!r}" for name, value in settings.items() if value is not None]
    bindings += users_bindings
    recipe = gin_syntax.read([gin_syntax.CONFIG_ROOT / "experiments/chat.gin"])
    experiment, used_config = build_experiment(recipe.with_bindings(bindings))
    provenance = make_config_provenance(used_config, with_inputs=True)
    if rewards:
        # No gin file can name a notebook's function, so the rewards join the experiment once it is built.
        (stage,) = experiment.stages
        task = replace(stage.task, rewards=rewards, reward_weights=reward_weights)  # type: ignore[type-var]
        experiment = replace(experiment, stages=[replace(stage, task=task)])
        digests = {f"reward {number}": digest_code(reward) for number, reward in enumerate(rewards, 1)}
        digests["list of reward weights"] = repr(list(reward_weights))
        provenance = replace(provenance, code=make_provenance({}, used_config.imports, digests).code)
    return BuiltExperiment(experiment, used_config, provenance, function="tune")


def _export_best(run_folder: Path, adapter_folder: Path, group: ProcessGroup) -> None:
    """Exports the best checkpoint. If the run has trained on to a new best, the old export moves aside."""
    if (adapter_folder / EXPORT_DESCRIPTION).exists():
        best_step = last_trained_stage(RunFolder(run_folder)).best_step()
        exported_step = read_json(adapter_folder / EXPORT_DESCRIPTION)["step"]
        if exported_step == best_step:
            return
        # The old export isn't deleted, since the user may have added to it.
        adapter_folder.rename(adapter_folder.with_name(f"adapter_of_step_{exported_step}"))
    write_export(open_checkpoint(run_folder, group, only_exports=True), adapter_folder)
