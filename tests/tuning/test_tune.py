"""`tune`, adapters that a run starts from, and predictions for conversations."""

import datetime
import json
import zipfile

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

import purestep
from purestep import UserError
from tests import conversations, tiny_vlms
from tests.commands import bind, log_lines, results
from tests.conversations import noise, turn, write_rows
from tests.support import cli, contents, refused

SMALL = {"steps": 2, "batch_size": 2, "learning_rate": 0.01}
FAST = ["THREADS=1", "Vlm.max_new_tokens=4", "LOG_EVERY=1", "Stage.metric='cut_by_max_new_tokens'"]


def rows_of(count, images=0):
    return [
        {
            "messages": [turn("user", f"Say {i}."), turn("assistant", f"- {i}\n- end")],
            "images": [noise(i)] * images,
            "level": i,
        }
        for i in range(count)
    ]


def loss_by_peft(model, processor, rows):
    with torch.no_grad():
        totals, counts = zip(
            *(conversations.summed_loss(model, processor, row, [1]) for row in rows), strict=True
        )
    return float(sum(totals) / sum(counts))


def test_a_list_a_dataset_and_the_command_give_one_run(tmp_path):
    import datasets

    folder, rows = tiny_vlms.shared("idefics3"), rows_of(6, images=1)
    options = SMALL | {"bindings": FAST, "validation": rows_of(9, images=1)[6:]}
    adapter = purestep.tune(str(folder), rows, workdir=tmp_path / "list", **options)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    purestep.tune(model, datasets.Dataset.from_list(rows), workdir=tmp_path / "dataset", **options)
    assert not list((tmp_path / "dataset/inputs").glob("model-*")) and not hasattr(model, "peft_config")
    (data,) = (tmp_path / "list/inputs").iterdir()
    cli(f"--gin_file={tmp_path / 'list/config.gin'}", f"--data={data}", f"--workdir={tmp_path / 'command'}")
    assert results(tmp_path / "list") == results(tmp_path / "dataset") == results(tmp_path / "command")
    assert cli("replay", tmp_path / "list", "--all", "--json").json["identical"]

    theirs = PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")
    loss = loss_by_peft(theirs, AutoProcessor.from_pretrained(adapter), options["validation"])
    assert results(tmp_path / "list")["xe"]["best"]["scores"]["loss"] == pytest.approx(loss, rel=1e-5)

    before = contents(tmp_path / "list/inputs"), contents(adapter)
    assert purestep.tune(str(folder), rows, workdir=tmp_path / "list", **options) == adapter
    with pytest.raises(UserError, match=r"(?s)other data.*tune\(\.\.\., workdir="):
        purestep.tune(str(folder), rows[1:], workdir=tmp_path / "list", **options)
    assert (contents(tmp_path / "list/inputs"), contents(adapter)) == before


def test_an_edited_model_is_tuned_as_it_is(tmp_path):
    folder, rows = tiny_vlms.shared("llama"), rows_of(8)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data *= 2
    purestep.tune(model, rows[:6], validation=rows[6:], workdir=tmp_path, **SMALL, bindings=FAST)
    expected = loss_by_peft(model, AutoProcessor.from_pretrained(folder), rows[6:])
    assert log_lines(tmp_path)[0]["val/loss"] == pytest.approx(expected, rel=1e-5)


def test_rewards_from_python_train_by_grpo_and_an_edit_to_one_is_refused(tmp_path):
    def tune(reward):
        rows = [{"prompt": [turn("user", f"Say {i}.")], "level": i} for i in range(8)]
        bindings = [*FAST[:3], "VlmPolicyGradient.samples=3"]
        return purestep.tune(
            tiny_vlms.shared("gemma2"), rows, rewards=[reward], workdir=tmp_path, **SMALL, bindings=bindings
        )

    def by_length(prompts, completions, level):
        assert [prompt[0]["content"] for prompt in prompts] == [f"Say {i}." for i in level]
        return [len(completion[0]["content"]) for completion in completions]

    adapter = tune(by_length)
    assert any(line.get("grad_norm") for line in log_lines(tmp_path))
    assert "reward/by_length" in results(tmp_path)["rl"]["test"]["scores"]
    assert purestep.load(adapter).predict(text="Hi") == purestep.load(tmp_path).predict(text="Hi")
    assert tune(by_length) == adapter
    with pytest.raises(UserError, match="no longer repeats"):
        tune(lambda completion_ids: [sum(ids) for ids in completion_ids])


