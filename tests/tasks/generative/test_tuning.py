"""Tuning a pretrained model end to end: what is stored, exported, reported and refused."""

import json
import re
import shutil
import subprocess
import sys
from functools import cache

import pytest
import torch

import purestep
from purestep.driver.run import open_run
from tests import formats, shrunken, tiny_vlms
from tests.commands import bind, log_lines, results
from tests.support import assert_same_run, cli, first_job, job_at, refused, sharded_batch, write_images

FAST = bind("STEPS=2", "EVAL_EVERY=2")
# The last checkpoint is exported, so that its adapter has moved far enough to change the texts.
STRONG = bind("xe/adamw.learning_rate=0.05", "rl/adamw.learning_rate=0.05", "cosine.warmup=0")


def flags(folder, model, *bindings, data=None):
    usual = shrunken.arguments("vlm_photos", folder, data)
    return [*usual, *FAST, *bind(f"Pretrained.name='{model}'", "Vlm.image_options={}", *bindings)]


@pytest.fixture(scope="module")
def tuned_run_of(tmp_path_factory):
    @cache
    def run_of(family):
        folder = tmp_path_factory.mktemp(family)
        cli(*flags(folder, tiny_vlms.shared(family)), *STRONG, f"--workdir={folder / 'run'}")
        return folder / "run"

    return run_of


def captions(model, photos, *further):
    return [
        record["caption"] for record in cli("predict", model, photos, *further, "--json").json["predictions"]
    ]


def test_the_cards_code_reproduces_predict_in_a_process_without_purestep(tuned_run_of, tmp_path):
    names, programs, expected = list(write_images(tmp_path / "photos", 3)), [], []
    random_run = tmp_path / "random"
    cli(*shrunken.arguments("vlm", tmp_path), *FAST, *STRONG, f"--workdir={random_run}")
    # The last has the type of SmolVLM.
    runs = [tuned_run_of("llava"), tuned_run_of("qwen2_5_vl"), random_run]
    for index, run in enumerate(runs):
        ours = captions(run, tmp_path / "photos", "--step=2")
        assert ours != captions(run, tmp_path / "photos", "--stage=xe", "--step=0")
        for merge in ([], ["--merge"]):
            out = tmp_path / f"export{index}{len(merge)}"
            cli("export", run, out, "--step=2", *merge)
            assert captions(out, tmp_path / "photos") == ours
            assert (
                (out / "model.safetensors").exists() == bool(merge) != (out / "adapter_config.json").exists()
            )
            assert len({file.stat().st_mode for file in out.rglob("*") if file.is_file()}) == 1
            assert (out / "base").exists() == (run == random_run and not merge)
            code = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[-1]
            code = code.replace(
                "model, 'THIS_FOLDER')", "model, 'THIS_FOLDER', strict_adapter_check='error')"
            )
            code = code.replace("THIS_FOLDER", str(out)).replace("print(", "answers.append(")
            programs += [code.replace("photo.jpg", f"photos/{name}") for name in names]
            expected += ours
    start, end = (
        "import json, sys\nsys.modules['purestep'] = None\nanswers = []\n",
        "print(json.dumps(answers))",
    )
    (tmp_path / "program.py").write_text("".join([start, *programs, end]))
    done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected


def test_a_run_needs_no_model_folder_and_an_export_checks_its_base(tmp_path, monkeypatch):
    model, run = shutil.copytree(tiny_vlms.shared("llava"), tmp_path / "model"), tmp_path / "run"
    cli(*flags(tmp_path, model), f"--workdir={tmp_path / 'straight'}")
    cli(*flags(tmp_path, model), f"--workdir={run}", "--stop_after=1")
    moved = model.rename(tmp_path / "moved")
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "empty_cache"))
    cli(f"--workdir={run}")
    assert_same_run(run, tmp_path / "straight")
    assert len(list((run / "frozen_weights").iterdir())) == 1
    cli(f"--from={run}", "--stage=rl", "--step=0", f"--workdir={tmp_path / 'fork'}")
    assert results(tmp_path / "fork")["rl"]["state_digest"] == results(run)["rl"]["state_digest"]
    assert cli("evaluate", run, "--json").json["scores"] == results(run)["rl"]["test"]["scores"]

    cli("export", run, out := tmp_path / "export")
    photos = tmp_path / "data/images/val00.png"
    assert str(model) in refused("predict", out, photos)
    assert captions(out, photos, *bind(f"Pretrained.name='{moved}'")) == captions(run, photos)
    tiny_vlms.write(model, "llava", seed=1)
    assert "doesn't hold the weights that this model was trained from" in refused("predict", out, photos)
    assert "is an export for transformers" in refused(
        *flags(tmp_path, moved, f"xe/Stage.start_from='{out}'"), f"--workdir={tmp_path / 'child'}"
    )
    (out / "adapter_config.json").write_text("{}")
    assert "adapter_config.json is corrupt" in refused("predict", out, photos)


