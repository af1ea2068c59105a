"""The loops that purestep is compared with."""

import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pycocoevalcap.cider.cider import Cider
from torch import Tensor

from benchmarks.measure import WARM_UP, median_gap, median_seconds, memory_mb
from benchmarks.peer_model import Batch, Captioner, Captions
from benchmarks.workloads import SAMPLES, Workload
from purestep.data.text.tokenizer import END, SPECIALS, START


def eager(
    work: Workload, data: Path, scratch: Path, tuned: bool = False, compiled: bool = False
) -> dict[str, float]:
    """Times an eager loop. A `tuned` one has a fused optimizer and channels-last images."""
    import torch._dynamo  # torch.optim would import it later, and imports don't count as memory.

    imports = memory_mb("VmRSS")
    dataset = Captions(work, data)
    layout = torch.channels_last if tuned and work.backbone else torch.contiguous_format
    model = Captioner(work, len(dataset.tokenizer)).to(memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=tuned or None)
    forward = torch.compile(model) if compiled else model
    moments = []
    for step, (inputs, tokens, _) in enumerate(islice(dataset.loader(), WARM_UP + work.steps + 1)):
        moments.append(time.perf_counter())
        optimizer.zero_grad()
        if compiled:  # One graph for all lengths.
            torch._dynamo.maybe_mark_dynamic(tokens, 1)
        loss = forward(inputs.contiguous(memory_format=layout), tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        if step % 10 == 0:
            print(step, loss.item())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, scratch / "last.pt")
    return {"seconds": median_gap(moments), "memory": memory_mb("VmHWM") - imports}


def lightning(work: Workload, data: Path, scratch: Path) -> dict[str, float]:
    import lightning

    imports, moments = memory_mb("VmRSS"), []
    dataset = Captions(work, data)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Captioner(work, len(dataset.tokenizer))

        def training_step(self, batch: Batch) -> Tensor:
            moments.append(time.perf_counter())
            loss = self.model(*batch[:2])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 1e-4)

    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=WARM_UP + work.steps + 1, gradient_clip_val=10.0, log_every_n_steps=10,
        default_root_dir=scratch, enable_progress_bar=False,
    )  # fmt: skip
    trainer.fit(Module(), dataset.loader())
    return {"seconds": median_gap(moments), "memory": memory_mb("VmHWM") - imports}


@torch.no_grad()
def decode(model: Captioner, inputs: Tensor, length: int, choose: Callable[[Tensor], Tensor]) -> Tensor:
    """Encodes the images, and runs the decoder over the whole prefix for each token."""
    memory, tokens = model.encode(inputs), torch.full((len(inputs), 1), START, device=inputs.device)
    for _ in range(length):
        logits = model.logits(memory, tokens)[:, -1]
        logits[:, :SPECIALS] = -torch.inf  # The end token too, which fixes the length.
        tokens = torch.cat([tokens, choose(logits)], 1)
    return tokens


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1, keepdim=True)


def negative_log_likelihood(model: Captioner, inputs: Tensor, tokens: Tensor) -> Tensor:
    logits = model.logits(model.encode(inputs), tokens[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none").view(
        len(tokens), -1
    )


def classic_scst(work: Workload, data: Path, scratch: Path) -> dict[str, float]:
    dataset = Captions(work, data)
    model, batches = Captioner(work, len(dataset.tokenizer)), iter(dataset.loader())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        classic_scst_loss(model, dataset, next(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()

    return {"seconds": median_seconds(step, max(1, work.steps // 3))}


def classic_scst_loss(model: Captioner, dataset: Captions, batch: Batch) -> Tensor:
    (inputs, _, references), length = batch, dataset.work.sampled_length

    def rewards(tokens: Tensor) -> Tensor:
        texts = dataset.tokenizer.decode([[token for token in row if token > END] for row in tokens.tolist()])
        scores = Cider().compute_score(
            dict(enumerate(references)), {i: [text] for i, text in enumerate(texts)}
        )
        return torch.tensor(scores[1], dtype=torch.float32, device=tokens.device)

    model.eval()
    baseline = rewards(decode(model, inputs, length, greedy))
    drawn = [decode(model, inputs, length, lambda x: x.softmax(-1).multinomial(1)) for _ in range(SAMPLES)]
    advantage = torch.stack([rewards(tokens) - baseline for tokens in drawn], 1)
    model.train()
    return (
        advantage.view(-1, 1) * negative_log_likelihood(model, inputs, torch.stack(drawn, 1).flatten(0, 1))
    ).mean()
