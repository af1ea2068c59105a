"""No task cuts a text unless the user binds a limit. What a model can't take whole is refused by name."""

import json

import pytest
import torch

from purestep.store.weights import read_weights
from purestep.tasks.interface import Weights
from tests import formats, shrunken
from tests.commands import bind
from tests.support import cli, finish, first_job, refused, spawn, write_csv_data, write_images

WHOLE_SPLIT = bind("BATCH_SIZE=4", "SHARDS=1", "STEPS=2")


def words(count):
    return " ".join(["red"] * count)


def captions(text):
    return {"caption": text}


def questions(text):
    return {"question": text, "answer": "yes"}


def memes(text):
    return {"text": text, "label": 1}


def write_table(folder, row, **lengths):
    """Four training images, and two each for val and test. A split's last text has the given words."""
    rows = []
    for split, size in {"train": 4, "val": 2, "test": 2}.items():
        for index, name in enumerate(write_images(folder / "images", size, split)):
            count = lengths.get(split, 3) if index == size - 1 else 3
            rows.append({"image": name, "split": split, **row(words(count))})
    formats.write_lines(folder / "rows.jsonl", rows)
    return folder


def flags_for(name, folder, row, *bindings, **lengths):
    """The shrunken experiment on such a table, with no limit that a user has bound."""
    flags = shrunken.arguments(name, folder, lambda data: write_table(data, row, **lengths))
    return [*(flag for flag in flags if "max_length" not in flag), *WHOLE_SPLIT, *bind(*bindings)]


def widest(batch):
    batch = batch.get("text", batch)
    return next(batch[name] for name in ("tokens", "words", "targets") if name in batch).shape[-1]


# The experiment, its rows, further bindings, its setting, and the special tokens in each text.
TASKS = {
    "captioning": ("scst", captions, [], "Captioner.max_length", 1),
    "masked": ("virtex", captions, ["Stage.task=@MaskedCaptioning()"], "Captioner.max_length", 2),
    "pythia": ("vqa_photos", questions, [], "Pythia.max_length", 0),
    "clip_lite": ("clip_lite", captions, [], "Text.max_length", 2),
    "vlbert": (
        "vlbert",
        captions,
        [f"VlBertPretraining.{x}=False" for x in ("masked_regions", "text_only", "relationship")],
        "Text.max_length",
        2,
    ),
    "vlbert_vqa": ("vlbert_vqa", questions, [], "Text.max_length", 4),
    "memes": ("memes", memes, [], "Text.max_length", 2),
}


@pytest.mark.parametrize("task", TASKS)
def test_a_text_stays_whole_unless_the_user_cuts_it_and_a_huge_one_is_refused(task, tmp_path):
    name, row, bindings, setting, specials = TASKS[task]
    flags = flags_for(name, tmp_path / "long", row, *bindings, train=90)
    assert widest(first_job(flags, tmp_path / "whole")[0].training.batch(0, 0)) == 90 + specials

    flags = flags_for(name, tmp_path / "huge", row, *bindings, test=29_000)
    message = refused(*flags, f"--workdir={tmp_path / 'run'}")
    assert all(x in message for x in ("test01.png", "limit of 2,048 tokens", f"{setting}=2048"))
    stderr = cli(*flags, *bind(f"{setting}=12"), f"--workdir={tmp_path / 'run'}", "--stop_after=0").err
    assert f"{setting}=12 cuts 1 of the 2 test" in stderr


def test_a_captioner_fits_all_splits_and_refuses_longer_references_later(tmp_path):
    run = tmp_path / "run"
    cli(*flags_for("virtex", tmp_path, captions, test=40), f"--workdir={run}")
    cli("export", run, tmp_path / "export")
    assert len(read_weights(Weights(str(tmp_path / "export")))[0]["decoder.positions.weight"]) == 41
    cli("predict", tmp_path / "export", tmp_path / "data/images/val00.png")

    longer = f"--data={write_table(tmp_path / 'longer', captions, test=41)}"
    message = refused("evaluate", run, longer)
    assert "test01.png has 42" in message and "Captioner.max_length=41" in message
    cli("evaluate", run, longer, *bind("Captioner.max_length=41"))