def test_a_model_in_bf16_resumes_and_exports(tmp_path):
    usual = [*shrunken.arguments("vlm_coco", tmp_path), *FAST, *bind("Pretrained.dtype='bf16'")]
    cli(*usual, f"--workdir={tmp_path / 'straight'}")
    cli(*usual, f"--workdir={tmp_path / 'run'}", "--stop_after=3")
    cli(f"--workdir={tmp_path / 'run'}")
    assert_same_run(tmp_path / "run", tmp_path / "straight")
    cli("export", tmp_path / "run", tmp_path / "export")
    photos = tmp_path / "data/val2017"
    assert captions(tmp_path / "export", photos) == captions(tmp_path / "run", photos)


def test_cached_features_give_the_bits_of_the_tower_in_the_step(tuned_run_of, tmp_path):
    uncached = flags(tmp_path, tiny_vlms.shared("qwen2_5_vl"), "Vlm.cache_features=False")
    cli(*uncached, *STRONG, f"--workdir={tmp_path / 'run'}")
    assert log_lines(tmp_path / "run") == log_lines(tuned_run_of("qwen2_5_vl"))


def test_a_frozen_tower_runs_once_for_each_image_and_logits_only_for_answers(tmp_path):
    alone = ["Experiment.stages=[@rl/Stage()]", "rl/Stage.start_from=None", "VlmPolicyGradient.kl_weight=0.1"]
    usual = flags(tmp_path, tiny_vlms.shared("llava"), *alone, "Vlm.cache_features=False")
    job, state = first_job(usual, tmp_path / "run")
    seen = {"model.vision_tower": [], "model.language_model.norm": [], "lm_head": []}
    for name, rows in seen.items():
        job.model.get_submodule(name).register_forward_hook(
            lambda module, inputs, output, rows=rows: rows.append(inputs[0].shape[:-1].numel())
        )
    batch = sharded_batch(job, 0)
    job.training.train_step(state, batch)
    assert len(seen["model.vision_tower"]) == 4
    prompts, answers = sum(len(prompt.tokens()) for prompt in batch.shards[0]["prompts"]), 2 * 4 * 6
    assert (
        max(seen["lm_head"])
        <= answers
        < prompts
        < max(seen["model.language_model.norm"])
        <= prompts + answers
    )


def test_the_cross_entropy_is_transformers_own_on_the_answer_and_its_end(tmp_path):
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder = tiny_vlms.shared("idefics3")
    job, state = first_job(flags(tmp_path, folder), tmp_path / "run")
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    vlm, batch, totals = job.stage.task.vlm, sharded_batch(job, 0), torch.zeros(2)
    split = vlm.get_splits(job.run.setup(job.stage)).train_split()
    for index in torch.cat([shard["example"] for shard in batch.shards]).tolist():
        for caption in split.items(index):
            prompt = f"user: <image>{vlm.get_wording().prompt}<end_of_utterance>\nassistant:"
            inputs, alone = (
                processor(text=text, images=[Image.open(split.images.paths[index])], return_tensors="pt")
                for text in (f"{prompt} {caption}<end_of_utterance>", prompt)
            )
            labels = inputs["input_ids"].clone()
            labels[:, : alone["input_ids"].shape[1]] = -100
            totals += torch.tensor([model(**inputs, labels=labels).loss.item(), 1]) * (labels >= 0).sum()
    loss = job.training.train_step(state, batch)[1]["loss"]
    assert float(loss) == pytest.approx(float(totals[0] / totals[1]), rel=1e-5)


def test_the_report_shows_the_untuned_model_and_sampled_texts(tuned_run_of, tmp_path):
    run = tuned_run_of("llava")
    untuned = cli("evaluate", run, "--stage=xe", "--step=0", f"--out={tmp_path / 'p.json'}", "--json").json
    rows = cli("report", run, f"--out={tmp_path / 'report.html'}", "--json").json
    assert [row["stage"] for row in rows["rows"]] == ["untuned model", "xe", "rl"]
    assert rows["rows"][0]["scores"]["cider"]["mean"] == untuned["scores"]["cider"]
    assert rows["test"]["score"] == "cider"
    page, group = (
        (tmp_path / "report.html").read_text(),
        json.loads((run / "sampled_texts/rl/2.json").read_text())[0],
    )
    assert "rl, step 2" in page and group["example"] in page
    assert re.findall("<button>(.*?)</button>", page) == ["#", "untuned model", "xe", "rl", "Change"]