def test_plain_prompts_give_rewards_plain_texts_and_any_column(tmp_path):
    day, calls = datetime.date(2020, 1, 2), []
    rows = [{"prompt": f"Say {i}.", "answer": {"terms": [i]}, "day": day} for i in range(4)]

    def by_length(prompts, completions, answer, day):
        calls.append((prompts[0], type(completions[0]), answer[0], day[0]))
        return list(map(len, completions))

    splits = {"train_sft": rows[:3], "test_sft": rows[3:]}
    options = SMALL | {"bindings": [*FAST[:3], "VlmPolicyGradient.samples=2"], "validation": rows[3:]}
    purestep.tune(tiny_vlms.shared("llama"), splits, rewards=[by_length], workdir=tmp_path, **options)
    assert calls[-1] == ("Say 3.", str, {"terms": [3]}, "2020-01-02")


def test_a_peft_model_is_tuned_as_it_computes(tmp_path):
    """PiSSA has taken its first adapter out of the base's weights."""
    base, rows = tiny_vlms.shared("llama"), rows_of(8)
    options = SMALL | {"bindings": FAST, "validation": rows[6:]}
    model = write_adapter(tmp_path / "first", base, r=2, target_modules=["v_proj"], init_lora_weights="pissa")
    purestep.tune(model, rows[:6], workdir=tmp_path / "run", **options)
    expected = loss_by_peft(model, AutoProcessor.from_pretrained(base), rows[6:])
    assert log_lines(tmp_path / "run")[0]["val/loss"] == pytest.approx(expected, rel=1e-5)
    model.merge_adapter()
    with pytest.raises(UserError, match="would count twice"):
        purestep.tune(model, rows[:6], workdir=tmp_path / "merged", **options)


def test_the_language_model_of_a_vision_language_model_is_tuned_alone(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_vlms.shared("qwen3_5"))
    purestep.tune(model, rows_of(8), workdir=tmp_path, **SMALL, bindings=FAST)
    (copy,) = (tmp_path / "inputs").glob("model-*")
    assert json.loads((copy / "config.json").read_text())["model_type"] == model.config.model_type
    with pytest.raises(UserError, match="Qwen3_5TextModel"):
        purestep.tune(model.model, rows_of(8), workdir=tmp_path / "headless")


