import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from purestep import past_step
from purestep.data.text.tokenizer import END, PAD, SPECIALS, Tokenizer, train_tokenizer
from purestep.models.caption_decoding import sample_captions
from purestep.models.caption_model import CaptionModel
from purestep.models.layers import Packing
from purestep.models.sampling import Sampling
from purestep.models.text_decoder import Decoder, TextDecoder
from purestep.scoring.cider_reward import Frequencies, Spelling, hash_references
from purestep.store import checkpoint_format
from purestep.tasks.captioning.captioner import ALPHABET, Captioner, previous_tokens
from purestep.tasks.catalogue import Precomputed, Scst, Vision
from tests import shrunken
from tests.commands import bind, log_lines, results
from tests.scoring.plain_cider import PlainCider
from tests.support import cli, contents, refused, write_csv_data


@pytest.mark.parametrize("baseline", ["leave_one_out", "greedy"])
def test_the_scst_gradient_follows_the_formula(baseline):
    corpus = [["a red dog", "a dog"], ["a blue cat"], ["the red cat", "a cat"]]
    tokenizer = Tokenizer(train_tokenizer([text for image in corpus for text in image], 320))
    torch.manual_seed(0)
    model = CaptionModel(None, TextDecoder(Decoder(1, 16, 2, dropout=0.5), 4, len(tokenizer), 5))
    model.decoder.output_bias.data[
        [t for text in ("a red dog", "blue cat") for t in tokenizer.encode(text)]
    ] = 7
    task = Scst(
        Captioner(Vision(Precomputed("")), max_length=5), samples=3, baseline=baseline, temperature=0.8
    )
    batch = {"features": torch.randn(3, 2, 4), "references": hash_references(corpus)}
    torch.manual_seed(1)
    loss = task.loss(Spelling.of(tokenizer.spellings, END, 5), Frequencies.of(corpus), model, batch)

    torch.manual_seed(1)
    greedy, memories = int(baseline == "greedy"), model.eval().encode(batch)
    drawn = sample_captions(
        model.decoder, memories, ALPHABET, torch.rand(3, 3 + greedy, 5), Sampling(0.8), greedy=greedy
    )
    outputs = model.decoder(previous_tokens(drawn), Packing.of(drawn >= 0), memories)
    logits = model.decoder.logits(outputs).view(*drawn.shape, -1) / 0.8
    logits[..., [token for token in range(SPECIALS) if token != END]] = -torch.inf
    log_p = logits.log_softmax(-1).gather(-1, drawn[..., None])[..., 0].masked_fill(drawn == PAD, 0).sum(-1)
    references = [[[*text.split(), "<end>"] for text in image] for image in corpus]
    plain, expected, all_rewards = PlainCider(references), 0, []
    for image, rows in enumerate(drawn.tolist()):
        candidates = []
        for row in rows:
            candidate = tokenizer.decode(row).split()
            if END in row:
                candidate.append("<end>")
            candidates.append(candidate)
        rewards = plain.rewards(candidates, references[image])
        all_rewards += rewards[:3]
        for k in range(3):
            advantage = rewards[k] - (rewards[3] if greedy else (sum(rewards) - rewards[k]) / 2)
            expected -= advantage * log_p[image, k] / (drawn[:, :3] != PAD).sum()

    assert len(set(all_rewards)) > 3
    assert loss.metrics["reward"].value().item() == pytest.approx(np.mean(all_rewards))
    params = list(model.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(objective, params) for objective in (loss.terms["loss"].value(), expected))
    )


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captioning")
    flags = [flag for flag in shrunken.arguments("scst", folder) if "scenes" not in flag]
    flags += [f"--data={write_csv_data(folder / 'data')}"]
    return flags, folder / "run", cli(*flags, f"--workdir={folder / 'run'}")


def test_the_run_reports_scores_samples_and_curves(trained_run):
    _, run, ran = trained_run
    assert all(text in ran.out for text in ("test at step", "cider", "a reference:", str(run)))
    assert "decoder.layers" in ran.err
    logged = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    expected = {"reward", "baseline", "caption_length", "unfinished", "lr", "grad_norm", "val/cider"}
    assert logged.keys() >= expected | {"peak_memory_mb", "data_wait_seconds"}
    events = EventAccumulator(str(run / "tensorboard/xe")).Reload()
    assert [event.step for event in events.Scalars("val/cider")] == [3, 6]
    assert "samples/0" in events.Tags()["images"]


def test_scst_starts_from_the_best_xe_weights(trained_run):
    first = next(line for line in log_lines(trained_run[1]) if line["stage"] == "scst")
    assert (first["step"], first["val/loss"]) == (0, results(trained_run[1])["xe"]["best"]["scores"]["loss"])


def test_evaluate_score_and_predict_agree(trained_run):
    run, data = trained_run[1], trained_run[1].parent / "data"
    evaluated = cli("evaluate", run, "--json").json
    assert evaluated["scores"] == results(run)["scst"]["test"]["scores"]
    scored = cli("score", evaluated["predictions"], data, "--json").json["scores"]
    assert scored == {name: score for name, score in evaluated["scores"].items() if name != "loss"}

    sampling = bind("Decoding.temperature=1.0")
    with Path(cli("evaluate", run, "--json", *sampling).json["predictions"]).open() as file:
        expected = {row["image_id"]: row["caption"] for row in json.load(file)}
    predicted = cli("predict", run, data / "images", "--json", *sampling).json["predictions"]
    assert len(set(expected.values())) == 3
    assert expected.items() <= {row["image"].rpartition("/")[2]: row["caption"] for row in predicted}.items()


