"""A vocabulary keeps its text rules wherever it goes, and one that doesn't fit the data is refused."""

import csv
import hashlib
import json
import shutil
import unicodedata
from unittest import mock

import pytest

from purestep.store.checksums import Checksums
from purestep.utils.words import SPACES
from tests.commands import bind, log_lines
from tests.support import ROOT, cli, first_job, refused, write_images

STORED = ROOT / "tests/stored/1"
HINDI = json.loads((STORED / "hindi_predictions.json").read_text())
SPLITS = ["train"] * 8 + ["val", "val", "test", "test"]


def set_text_rules(folder, name="spaces"):
    index = json.loads((folder / "assets/index.json").read_text())
    for entry in index.values():
        if entry["is_vocabulary"]:
            entry["text_rules"] = name
    Checksums(folder).write("assets/index.json", json.dumps(index).encode())
    return folder


def replace_asset(folder, name, value):
    content = json.dumps(value).encode()
    (folder / "assets" / name).write_bytes(content)
    index = json.loads((folder / "assets/index.json").read_text())
    index[name]["sha256"] = hashlib.sha256(content).hexdigest()
    Checksums(folder).write("assets/index.json", json.dumps(index).encode())


def write_table(folder, **columns):
    """Each column's cells are repeated to fill the rows."""
    names = write_images(folder / "images", len(SPLITS))
    rows = [
        (name, split, *(cells[row % len(cells)] for cells in columns.values()))
        for row, (name, split) in enumerate(zip(names, SPLITS, strict=True))
    ]
    with (folder / "table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "split", *columns), *rows])
    return folder


def short_run(experiment, data, *bindings):
    settings = bind("STEPS=2", "BATCH_SIZE=4", "EVAL_EVERY=1.0", *bindings)
    return [f"--gin_file={ROOT}/experiments/{experiment}.gin", f"--data={data}", *settings]


def trained_on(data, experiment, *bindings):
    cli(*short_run(experiment, data, *bindings), f"--workdir={data}_run")
    return data.with_name(f"{data.name}_run")


def fork(run, data, *bindings):
    return [f"--from={run}", f"--workdir={run}_fork", f"--data={data}", *bind("STEPS=4", *bindings)]


def starting_from(folder):
    return "Stage.start_from=@Weights()", f"Weights.path='{folder}'"


def test_how_the_spaces_rules_cut_text():
    assert SPACES.question_words("क्या यह काला है?") == ["क", "य", "यह", "क", "ल", "ह"]
    assert SPACES.plain_words("„İki“ แมวดำ है। 人々") == "„i\u0307ki แมวดำ है। 人 々"
    assert SPACES.join_characters(SPACES.plain_words("黑猫。Two cats")) == "黑猫 two cats"


@pytest.mark.parametrize("name", ["hindi_run", "hindi_export"])
def test_pythia_is_asked_in_the_words_that_it_learned(name, tmp_path):
    folder = set_text_rules(shutil.copytree(STORED / name, tmp_path / name))
    texts = [f"--text={prediction['text']}" for prediction in HINDI]
    predictions = cli("predict", folder, STORED / "hindi_data/0.png", *texts, "--json").json["predictions"]
    assert [line["answer"] for line in predictions] == [line["answer"] for line in HINDI]


def test_the_rules_go_along_to_a_run_that_starts_from_the_weights(tmp_path):
    export = set_text_rules(shutil.copytree(STORED / "hindi_export", tmp_path / "export"))
    flags = [f"--gin_file={export}/config.gin", f"--data={STORED}/hindi_data", *bind(*starting_from(export))]
    job, _ = first_job(flags, tmp_path / "run")
    unknown_word = 1
    assert unknown_word not in job.training.batch(0, 0)["words"]


def test_unknown_rules_are_refused(tmp_path):
    export = set_text_rules(shutil.copytree(STORED / "hindi_export", tmp_path / "export"), "dictionary")
    message = refused("predict", export, STORED / "hindi_data/0.png", "--text=what?")
    assert "text_rules" in message and "'dictionary'" in message


def with_spaces_rules():
    """Within it, every vocabulary names those rules, also one that is yet to be built."""
    return mock.patch("purestep.store.assets.AssetStore.text_rules", return_value="spaces")


def test_a_captioner_learns_text_by_its_tokenizers_rules(tmp_path):
    with with_spaces_rules():
        job, _ = first_job(
            short_run("scst", write_table(tmp_path / "data", caption=["घर है।"])), tmp_path / "run"
        )
    tokenizer = job.stage.task.captioner.tokenizer(job.run.setup(job.stage))
    assert tokenizer.caption(job.training.batch(0, 0)["targets"][0, 0].tolist()) == "घर है।"


def test_its_reward_still_follows_unicodes_rules(tmp_path):
    data = write_table(tmp_path / "data", caption=["बिल्ली है।", "कुत्ता है।", "घर था।"])
    from_the_same_weights = [
        "Experiment.stages=[@scst/Stage()]",
        f"Weights.path='{tmp_path / 'default'}'",
        "Weights.stage='xe'",
    ]
    rewards = []
    for name, bindings in (
        ("default", ["xe/Stage.steps=20"]),
        ("function", ["Scst.rewards=[@cider_d]", *from_the_same_weights]),
    ):
        flags = short_run("scst", data, "STEPS=1", "Captioner.max_length=12", *bindings)
        with with_spaces_rules():
            cli(*flags, f"--workdir={tmp_path / name}")
        rewards.append(log_lines(tmp_path / name)[-1]["reward"])
    assert rewards[0] == pytest.approx(rewards[1])
    assert rewards[0] > 0.01


def test_a_text_encoder_reads_by_its_tokenizers_rules(tmp_path):
    data = write_table(tmp_path / "data", question=["घर है।"], answer=["yes", "no"])
    with with_spaces_rules():
        job, _ = first_job(short_run("vlbert_vqa", data), tmp_path / "run")
        vocabulary = job.stage.task.vlbert.text.vocabulary(job.run.setup(job.stage), list)
    assert vocabulary.pieces("है।") != vocabulary.pieces("है")


@pytest.mark.parametrize("loss", ["binary", "softmax"])
def test_answers_that_the_spaces_rules_spelled_keep_their_targets(loss, tmp_path):
    written = ["L\u2019eau", unicodedata.normalize("NFD", "Café"), "Oui।", "İki"]
    data = write_table(tmp_path / "data", question=["what?"], answer=written)
    source = set_text_rules(trained_on(data, "vqa"))
    replace_asset(source, "answers.json", [answer.lower() for answer in written])
    flags = short_run("vqa", data, *starting_from(source), f"Pythia.answer_loss='{loss}'", "BATCH_SIZE=8")
    batch = first_job(flags, tmp_path / "run")[0].training.batch(0, 0)
    assert batch["targets"].sum(0).tolist() == [2, 2, 2, 2]
    assert batch["targets"].sum(1).tolist() == [1] * 8
    if loss == "softmax":
        assert batch["answer"].tolist() == batch["targets"].argmax(1).tolist()


def test_a_class_is_found_however_its_accents_are_stored(tmp_path):
    run = trained_on(write_table(tmp_path / "data", label=["café", "thé"]), "probe")
    scores = cli("evaluate", run, "--json").json["scores"]
    classes = [unicodedata.normalize("NFD", name) for name in ("café", "thé")]
    replace_asset(run, "labels.json", {"classes": classes, "multi_label": False})
    assert cli("evaluate", run, "--json").json["scores"] == scores


def test_a_fork_doesnt_keep_the_classes_0_and_1_for_a_one_hot_table(tmp_path):
    data = write_table(tmp_path / "data", class_0=[1, 0], class_1=[0, 1])
    run = trained_on(data, "probe")
    replace_asset(run, "labels.json", {"classes": ["0", "1"], "multi_label": True})
    message = refused(*fork(run, data))
    assert "other classes (0, 1), and not class_0, class_1" in message and "without --from" in message


def test_a_fork_doesnt_choose_one_class_where_images_have_several(tmp_path):
    data = write_table(tmp_path / "data", label=["cat", "dog", "cat dog"])
    run = trained_on(data, "probe", "Data.label_separator='none'")
    assert "these images have several" in refused(*fork(run, data, "Data.label_separator='space'"))


def test_a_fork_doesnt_keep_the_letters_of_options_as_its_answers(tmp_path):
    data = write_table(tmp_path / "data", question=["who?"], choices=[["fox", "owl"]], answer=["A", "B"])
    run = trained_on(data, "vqa")
    replace_asset(run, "answers.json", ["a", "b"])
    message = refused(*fork(run, data))
    assert "No training question has one of the model's answers: a, b" in message