ADAPTERS = {
    "patterns": {
        "r": 3,
        "lora_alpha": 5,
        "use_rslora": True,
        "target_modules": ["q_proj", "down_proj"],
        "rank_pattern": {"down_proj": 2},
        "alpha_pattern": {"down_proj": 7},
    },
    "dora": {"r": 2, "use_dora": True, "target_modules": "all-linear", "task_type": "CAUSAL_LM"},
    "experts": {"r": 2, "target_modules": "all-linear"},
    "whole modules": {"r": 2, "target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
}


def write_adapter(folder, base, **settings):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**settings))
    for param in model.parameters():
        if param.requires_grad:
            param.data = param.data + 0.1 * torch.randn_like(param)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_run_starts_from_a_peft_folder_with_its_rank_scale_and_modules(name, tmp_path):
    base, rows, run = (
        tiny_vlms.shared("deepseek_v3" if name == "experts" else "llama"),
        rows_of(8),
        tmp_path / "run",
    )
    first, tokenizer = (
        write_adapter(tmp_path / "first", base, **ADAPTERS[name]),
        AutoProcessor.from_pretrained(base),
    )
    data = write_rows(tmp_path, [row | {"split": "train" if row["level"] < 6 else "val"} for row in rows])
    flags = [
        "--gin_file=experiments/chat.gin",
        f"--data={data}",
        *bind(f"Pretrained.name='{tmp_path / 'first'}'", "STEPS=2", "adamw.learning_rate=0.01", *FAST),
    ]
    assert "has" in refused(*flags, *bind("Lora.rank=9"), f"--workdir={run}")
    cli(*flags, f"--workdir={run}", "--stop_after=1")
    assert log_lines(run)[0]["val/loss"] == pytest.approx(loss_by_peft(first, tokenizer, rows[6:]), rel=1e-5)
    (tmp_path / "first").rename(tmp_path / "gone")
    cli(f"--workdir={run}")

    cli("export", run, tmp_path / "adapter", "--step=2")
    cli("export", run, tmp_path / "merged", "--step=2", "--merge")
    tuned = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter", strict_adapter_check="error"
    )
    assert {n: x.shape for n, x in tuned.named_parameters()} == {
        n: x.shape for n, x in first.named_parameters()
    }
    expected = cli("predict", run, data, "--step=2").out
    for folder, model in {
        "adapter": tuned,
        "merged": AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    }.items():
        assert loss_by_peft(model, tokenizer, rows[6:]) == pytest.approx(
            log_lines(run)[-1]["val/loss"], rel=1e-4
        )
        assert cli("predict", tmp_path / folder, data).out == expected
    origin = zipfile.ZipFile(tmp_path / "adapter/assets/base_model.zip").read("origin.json")
    assert (
        str(base.parent).encode() not in origin
        and not (tmp_path / "adapter/assets/first_adapter.zip").exists()
    )


def test_an_export_and_a_peft_model_are_adapters_to_start_from(tmp_path):
    base, rows = tiny_vlms.shared("llama"), rows_of(8)
    options = SMALL | {"bindings": FAST, "validation": rows[6:]}
    model = write_adapter(tmp_path / "first", base, **ADAPTERS["patterns"])
    adapter = purestep.tune(model, rows[:6], workdir=tmp_path / "one", **options)
    expected = loss_by_peft(model, AutoProcessor.from_pretrained(base), rows[6:])
    assert log_lines(tmp_path / "one")[0]["val/loss"] == pytest.approx(expected, rel=1e-5)
    purestep.tune(adapter, rows[:6], workdir=tmp_path / "two", **options)
    assert (
        log_lines(tmp_path / "two")[0]["val/loss"]
        == results(tmp_path / "one")["xe"]["best"]["scores"]["loss"]
    )

    config = json.loads((tmp_path / "first/adapter_config.json").read_text())
    (tmp_path / "first/adapter_config.json").write_text(json.dumps(config | {"r": 4}))
    with pytest.raises(UserError, match="doesn't fit its base model"):
        purestep.tune(tmp_path / "first", rows[:6], workdir=tmp_path / "three", **options)


def test_predict_takes_conversations_in_their_order(tmp_path):
    adapter = purestep.tune(
        tiny_vlms.shared("qwen2_5_vl"), rows_of(6, 1), workdir=tmp_path / "run", **SMALL, bindings=FAST
    )
    model, rows = purestep.load(adapter), conversations.chat_rows() * 3
    records = model.predict(rows)
    assert [record["conversation"] for record in records] == [f"<conversation {i}>" for i in range(15)]
    answers = [record["answer"] for record in records]
    assert answers[:5] * 3 == answers and len(set(answers)) > 3
    from_file = cli("predict", adapter, write_rows(tmp_path / "new", rows), "--json").json["predictions"]
    assert [record["answer"] for record in from_file] == answers
    assert model.predict(rows[0]["messages"][:-1])[0]["answer"] == answers[0]
    with_image = [turn("user", "Read ", {"type": "image", "image": rows[3]["images"][0]}, "\nand copy it.")]
    assert model.predict(with_image)[0]["answer"] == answers[3]
    assert cli("predict", adapter, "--text=Indent it.", "--json").json["predictions"] == [
        {"text": "Indent it.", "answer": answers[1]}
    ]
    assert [record["answer"] for record in model.predict(tmp_path / "new")] == answers
    in_place = model.predict(rows[3]["images"][0], text="Read <image>\nand copy it.")
    assert in_place[0]["answer"] == answers[3]
