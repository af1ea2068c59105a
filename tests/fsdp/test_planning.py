"""What fsdp decides on one process: the units, the optimizers that it takes, the parts, and the estimate."""

import math

import pytest
import timm
import torch
import transformers
from torch import nn

import purestep as ps
from purestep.core.fsdp.units import assign_weights, find_units
from purestep.core.lazy_tensors import is_lazy, make_lazy
from purestep.core.shards import fitting_process_counts, local_shards, pairwise_sum
from purestep.models.text_decoder import Decoder, TextDecoder
from purestep.utils.errors import UserError
from tests import tiny_vlms
from tests.commands import bind
from tests.fsdp import programs
from tests.support import cli, refused


@pytest.mark.parametrize(
    ("name", "first", "count"),
    [
        ("vit_tiny_patch16_224", "blocks.0", 12),
        ("resnet50", "layer1.0", 16),
        ("convnext_atto", "stages.0.blocks.0", 12),
        ("swin_tiny_patch4_window7_224", "layers.0.blocks.0", 12),
    ],
)
def test_the_units_of_a_timm_model_are_its_blocks(name, first, count):
    with torch.device("meta"):
        units = find_units(timm.create_model(name), None, frozen=())
    assert (units[0], len(units)) == (first, count)


def test_the_units_of_our_decoder_are_its_layers():
    assert find_units(TextDecoder(Decoder(2, 16, 2), 8, 20, 10), None, ()) == ["layers.0", "layers.1"]


def test_a_vision_tower_has_units_only_while_it_is_frozen():
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_vlms.shared("qwen2_5_vl"))
    trained = find_units(model, None, frozen=())
    assert trained == [
        f"model.language_model.layers.{i}" for i in range(len(model.model.language_model.layers))
    ]
    assert "model.visual.blocks.0" in find_units(model, None, frozen=dict(model.named_parameters()))


def test_patterns_name_the_outermost_called_modules_and_a_shared_weight_is_the_roots():
    model = programs.Stack()
    model.layers[2].up.weight = model.layers[0].up.weight
    units = find_units(model, ["layers*"], ())
    assert units == ["layers.0", "layers.1", "layers.2"]
    assert assign_weights(model, units, 2) == {
        "": ["first.weight", "rare.weight", "layers.0.up.weight"],
        "layers.0": ["layers.0.down.weight"],
        "layers.1": ["layers.1.up.weight", "layers.1.down.weight"],
        "layers.2": ["layers.2.down.weight"],
    }


@pytest.mark.parametrize("shards", [4, 8, 12, 20])
def test_adding_round_by_round_is_the_one_tree(shards):
    values = torch.randn(shards, 1000) * 10 ** torch.randint(-3, 4, (shards, 1))
    for processes in fitting_process_counts(shards, is_interleaved=True):
        by_rank = [local_shards(shards, rank, processes, is_interleaved=True) for rank in range(processes)]
        rounds = [pairwise_sum(values[i].clone() for i in indices) for indices in zip(*by_rank, strict=True)]
        assert torch.equal(pairwise_sum(rounds), pairwise_sum(values.clone().unbind()))


def fit_with(optimizer, workdir, model=None, **options):
    return ps.fit(
        model or nn.Linear(32, 4, bias=False), lambda model, x: model(x).square().mean(), optimizer,
        programs.points(), workdir=workdir, steps=1, batch_size=4, fsdp=True, **options,
    )  # fmt: skip


def center_wide_gradients_(params, grads, state, lr_scale):
    for grad in grads.values():
        if grad.ndim == 2 and min(grad.shape) >= 128:
            grad -= grad.mean(0)


