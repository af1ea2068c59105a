"""Makes sure that stored weights meet the model that they were trained in, whatever was edited since.

Checkpoints and exports record some calls of a user's model with their outputs. These are repeated here.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from purestep.core.checks.model_calls import Call, has_same_outputs, repeat_calls, sample_outputs
from purestep.driver.evaluation import build_chunk, cut_into_chunks, find_other_score
from purestep.driver.leaked_examples import build_evaluation
from purestep.driver.recording.call_recorder import has_custom_model
from purestep.inference.trained_model import TrainedModel, load_checkpoint
from purestep.runtime import environment
from purestep.runtime.devices import to_device
from purestep.store import checkpoint_format
from purestep.store.assets import AssetStore
from purestep.store.definition import Definition, compare_definitions
from purestep.store.provenance import list_code_changes
from purestep.store.run_folder import CONFIG, RunFolder
from purestep.task import Evaluation
from purestep.utils.errors import UserError, require

_OTHER_OUTPUTS = "on a recorded input it gives other outputs"


def open_and_check(
    path: Path,
    open_with: Callable[[Sequence[str]], TrainedModel],
    bindings: Sequence[str],
    find_difference: Callable[[TrainedModel], str | None],
) -> TrainedModel:
    """Opens a model, and raises a `UserError` if today's code builds another one than was trained.

    Args:
        path: the run folder or the export.
        open_with: opens the model with some gin bindings.
        bindings: the user's bindings. They may be meant to change what the model does, or to restore a
            default. So the model passes if it agrees either without them or with them.
        find_difference: returns how a model differs from the stored one, or None.
    """
    folder = RunFolder(path)
    may_be_edited = folder.config().outside_imports() or folder.checksums.find_fault(CONFIG)
    if not may_be_edited:
        return open_with(bindings)
    agrees_without_bindings = False
    if bindings:
        with suppress(UserError):  # The model may not build without them.
            agrees_without_bindings = not find_difference(open_with(()))
    trained = open_with(bindings)
    difference = None if agrees_without_bindings else find_difference(trained)
    require(
        not trained.run.group.from_rank_0(lambda: difference),
        f"The weights in {path} belong to another model than today's code builds: {difference}. Restore the "
        "code that they were trained with.",
    )
    return trained


def find_difference_in_export(description: dict[str, Any], trained: TrainedModel) -> str | None:
    """Repeats the calls that an export has recorded, and returns how the model differs, or None.

    Args:
        description: the content of the export's export.json.
        trained: the export's weights in the model that today's code builds.
    """
    (code,) = trained.run.definition.provenance.code
    edits = [] if description["code"] is None else list_code_changes(description["code"], code)
    agrees = _agrees_with_calls(trained, description["calls"], [description["environment"]])
    if agrees is False:
        return "; ".join([_OTHER_OUTPUTS, *edits])
    if agrees is None and edits:
        return f"{'; '.join(edits)}, and the export has no record by which to judge that"
    return None


def find_difference_in_run(trained: TrainedModel) -> str | None:
    """Returns how the model in `trained` differs from the one that its run has trained, or None.

    It repeats the checkpoint's recorded calls and, after an edit, a recorded evaluation too.
    """
    run, stage, _, state = trained
    stored = Definition.read(run.folder, with_sources=False, is_tolerant=True).with_latest_code()
    changes = compare_definitions(stored, run.definition)
    if not (changes.settings or has_custom_model(run)):
        return None
    step = int(state.step)
    edits = changes.describe_edits()
    calls = checkpoint_format.read_manifest(run.checkpoints(stage).path(step)).calls
    agrees = _agrees_with_calls(trained, calls, run.info.environments_of(stage.name, step))
    if agrees is False:
        return "; ".join([_OTHER_OUTPUTS, *edits])
    if not edits and changes.is_code_known:
        return None

    best_with_validation = _open_best_with_validation(trained)
    if best_with_validation:
        difference = _find_other_evaluation(*best_with_validation)
        return "; ".join([difference, *edits]) if difference else None
    if agrees is None and changes.edits:
        return f"{'; '.join(edits)}, and without the run's own validation data nothing tells to what effect"
    return None


def _agrees_with_calls(
    trained: TrainedModel, calls: list[Call], past_environments: list[dict[str, str]]
) -> bool | None:
    """Returns whether the recorded calls give their outputs again, or None if none can be repeated."""
    run, stage, model, state = trained
    recorded = {(call["module"], call["method"]): call["outputs"] for call in calls}
    tolerance = environment.rounding_error(stage.precision, [*past_environments, run.environment()])
    agreements = [
        has_same_outputs(recorded[call["module"], call["method"]], call["outputs"], tolerance)
        for call in repeat_calls(model, state, stage.precision, calls)
    ]
    return all(agreements) if agreements else None


def _open_best_with_validation(trained: TrainedModel) -> tuple[TrainedModel, Evaluation] | None:
    """Returns the best checkpoint with its validation, if the run's own data is still there as it was."""
    run, stage, model, state = trained
    best_result = run.checkpoints(stage).result()["best"]
    # What is read here mustn't count as used by the command, or end up in an export.
    assets = AssetStore(run.folder.path, run.group, writable=False)
    run = replace(run, info=run.folder.info(), assets=assets, memo={}, readings=[])
    if not best_result or (run.info.data and not Path(run.info.data).exists()):
        return None
    with suppress(UserError):
        if compare_definitions(
            Definition.read(run.folder, is_tolerant=True), run.define_with(run.collect_sources())
        ).data:
            return None
        if best_result["step"] == int(state.step):
            best = TrainedModel(run, stage, model, state)
        else:
            best = load_checkpoint(run, stage.name, best_result["step"])
        validation = build_evaluation(run, stage, best.model, "val")
        if validation:
            return best, validation
    return None


def _find_other_evaluation(best: TrainedModel, validation: Evaluation) -> str | None:
    """Returns how the best checkpoint's validation differs from its record, or None.

    Where it can, it compares the outputs for the first chunk, so that an edit to a score or a reward is free.
    """
    run, stage, _, state = best
    manifest = checkpoint_format.read_manifest(run.checkpoints(stage).path(int(state.step)))
    past_environments = run.info.environments_of(stage.name, manifest.step)
    present_environment = run.environment()
    may_round_otherwise = (
        environment.has_other_machine(past_environments, present_environment)
        or not run.experiment.deterministic
    )
    if not manifest.evaluation or environment.differs_in(past_environments, present_environment, "device"):
        best_scores = run.checkpoints(stage).result()["best"]["scores"]
        scores = {name: score for name, score in best_scores.items() if "reward" not in name}
        difference = find_other_score(
            scores, lambda: run.evaluate(stage, validation, state).scores, may_round_otherwise
        )
        return f"at step {manifest.step}, the validation {difference}" if difference else None

    def evaluate_first_chunk() -> Any:
        batch = build_chunk(validation, cut_into_chunks(validation, stage.eval_batch_size)[0])
        return sample_outputs(validation.eval_step(state, to_device(batch, run.group.device)))

    recorded = manifest.evaluation["outputs"]
    if may_round_otherwise:  # Rounding may tip a class or a token.
        recorded = [output for output in recorded if output["is_float"]]
    outputs = evaluate_first_chunk()
    tolerance = environment.rounding_error(stage.precision, [*past_environments, present_environment])
    if has_same_outputs(recorded, outputs, tolerance):
        return None
    if outputs != evaluate_first_chunk():
        return None  # The evaluation never was repeatable.
    return f"at step {manifest.step}, the first validation examples get other outputs"