def test_scst_runs_alone_from_an_earlier_run(trained_run, tmp_path):
    flags, run, _ = trained_run
    alone = bind("Experiment.stages=[@scst/Stage()]", f"Weights.path='{run}'", "Weights.stage='xe'")
    cli(*flags, *alone, f"--workdir={tmp_path / 'a'}")
    assert results(tmp_path / "a") == {"scst": results(run)["scst"]}
    assert "needed [8" in refused(*flags, *alone, *bind("Decoder.mlp_width=8"), f"--workdir={tmp_path / 'b'}")


def test_a_fork_cannot_change_what_its_weights_belong_with(trained_run, tmp_path):
    changes = bind("STEPS=8", "Captioner.vocabulary_size=350")
    assert "for vocabulary_size=400" in refused(f"--from={trained_run[1]}", f"--workdir={tmp_path}", *changes)


def test_steps_never_overwrite_a_state_that_is_being_saved(trained_run, tmp_path, monkeypatch):
    write = checkpoint_format.write_checkpoint
    monkeypatch.setattr(
        checkpoint_format, "write_checkpoint", lambda *arguments: (time.sleep(1), write(*arguments))[1]
    )
    cli(*trained_run[0], f"--workdir={tmp_path}", "--stop_after=6")
    cli("replay", tmp_path, "--all")


def test_other_data_is_scored_whole(trained_run, tmp_path):
    flags = f"--data={write_csv_data(tmp_path / 'data', 4, 1, 0)}", f"--out={tmp_path / 'out.json'}", "--json"
    assert cli("evaluate", trained_run[1], *flags, *bind("Stage.score_trained=True")).json["examples"] == 5
    assert cli("evaluate", trained_run[1], *flags).json["examples"] == 1  # The others were trained on.
    assert len(json.loads((tmp_path / "out.json").read_text())) == 5


def test_replay_names_a_training_image_that_has_become_a_copy(trained_run, tmp_path):
    data = shutil.copytree(trained_run[1].parent / "data", tmp_path / "data")
    shutil.copy(data / "images/val00.png", data / "images/train00.png")
    assert "data first differs" in cli("replay", trained_run[1], f"--data={data}", status=1).out


def test_lookahead_starts_from_the_inherited_weights(trained_run, tmp_path):
    flags = [*trained_run[0], *bind("chain.transforms=[@adamw(), @lookahead()]"), f"--workdir={tmp_path}"]
    cli(*flags, "--stop_after=7")
    state = past_step(tmp_path, 1, "scst").state
    torch.testing.assert_close(state.opt_state[1]["slow"], state.params, atol=0, rtol=0)


@pytest.mark.parametrize("part", ["image", "captions"])
def test_replay_and_resume_name_edited_data(trained_run, part, tmp_path):
    flags, run, _ = trained_run
    data, before = shutil.copytree(run.parent / "data", tmp_path / "data"), contents(run)
    assert cli("replay", run, f"--data={data}", "--json").json["identical"]
    example = log_lines(run, "fingerprints.jsonl")[1]["examples"][0]
    name = f"train{example:02}.png"
    if part == "image":
        Image.new("RGB", (48, 48), "teal").save(data / "images" / name)
    else:
        (data / "captions.csv").write_text(
            (data / "captions.csv").read_text().replace(f"{name},a ", f"{name},one ", 1)
        )
    for where in ([], ["--stage=xe", "--step=3"]):
        out = cli("replay", run, f"--data={data}", *where, status=1).out
        assert f"data first differs at step 2 of xe: the {part} of train/{name} changed" in out
    message = refused(*flags, f"--data={data}", f"--workdir={run}")
    assert name in message
    assert f"--from={run}" in message
    assert contents(run) == before


def test_precomputed_features_of_any_region_count_and_a_bad_one_is_named(tmp_path):
    data, rng = write_csv_data(tmp_path / "data"), np.random.default_rng(0)
    for image in sorted((data / "images").iterdir()):
        np.save(data / f"{image.stem}.npy", rng.normal(size=(rng.integers(1, 5), 6)))
    shutil.rmtree(data / "images")
    flags = [flag for flag in shrunken.arguments("scst", tmp_path) if "SmallCnn" not in flag]
    flags += [
        *bind("Vision.backbone=@Precomputed()", f"Precomputed.path='{data}'", "Vision.augmentation=None"),
        f"--data={data}",
    ]
    cli(*flags, f"--workdir={tmp_path / 'a'}", "--stop_after=3")
    moved = bind(f"Precomputed.path='{shutil.copytree(data, tmp_path / 'moved')}'")
    cli(*flags, *moved, f"--workdir={tmp_path / 'a'}", "--stop_after=1")
    assert len(cli("predict", tmp_path / "a", data / "val00.npy", "--json").json["predictions"]) == 1

    np.save(data / "train04.npy", np.full((2, 6), np.nan))
    cli(*flags, f"--workdir={tmp_path / 'b'}", status=1)
    diagnosis = cli("replay", tmp_path / "b", "--json").json["nonfinite"]
    assert (diagnosis["examples"], diagnosis["module"]) == (
        ["train/train04.png"],
        "decoder.visual_projection (Linear)",
    )


def test_bad_data_is_named_and_the_folder_stays_usable(trained_run, tmp_path):
    data = write_csv_data(tmp_path / "data")
    flags = [*trained_run[0], f"--data={data}", f"--workdir={tmp_path / 'run'}"]
    whole = (data / "images/train03.png").read_bytes()
    (data / "images/train03.png").write_bytes(whole[:80])
    assert f"Can't read the image {data}/images/train03.png" in refused(*flags)
    (data / "images/train03.png").unlink()
    assert "have no file below" in refused(*flags)
    assert "train split" in refused(*flags, f"--data={write_csv_data(tmp_path / 'empty', train=0)}")
    (data / "images/train03.png").write_bytes(whole)
    cli(*flags, "--stop_after=1")