def clip_large_gradients_(params, grads, state, lr_scale):
    for grad in grads.values():
        grad.div_((grad.norm() / 100).clamp(min=1))


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (ps.from_torch(torch.optim.Adafactor), "Adafactor"),
        (ps.from_torch(torch.optim.Muon), "Muon"),
        (ps.chain([ps.Transform(lambda params: {}, clip_large_gradients_), ps.adamw(0.1)]), "adamw"),
        (ps.chain([ps.Transform(lambda params: {}, center_wide_gradients_), ps.adamw(0.1)]), "adamw"),
    ],
)
def test_an_optimizer_that_is_not_elementwise_is_refused_by_name_even_on_one_process(
    optimizer, name, tmp_path
):
    with pytest.raises(UserError, match=rf"needs an elementwise optimizer\. This one \({name}\)"):
        fit_with(optimizer, tmp_path)


def test_a_model_on_meta_needs_all_its_values(tmp_path):
    with pytest.raises(UserError, match="weight are on `meta`, and start_from doesn't give"):
        fit_with(ps.adamw(0.1), tmp_path, nn.Linear(32, 4, device="meta"))


def test_a_lazy_tensor_reads_only_when_an_operator_needs_it_and_refuses_a_write():
    values, reads = torch.randn(4, 6), []
    lazy = make_lazy(lambda: reads.append(1) or values, (4, 6), torch.bfloat16)
    view = lazy.float().T[1:3]
    assert is_lazy(view) and not reads
    assert torch.equal(view, values.bfloat16().float().T[1:3]) and len(reads) == 1
    with pytest.raises(UserError, match="can't be written to"):
        view.zero_()


@pytest.fixture(scope="module")
def qwen_7b(tmp_path_factory):
    """A folder with the published sizes of Qwen2.5-VL-7B-Instruct, and no weights."""
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"num_attention_heads": 28, "num_key_value_heads": 4},
        vision_config={"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
    )
    folder = tmp_path_factory.mktemp("qwen_7b")
    config.save_pretrained(folder)
    return ["--gin_file=experiments/chat_7b.gin", "--dry_run", *bind(f"Pretrained.name='{folder}'")]


def test_the_recipe_for_7b_is_built_on_meta_and_fits_8_gpus_but_not_one(qwen_7b):
    sharded = cli(*qwen_7b, "--processes=8", "--json").json["stages"]["xe"]
    assert sharded["parameters"] == 8_292_166_656
    bytes_of_weights = 4 * sharded["parameters"] / 1e6
    assert sharded["weights"] == pytest.approx(bytes_of_weights / 8, rel=0.01)
    assert sharded["optimizer"] == pytest.approx(2 * sharded["weights"], rel=0.01)
    assert sharded["gradients"] == pytest.approx(2 * sharded["weights"], rel=0.01)  # 2 shards on each
    assert math.ceil(sharded["total"] / 1000) == 48  # docs/how-to/large-models.md gives this.
    replicated = cli(*qwen_7b, "--processes=8", *bind("Stage.fsdp=False"), "--json").json["stages"]["xe"]
    assert replicated["total"] > 5 * bytes_of_weights


def test_an_estimate_refuses_processes_that_do_not_fit(qwen_7b):
    assert "Process counts that fit with fsdp: 1, 2, 4, 8, 16." in refused(*qwen_7b, "--processes=6")
    assert "goes with --dry_run" in refused("--gin_file=experiments/probe.gin", "--processes=2")


def test_the_estimate_of_a_model_that_needs_its_data_is_that_of_its_real_state(tmp_path):
    flags = [
        "--gin_file=experiments/finetune.gin",
        *bind("Data.scenes=(64, 4, 4)"),
        f"--workdir={tmp_path / 'run'}",
    ]
    ((_, estimate),) = cli(*flags, "--dry_run", "--processes=1", "--json").json["stages"].items()
    assert not (tmp_path / "run").exists()
    cli(*flags, "--stop_after=1")
    state = ps.past_step(tmp_path / "run", 1).state
    assert estimate["weights"] * 1e6 == pytest.approx(sum(x.nbytes for x in state.weights().values()))
    moments = ps.core.trees.list_tensors(state.opt_state)
    assert estimate["optimizer"] * 1e6 == pytest.approx(sum(x.nbytes for x in moments), rel=0.01)
