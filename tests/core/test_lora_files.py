import copy

import torch
from peft import PeftModel
from torch import nn

import purestep as ps


def test_an_adapter_holds_the_statistics_that_training_has_moved(tmp_path):
    base = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model, lora, optimizer = copy.deepcopy(base), ps.Lora(modules=["0"], rank=2), ps.adam(0.1)
    lora.add_to(model)
    inputs = 5 + torch.randn(8, 3)
    train_step = ps.make_train_step(model, lambda model, x: model(x).square().mean(), optimizer)
    state, _ = train_step(ps.init_state(model, optimizer), inputs)
    assert state.buffers["1.running_mean"].any()

    ps.save_lora(model, state, lora, tmp_path / "adapter")
    state.load_into(model)
    loaded = PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(loaded.eval()(inputs), model.eval()(inputs))
