"""Turns the arguments of `tune` into bindings for `experiments/chat.gin`, trains that, and exports it."""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from purestep.config import config, gin_syntax
from purestep.config.isolation import Isolation
from purestep.core.lengths import Length
from purestep.core.memory import waiting_on_host
from purestep.driver.launch import launch
from purestep.driver.request import Built, Request
from purestep.driver.run import provenance_of
from purestep.driver.train import train
from purestep.fitting.code_digests import digest_code
from purestep.fitting.defaults import choose_seed
from purestep.fitting.fit import as_python_errors
from purestep.inference.export_writer import export
from purestep.inference.load import open_checkpoint
from purestep.runtime import environment
from purestep.runtime.process_group import ProcessGroup, join
from purestep.runtime.signals import Signals
from purestep.store.checkpoints import last_trained_stage
from purestep.store.provenance import Provenance
from purestep.store.run_folder import EXPORT_DESCRIPTION, RunFolder
from purestep.tuning.stored_inputs import store_model, store_rows
from purestep.utils.errors import UserError, require
from purestep.utils.exits import log_to_standard_error
from purestep.utils.files import read_json

_USUAL_SHARDS = 4  # those of chat.gin
_FOR_REWARDS = (
    "Stage.name='rl'", "Stage.task=@VlmPolicyGradient()", "VlmPolicyGradient.vlm=@Vlm()",
    "adamw.learning_rate=5e-5",
)  # fmt: skip


def tune(
    model: Any,
    rows: Any,
    *,
    workdir: str | Path,
    validation: Any = None,
    rewards: Sequence[Callable[..., Any]] = (),
    reward_weights: Sequence[float] = (),
    processor: Any = None,
    steps: Length | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    bindings: str | Sequence[str] = (),
    device: str | None = None,
    fork_from: str | Path | None = None,
) -> Path:
    """Tunes a LoRA adapter of a pretrained model, and returns the folder of its best checkpoint's export.

    It trains `experiments/chat.gin` in the run folder `workdir`, and the same call resumes it. The export is
    `workdir/adapter`, which peft and `purestep.load` open.

    Args:
        model: a name on the Hub, the folder of a model or of a LoRA adapter, or a model of transformers or
            peft, which is left as it is.
        rows: a list of dictionaries, a `datasets.Dataset` or `DatasetDict`, or a path as for `--data`. Each
            row is a conversation or a question. Its images may be PIL images or paths.
        validation: further rows, which pick the best checkpoint. Without them, some of `rows` are held out.
        rewards: functions as for TRL. With any, it trains by GRPO instead of cross-entropy.
        reward_weights: a number for each of them. By default it is 1.
        processor: the processor or the tokenizer of a model, unless it is the one of the model's name.
        steps: a number, or a text such as "3 epochs", which is the default.
        batch_size: the conversations in a step, 8 by default.
        learning_rate: AdamW's highest, by default 3e-4, or 5e-5 with rewards.
        bindings: any further settings, such as "Lora.rank=8". Without "SEED", a new run takes torch's seed.
        device: "cpu" or "cuda". By default it is CUDA if there is a GPU.
        fork_from: another run, whose latest weights, optimizer state and step count a new run starts from.
    """
    if not logging.getLogger("purestep").hasHandlers():
        log_to_standard_error()
    folder = Path(workdir).expanduser()
    adapter, inputs = folder / "adapter", folder / "inputs"
    require(
        RunFolder(folder).is_run() or not adapter.exists(),
        f"{folder} is not a run folder, and the export would take the place of its adapter. "
        "Choose another workdir.",
    )
    rewards = [rewards] if callable(rewards) else rewards
    given = {"STEPS": steps, "BATCH_SIZE": batch_size, "adamw.learning_rate": learning_rate}
    if batch_size and batch_size < _USUAL_SHARDS:
        given["SHARDS"] = batch_size

    with ExitStack() as stack:
        for scope in (
            Isolation().active(),
            environment.preserved(),
            as_python_errors(f"run purestep replay {folder}"),
        ):
            stack.enter_context(scope)
        signals, group = stack.enter_context(Signals().installed()), stack.enter_context(join(device))
        if isinstance(model, nn.Module):  # The run loads a copy of its own.
            stack.enter_context(waiting_on_host(model))
        earlier_inputs = set(inputs.glob("*"))
        try:
            data = group.from_rank_0(lambda: store_rows(rows, validation, inputs))
            source = group.from_rank_0(lambda: store_model(model, processor, inputs))
            given |= {f"Pretrained.{name}": value for name, value in source.items()}
            origin = Path(fork_from) if fork_from else None
            given["SEED"] = group.from_rank_0(lambda: choose_seed(folder, origin))
            settings = [
                *(_FOR_REWARDS if rewards else ()),
                *(f"{name}={value!r}" for name, value in given.items() if value is not None),
                *([bindings] if isinstance(bindings, str) else bindings),
            ]
            built = _build(settings, rewards, reward_weights)
            request = Request(data=data, workdir=folder, fork_from=origin, built=built)
            run = stack.enter_context(launch(request, group))
        except UserError as error:
            for unused in set(inputs.glob("*")) - earlier_inputs if group.is_rank_0 else ():
                shutil.rmtree(unused)
            if "--columns" in str(error):
                example = "--columns=image=NAME is bindings=\"Data.columns={'image': 'NAME'}\""
                raise UserError(f"{error}\nFor tune, {example}.") from error
            raise
        with environment.explaining_torch_errors():
            train(run, signals)
            del run
            group.from_rank_0(lambda: _export_best(folder, adapter, ProcessGroup(group.device)))
    return adapter


def _build(bindings: list[str], rewards: Sequence[Callable[..., Any]], weights: Sequence[float]) -> Built:
    """No gin file can name a notebook's function, so the rewards join the experiment once it is built."""
    recipe = gin_syntax.read([gin_syntax.CONFIG_ROOT / "experiments/chat.gin"])
    experiment, used = config.build(recipe.overridden(bindings))
    provenance = provenance_of(used, with_inputs=True)
    if rewards:
        (stage,) = experiment.stages
        task = replace(stage.task, rewards=rewards, reward_weights=weights)  # type: ignore[type-var]
        experiment = replace(experiment, stages=[replace(stage, task=task)])
        objects = {f"reward {number}": digest_code(reward) for number, reward in enumerate(rewards, 1)}
        objects["list of reward weights"] = repr(list(weights))
        provenance = replace(provenance, code=Provenance.of({}, used.imports, objects).code)
    return Built(experiment, used, provenance, function="tune")


def _export_best(run: Path, adapter: Path, group: ProcessGroup) -> None:
    """A run that has trained on may have a new best, whose export then takes the old one's place."""
    if (adapter / EXPORT_DESCRIPTION).exists():
        best_step = last_trained_stage(RunFolder(run)).best_step()
        if (step := read_json(adapter / EXPORT_DESCRIPTION)["step"]) == best_step:
            return
        adapter.rename(adapter.with_name(f"adapter_of_step_{step}"))  # The user may have added to it.
    export(open_checkpoint(run, group), adapter)
