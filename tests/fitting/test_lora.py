"""`fit` with LoRA adapters."""

import copy

import peft
import pytest
import torch
import transformers as hf

import purestep as ps
from purestep.testing import assert_trees_equal
from tests.fitting.points import (
    fit,
)
from tests.plain_loop import weights_of


@pytest.mark.parametrize("also_train", [(), ["model.norm.*"]])
def test_lora_leaves_the_model_alone_and_one_call_saves_it(also_train, run, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, ids = (
        hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=20)).eval(),
        torch.randint(20, (12, 5)),
    )
    original, lora = copy.deepcopy(model), ps.Lora(rank=2, also_train=also_train)
    options = {"dataset": list(ids), "loss": lambda model, x: model(x, labels=x).loss, "lora": lora}
    fit(run, model, stop_after=2, **options)
    state = fit(run, model, **options)
    assert repr(model) == repr(original) and all(param.requires_grad for param in model.parameters())
    assert_trees_equal(weights_of(model), weights_of(original))

    ps.save_lora(model, state, lora, tmp_path / "adapter")
    with pytest.raises(ps.UserError, match=r"add_to\(model\)"):
        state.load_into(model)
    lora.add_to(model)
    state.load_into(model)
    ps.save_lora(model, state, lora, tmp_path / "merged", merge=True)
    merged, report = hf.LlamaForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    expected = model(ids).logits
    assert not torch.allclose(expected, original(ids).logits, atol=0.01)
    for loaded in (merged, peft.PeftModel.from_pretrained(original, tmp_path / "adapter")):
        torch.testing.assert_close(loaded(ids).logits, expected, atol=1e-4, rtol=1e-4)