@pytest.mark.parametrize(
    ("name", "table", "longest"),
    [
        ("virtex", "decoder.positions.weight", 60),
        ("vlbert_vqa", "bert.embeddings.position_embeddings.weight", 600),
    ],
)
def test_weights_carry_over_between_short_and_long_data(name, table, longest, tmp_path):
    row = captions if name == "virtex" else questions
    short, long = tmp_path / "short/run", tmp_path / "long/run"
    cli(*flags_for(name, short.parent, row), f"--workdir={short}")
    trained = read_weights(Weights(str(short)))[0][table]

    flags = flags_for(name, long.parent, row, f"Stage.start_from='{short}'", train=longest)
    grown = first_job(flags, long)[1].params[table]
    assert len(grown) > longest and torch.equal(grown[: len(trained)], trained)

    flags = flags_for(name, tmp_path / "again", row, f"Stage.start_from='{long}'")
    assert torch.equal(first_job(flags, tmp_path / "again/run")[1].params[table], trained)
    # A fork keeps its origin's shapes, whatever its own data.
    cli(f"--from={long}", f"--data={short.parent / 'data'}", f"--workdir={tmp_path / 'fork'}")


@pytest.mark.parametrize(("name", "most"), [("vqa_photos", 2048), ("vlbert_vqa", 506)])
def test_predict_takes_what_the_model_can_and_refuses_the_rest(name, most, tmp_path):
    cli(*flags_for(name, tmp_path, questions), f"--workdir={tmp_path / 'run'}", "--stop_after=0")
    cli("export", tmp_path / "run", tmp_path / "export")
    predict = ("predict", tmp_path / "export", tmp_path / "data/images/val00.png")
    cli(*predict, f"--text={words(most)}")
    message = refused(*predict, f"--text={words(most + 1)}")
    assert "'red red" in message
    advised = message.partition("or bind ")[2].partition(" ")[0]
    assert "cuts 1 of the 1" in cli(*predict, f"--text={words(most + 1)}", *bind(advised)).err


def test_a_spatial_phrase_may_take_more_than_a_third(tmp_path):
    flags = shrunken.arguments("spatial_spatialsense", tmp_path)
    images = json.loads((file := tmp_path / "data/annotations.json").read_text())
    for image in images:
        image["annotations"][0]["subject"]["name"] = words(300)
    file.write_text(json.dumps(images))
    phrases = first_job(flags, tmp_path / "run")[0].training.batch(0, 0)["phrase"]
    assert (phrases == 1).sum(1).tolist() == [300, 300]


def test_a_sentence_model_clusters_whole_captions_or_refuses(tmp_path):
    model = f"Clusters.sentence_model='{formats.tiny_encoder(tmp_path / 'sentences')}'"
    flags = flags_for("clip_lite", tmp_path / "a", captions, model, train=518)
    cli(*flags, f"--workdir={tmp_path / 'run'}", "--stop_after=0")
    flags = flags_for("clip_lite", tmp_path / "b", captions, model, train=519)
    assert "train03.png has 521" in refused(*flags, f"--workdir={tmp_path / 'other'}")


def test_gapped_text_takes_the_positions_that_roberta_really_has(tmp_path):
    def flags(letters):
        folder = tmp_path / str(letters)
        usual = shrunken.arguments("gapped_text_roberta", folder)
        # Each letter is a token, and so is the space before a word.
        row = {"fragment": "a", "passage": f"{'b' * letters} <gap> c", "target_gap": 1}
        formats.write_lines(folder / "data/dev.jsonl.gz", [row])
        return [*(flag for flag in usual if "max_length" not in flag), f"--workdir={folder / 'run'}"]

    cli(*flags(508), *bind("STEPS=1"))
    message = refused(*flags(509))
    assert "Number 1, 'a', has 519" in message and "Text.max_length=518" in message


def test_a_passage_of_plain_text_is_not_cut(tmp_path):
    flags = [*shrunken.arguments("gapped_text_prose", tmp_path), *WHOLE_SPLIT]
    (tmp_path / "data/book.txt").write_text(
        "".join(f"{x},red,{y} " * 48 for x in ("red", "blue") for y in ("red", "blue", "a", "cross"))
    )
    job, _ = first_job(flags, tmp_path / "run")
    assert job.training.batch(0, 0)["visible"].sum(1).min() > (48 - 3 * 12) * 5 + 6 * 5


