from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import purestep as ps
from purestep.models.backbones import DeterministicBicubic, HuggingFace
from tests import formats
from tests.fake_gpu import pretend_gpu


@pytest.mark.parametrize(
    "options",
    [{"size": (4, 9)}, {"size": 5, "antialias": True}, {"scale_factor": 1.6, "align_corners": True}],
)
def test_bicubic_resizing_keeps_its_bits_and_has_torchs_gradient(options):
    x = torch.randn(2, 3, 7, 6, generator=torch.Generator().manual_seed(0), requires_grad=True)
    expected = F.interpolate(x, mode="bicubic", **options)
    with DeterministicBicubic():
        resized = F.interpolate(x, mode="bicubic", **options)
    assert torch.equal(resized, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.sin().sum(), x) for output in (resized, expected))
    )


@pytest.mark.parametrize(
    "options", [{"cuda_graphs": True}, {"compile": True}, {"precision": "bf16"}], ids=str
)
def test_it_works_inside_a_step(options, monkeypatch):
    def loss(model, x):
        resized = F.interpolate(model.weight, (5, 5), mode="bicubic")
        return ps.Mean((resized * x).sin().sum(), 1)

    def deterministic_loss(model, x):
        with DeterministicBicubic():
            return loss(model, x)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    device = "cpu" if "compile" in options else "cuda"  # The stand-in can't be compiled.
    with pretend_gpu() if device == "cuda" else nullcontext() as gpu:
        model, optimizer = torch.nn.Conv2d(1, 2, 3).to(device), ps.sgd(1.0, 0.9)
        x, step = (
            torch.randn(5, 5).to(device),
            ps.make_train_step(model, deterministic_loss, optimizer, **options),
        )
        state, _ = step(ps.init_state(model, optimizer), x)
        loss(model.cpu(), x.cpu()).total.backward()
        torch.testing.assert_close(state.params["weight"].cpu(), model.weight - model.weight.grad)
    assert "cuda_graphs" not in options or len(gpu.graphs) == 1


def test_dinov2_trains_on_a_gpu_without_the_nondeterministic_kernel(tmp_path, gpu):
    backbone = HuggingFace(str(formats.tiny_dinov2(tmp_path)), pretrained=False)
    encoder = backbone.build(backbone.describe(), image_size=24).cuda()
    with gpu.counting() as counts:
        encoder(torch.zeros(2, 24, 24, 3, dtype=torch.uint8, device="cuda")).sum().backward()
    assert {name for name in counts.kernels if "bicubic" in name} == {"upsample_bicubic2d"}
    assert encoder.net.embeddings.position_embeddings.grad is not None