def test_questions_and_images_without_annotations(tmp_path):
    model = tiny_vlms.shared("qwen2_5_vl")
    asking = ["Vlm.kind='questions'", "Vlm.prompt='{question} Be brief.'", "Vlm.system='You see.'"]
    asking += ["VlmPolicyGradient.rewards=[@vqa_accuracy, @regex_match]"]
    cli(*flags(tmp_path, model, *asking, data=formats.question_table), f"--workdir={tmp_path / 'questions'}")
    assert "accuracy" in results(tmp_path / "questions")["xe"]["best"]["scores"]
    prompt = json.loads((tmp_path / "questions/sampled_texts/rl/2.json").read_text())[0]["prompt"]
    assert prompt.endswith("? Be brief.")
    write_images(photos := tmp_path / "photos", 10)
    answered = purestep.load(tmp_path / "questions").predict(photos / "files00.png", text=["what?", "where?"])
    assert [(record["text"], type(record["answer"])) for record in answered] == [
        ("what?", str),
        ("where?", str),
    ]
    assert "Give the question" in refused("predict", tmp_path / "questions", photos)

    plain = flags(tmp_path, model, "Vlm.kind='images'", data=lambda folder: photos)
    assert "train by rewards alone" in refused(*plain, f"--workdir={tmp_path / 'images'}")
    cli(
        *plain,
        *bind("Experiment.stages=[@rl/Stage()]", "rl/Stage.start_from=None"),
        f"--workdir={tmp_path / 'images'}",
    )
    result = results(tmp_path / "images")["rl"]
    assert (
        list(result["untuned"]["scores"])
        == list(result["test"]["scores"])
        == ["reward", "reward/regex_match", "cut_by_max_new_tokens"]
    )


def test_full_fine_tuning_trains_every_weight_that_is_used(tmp_path):
    full = flags(tmp_path, tiny_vlms.shared("qwen2_5_vl"), "Stage.lora=None", "Vlm.cache_features=False")
    cli(*[flag for flag in full if "Lora." not in flag], *STRONG, f"--workdir={tmp_path / 'run'}")
    run = open_run(tmp_path / "run")
    for stage in run.stages():
        first, last = (job_at(run, stage, step)[1] for step in (0, 2))
        assert not [name for name, x in first.params.items() if torch.equal(x, last.params[name])]
    cli("export", tmp_path / "run", tmp_path / "export")
    assert captions(tmp_path / "export", tmp_path / "data/images") == captions(
        tmp_path / "run", tmp_path / "data/images"
    )


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["Lora.modules=['*.q_proj']"], "Cached features need a frozen vision tower"),
        (["Lora.also_train=['*projector*']"], "trains model.multi_modal_projector"),
        (["Lora.modules=['q_proj']"], "The LoRA pattern 'q_proj' matches no"),
        (["rl/Lora.alpha=4"], "The weights belong with a lora_scale.txt for Lora.alpha / Lora.rank"),
        (["Vlm.image_options={'do_resise': False}"], "has no 'do_resise'. Did you mean do_resize?"),
        (["Vlm.prompt='<image> Describe it.'"], "Vlm.prompt contains '<image>', which is a control token"),
        (["Vlm.system='See <image>.'"], "Vlm.system contains '<image>', which is a control token"),
        (["Vlm.prompt='{question}'"], "or 'preferences', and only then"),
        (["Pretrained.dtype='bf16'"], "needs Stage.precision='bf16'"),
        (["Pretrained.name='./nowhere/at/all'"], "Can't load the model './nowhere/at/all'"),
        (["rl/Stage.lora=None", "Vlm.cache_features=False"], "LoRA weights that this model has no place for"),
        (
            ["xe/Stage.lora=None", "xe/Vlm.cache_features=False", "xe/Stage.train_on=['train', 'val']"],
            "starts from a vision tower that has been trained",
        ),
    ],
)
def test_what_would_be_silently_wrong_is_refused(bindings, message, tmp_path):
    usual = flags(tmp_path, tiny_vlms.shared("llava"), *bindings)
    assert message in refused(*usual, f"--workdir={tmp_path / 'run'}")