def run_with_capped_memory(*flags):
    program = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30)); "
        "runpy.run_module('purestep.main', run_name='__main__')"
    )
    return finish(spawn(*flags, "--device=cpu", *bind("THREADS=1"), program=("-c", program)))


def test_one_long_caption_does_not_take_its_square_for_each_caption_in_the_batch(tmp_path):
    data = write_csv_data(tmp_path / "data", train=32)
    with (data / "captions.csv").open("a") as file:
        file.write(f"train00.png,{words(1000)},train\n")
    flags = ("--gin_file=experiments/scst.gin", f"--data={data}", f"--workdir={tmp_path / 'run'}")
    ran = run_with_capped_memory(*flags, *bind("Captioning.captions_per_image=9"), "--stop_after=1")
    assert ran.status == 0, ran.err


@pytest.mark.parametrize("name", ["vlm", "scst"])
def test_a_caption_of_117_kb_is_refused_within_a_cap_on_memory(name, tmp_path):
    data = write_table(tmp_path / "data", captions, train=29_250)

    flags = (f"--gin_file=experiments/{name}.gin", f"--data={data}", f"--workdir={tmp_path / 'run'}")
    ran = run_with_capped_memory(*flags)
    assert ran.status == 2 and "train03.png has 29," in ran.err and "2,048 tokens" in ran.err


def test_a_pretrained_models_many_positions_do_not_admit_a_huge_caption(tmp_path):
    flags = flags_for("vlm_coco", tmp_path, captions, test=29_250)
    message = refused(*flags, f"--workdir={tmp_path / 'run'}")
    assert all(x in message for x in ("test01.png", "16,384 tokens", "Vlm.ceiling"))
    assert not list((tmp_path / "run").glob("checkpoints/*/*"))


def squad_flags(folder, context, question, answer, *bindings):
    def write(data):
        row = {"question": question, "answers": [{"text": answer, "answer_start": context.index(answer)}]}
        data.mkdir(parents=True)
        for name, ending in (("train", ""), ("dev", " ")):
            paragraphs = [{"context": context + ending, "qas": [row | {"id": "q7"}]}]
            (data / f"{name}-v1.1.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
        return data

    flags = [x for x in shrunken.arguments("extractive_qa", folder, write) if "max_question_length" not in x]
    return [*flags, *bind("ExtractiveQa.overlap=2", "BATCH_SIZE=8", "SHARDS=1", *bindings)]


def test_a_long_question_makes_its_windows_longer(tmp_path):
    job, _ = first_job(squad_flags(tmp_path, "a blue cross", words(100), "blue"), tmp_path / "run")
    assert job.training.batch(0, 0)["tokens"].shape[1] == 100 + 3 + 3

    flags = [*squad_flags(tmp_path / "b", "a blue cross", words(600), "blue"), f"--workdir={tmp_path / 'c'}"]
    message = refused(*flags)
    assert "(id q7) has 600" in message
    assert "cuts 1 of the 1" in cli(*flags, *bind(message.partition("or bind ")[2].partition(" ")[0])).err


def test_training_gets_a_window_around_an_answer_that_lies_across_two(tmp_path):
    answer = " ".join(["blue"] * 12)
    context = f"{words(14)} {answer} {words(14)}"
    job, _ = first_job(squad_flags(tmp_path, context, "cross", answer), tmp_path / "run")
    batch = job.training.batch(0, 0)
    taught = {
        tuple(tokens[start : end + 1].tolist())
        for tokens, (start, end) in zip(batch["tokens"], batch["target"], strict=True)
        if end
    }
    assert [(len(span), len(set(span))) for span in taught] == [(12, 1)]

    other = first_job(squad_flags(tmp_path / "b", context, "cross", "red"), tmp_path / "b/run")[0]
    assert torch.equal(*(x.validation.batch(range(1))["tokens"] for x in (job, other)))


def test_an_answer_that_no_window_can_hold_is_refused_by_name(tmp_path):
    flags = [*squad_flags(tmp_path, f"blue {words(30)}", "cross", words(30)), f"--workdir={tmp_path / 'run'}"]
    assert "(id q7) needs Text.max_length=34" in refused(*flags)
    cli(*flags, *bind("Text.max_length=34"), "--stop_after=1")
