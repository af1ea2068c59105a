"""Makes sure that stored weights meet the model that they were trained in, whatever was edited since."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from purestep.core.checks.model_calls import Call, has_same_outputs, repeat_calls, sample_outputs
from purestep.driver.evaluation import build_chunk, cut_into_chunks, find_other_score
from purestep.driver.held_out import build_evaluation
from purestep.driver.model_calls import has_own_model
from purestep.inference.trained_model import Trained, load_checkpoint
from purestep.runtime import environment
from purestep.runtime.transfer import to_device
from purestep.store import checkpoint_format
from purestep.store.assets import AssetStore
from purestep.store.definition import Definition, compare, list_pairs
from purestep.store.provenance import changed_code
from purestep.store.run_folder import CONFIG, RunFolder
from purestep.tasks.interface import Evaluation
from purestep.utils.errors import UserError, require


def open_checked(
    path: Path,
    open_with: Callable[[Sequence[str]], Trained],
    bindings: Sequence[str],
    find_difference: Callable[[Trained], str | None],
) -> Trained:
    """Returns `open_with(bindings)`, unless today's code makes another model of the run or export at `path`.

    `find_difference` returns how a model differs from the stored one, if it does. Bindings may be meant to
    change what the model does, or to restore a default. So it may agree either without them or with them.
    """
    folder = RunFolder(path)
    if not (folder.config().outside_imports() or folder.checksums.fault(CONFIG)):
        return open_with(bindings)
    agrees_without_bindings = False
    if bindings:
        with suppress(UserError):  # It may not build without them.
            agrees_without_bindings = not find_difference(open_with(()))
    source = open_with(bindings)
    difference = None if agrees_without_bindings else find_difference(source)
    require(
        not source.run.group.from_rank_0(lambda: difference),
        f"The weights in {path} belong to another model than today's code builds: {difference}. Restore the "
        "code that they were trained with.",
    )
    return source


def find_difference_in_export(description: dict[str, Any], source: Trained) -> str | None:
    """Repeats the calls that the export has recorded."""
    (code,) = source.run.definition.provenance.code
    edits = changed_code(description["code"], code) if description["code"] is not None else []
    is_same = _repeats_calls(source, description["calls"], [description["environment"]])
    if is_same is None and edits:
        return f"{'; '.join(edits)}, and the export has no record by which to judge that"
    return "; ".join(["on a recorded input it gives other outputs", *edits]) if is_same is False else None


def find_difference_in_run(source: Trained) -> str | None:
    """Repeats the checkpoint's recorded calls and, after an edit, a recorded evaluation too."""
    run, stage, _, state = source
    stored = Definition.read(run.folder, with_sources=False, is_tolerant=True).as_last_launched()
    changes = compare(stored, run.definition)
    if not (changes.settings or has_own_model(run)):
        return None
    step, edits = int(state.step), [*list_pairs(changes.settings), *changes.edits]
    calls = checkpoint_format.read_manifest(run.checkpoints(stage).path(step)).calls
    is_same = _repeats_calls(source, calls, run.info.environments_of(stage.name, step))
    if is_same is False:
        return "; ".join(["on a recorded input it gives other outputs", *edits])
    if not edits and changes.is_code_known:
        return None

    if validated := _own_validation(source):
        difference = _find_other_evaluation(*validated)
        return difference and "; ".join([difference, *edits])
    if is_same is None and changes.edits:
        return f"{'; '.join(edits)}, and without the run's own validation data nothing tells to what effect"
    return None


def _repeats_calls(source: Trained, calls: list[Call], olds: list[dict[str, str]]) -> bool | None:
    """Returns None if there is no call that can be repeated."""
    run, stage, model, state = source
    recorded = {(call["module"], call["method"]): call["outputs"] for call in calls}
    tolerance = environment.rounding_error(stage.precision, [*olds, run.environment()])
    agreements = [
        has_same_outputs(recorded[call["module"], call["method"]], call["outputs"], tolerance)
        for call in repeat_calls(model, state, stage.precision, calls)
    ]
    return all(agreements) if agreements else None


def _own_validation(source: Trained) -> tuple[Trained, Evaluation] | None:
    """Returns the best checkpoint with its validation, if the run's own data is still there as it was."""
    run, stage, model, state = source
    best = run.checkpoints(stage).result()["best"]
    # What is read here mustn't count as used by the command, or end up in an export.
    assets = AssetStore(run.folder.path, run.group, writable=False)
    run = replace(run, info=run.folder.info(), assets=assets, memo={}, readings=[])
    if not best or (run.info.data and not Path(run.info.data).exists()):
        return None
    with suppress(UserError):
        if compare(Definition.read(run.folder, is_tolerant=True), run.define_with(run.sources())).data:
            return None
        source = Trained(run, stage, model, state)
        if best["step"] != int(state.step):
            source = load_checkpoint(run, stage.name, best["step"])
        if validation := build_evaluation(run, stage, source.model, "val"):
            return source, validation
    return None


def _find_other_evaluation(best: Trained, validation: Evaluation) -> str | None:
    """Compares the outputs for the first chunk, so that an edit to a score or a reward is free."""
    run, stage, _, state = best
    manifest = checkpoint_format.read_manifest(run.checkpoints(stage).path(int(state.step)))
    olds, new = run.info.environments_of(stage.name, manifest.step), run.environment()
    is_elsewhere = environment.has_other_machine(olds, new) or not run.experiment.deterministic
    if not manifest.evaluation or environment.differs_in(olds, new, "device"):
        scores = {
            name: x
            for name, x in run.checkpoints(stage).result()["best"]["scores"].items()
            if "reward" not in name
        }
        difference = find_other_score(
            scores, lambda: run.evaluate(stage, validation, state).scores, is_elsewhere
        )
        return difference and f"at step {manifest.step}, the validation {difference}"

    def evaluate_first_chunk() -> Any:
        batch = build_chunk(validation, cut_into_chunks(validation, stage.eval_batch_size)[0])
        return sample_outputs(validation.eval_step(state, to_device(batch, run.group.device)))

    # On another machine, rounding may tip a class or a token.
    recorded = [x for x in manifest.evaluation["outputs"] if x["is_float"] or not is_elsewhere]
    outputs = evaluate_first_chunk()
    if has_same_outputs(recorded, outputs, environment.rounding_error(stage.precision, [*olds, new])):
        return None
    if outputs != evaluate_first_chunk():
        return None  # It never was repeatable.
    return f"at step {manifest.step}, the first validation examples get other outputs"
