"""Replays past steps of a run."""

from argparse import Namespace
from dataclasses import asdict

from purestep.cli.output import Output
from purestep.replay.past import trace_step
from purestep.replay.record import open_for_replay
from purestep.replay.replay import replay
from purestep.replay.tracing.traces import START_OF_A_TRACE
from purestep.runtime.environment import explaining_torch_errors
from purestep.store.outputs import require_free, write_output


@explaining_torch_errors()
def run(arguments: Namespace) -> Output:
    if out := arguments.trace and arguments.trace.expanduser():
        require_free(out, flag="--trace")
    opened = open_for_replay(
        arguments.run, arguments.data, arguments.device, arguments.gin_bindings, arguments.trust_code
    )
    result = replay(opened, arguments.stage, arguments.step, arguments.all)
    if result.mismatch:
        lines = [result.mismatch.text(), f"Recomputed {result.steps_recomputed} step(s)."]
    else:
        lines = [
            f"Identical. Recomputed {result.steps_recomputed} step(s), "
            f"up to step {result.step} of {result.stage}."
        ]
    for group in result.samples if arguments.step else ():
        lines.append(f"{group['example']}  {group['prompt']}".rstrip())
        for each in group["completions"]:
            reward = "none" if each["reward"] is None else f"{each['reward']:.4f}"
            lines.append(f"  {reward:>8}  {each['text']!r}")
    if result.nonfinite:
        lines += result.nonfinite.lines(result.step)
    if out:
        trace = trace_step(opened, arguments.stage, arguments.step)
        write_output(out, trace.as_bytes(), "replay", START_OF_A_TRACE.match, flag="--trace")
        lines.append(
            f"The {len(trace.operators):,} operators of step {trace.step} of {trace.stage} lie in {out}"
        )
    fields = {"identical": not result.mismatch, **asdict(result), "trace": out and str(out)}
    return Output(fields, "\n".join(lines), int(bool(result.mismatch)))
