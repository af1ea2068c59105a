"""Finds the example behind a jump of the gradient, by replaying that step with a gradient for each example.

purestep --gin_file=examples/spirals.gin --gin_bindings='Spirals.mislabelled=123' --workdir=runs/mislabelled
python examples/find_mislabelled.py runs/mislabelled
"""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from spirals import network
from torch.func import functional_call, grad, vmap

import purestep as ps

run, model = Path(sys.argv[1]), network()
last_epoch = [json.loads(line) for line in (run / "fingerprints.jsonl").read_text().splitlines()[-8:]]
step = max(last_epoch, key=lambda line: float.fromhex(line["grad_norm"]))["step"]

_, state, sharded = ps.past_step(run, step)
batch = {name: torch.cat([shard[name] for shard in sharded.shards]) for name in sharded.shards[0]}


def gradient_norm(point: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    gradients = grad(lambda params: F.cross_entropy(functional_call(model, params, point), label))(
        state.params
    )
    return torch.stack([gradient.norm() for gradient in gradients.values()]).norm()


norms = vmap(gradient_norm)(batch["points"], batch["label"])
print(f"In step {step}, the median example's gradient has the norm {norms.median():.2g}.")
print(f"The largest, {norms.max():.2g}, is that of example {batch['example'][norms.argmax()]}")
