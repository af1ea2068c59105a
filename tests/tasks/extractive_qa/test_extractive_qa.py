import csv
import json
import random
import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from purestep import UserError
from purestep.config import gin_syntax
from purestep.config.build import build_experiment
from purestep.data.dataset import Data
from purestep.data.passages import read_passages
from purestep.data.scenes.scene_items import passage_row
from purestep.data.text.spans import Question, question_of
from purestep.data.text.tokenizer import train_tokenizer
from purestep.data.text.vocabulary import Vocabulary
from purestep.data.text.windows import Windows
from purestep.driver.run import open_run
from purestep.scoring.answers import score_extracted_answer
from purestep.store.assets import AssetStore
from tests import formats, shrunken
from tests.commands import bind
from tests.support import cli, first_job, refused, sharded_batch

CONTEXT = "The party began in 1990.  Art was shown, and the art of 1990 sold."


def read(path, split="all", **settings):
    parts = read_passages(path, Data(**settings), whole=split == "all").splits[split]
    return [Question.unpack(packed) for part in parts for packed in part]


def test_the_scores_are_those_of_squad():
    from torchmetrics.functional.text import squad

    rng, words = (
        random.Random(0),
        ["the", "The", "red", "Red,", "a", "an-other", "cross", "5.5", "é", "“x”", "."],
    )
    for _ in range(200):
        answer, *references = (" ".join(rng.choices(words, k=rng.randint(0, 4))) for _ in range(3))
        references = [f"{text} cross" for text in references]
        theirs = squad({"id": "1", "prediction_text": answer}, {"id": "1", "answers": {"text": references}})
        assert score_extracted_answer(answer, references) == pytest.approx(
            {name: float(x) / 100 for name, x in theirs.items()}
        )
    # SQuAD 2.0's script, unlike that one, passes over a reference without words, and takes none for "".
    assert (
        score_extracted_answer("", ["the", "cross"])
        == score_extracted_answer("cross", [])
        == {"f1": 0, "exact_match": 0}
    )
    assert score_extracted_answer("", []) == {"f1": 1, "exact_match": 1}


def test_every_layout_gives_the_same_questions(tmp_path):
    rows = [("a", "When?", ["1990"], [56]), ("b", "Who?", [], [])]
    flat = [
        {
            "id": id,
            "question": question,
            "context": CONTEXT,
            "answers": {"text": texts, "answer_start": starts},
        }
        for id, question, texts, starts in rows
    ]
    qas = [
        {"id": "a", "question": "When?", "answers": [{"text": "1990", "answer_start": 56}]},
        {
            "id": "b",
            "question": "Who?",
            "answers": [],
            "is_impossible": True,
            "plausible_answers": [{"text": "Art"}],
        },
    ]
    (tmp_path / "squad.json").write_text(
        json.dumps({"data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]})
    )
    (tmp_path / "list.json").write_text(json.dumps(flat))
    formats.write_lines(tmp_path / "lines.jsonl.gz", flat)
    pq.write_table(pa.Table.from_pylist(flat), tmp_path / "hub.parquet")
    with (tmp_path / "table.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [
                ("ID", "Question", "Context", "Answer", "Answer start"),
                ("a", "When?", CONTEXT, "1990", "56.0"),
                ("b", "Who?", CONTEXT, "", ""),
            ]
        )
    for file in tmp_path.iterdir():
        assert read(file) == [
            ("When?", CONTEXT, ["1990"], (56, 60), "a"),
            ("Who?", CONTEXT, [], None, "b"),
        ], file
        report = cli("inspect", file, "--json").json
        assert [(row["context"], *row["items"]) for row in report["rows"]] == [
            (CONTEXT, {"question": "When?", "answers": ["1990"]}),
            (CONTEXT, {"question": "Who?", "answers": []}),
        ], file
        assert report["problems"] == [{"kind": "unanswerable questions", "count": 1, "examples": ["Who?"]}]


@pytest.mark.parametrize(
    ("context", "answer", "start", "span", "is_moved"),
    [
        (CONTEXT, "art", 5, (5, 8), False),  # The data may mean a part of a word.
        (CONTEXT, "art", None, (49, 52), False),
        (CONTEXT, "1990", 54, (56, 60), True),
        (CONTEXT, "1990. art", None, (19, 29), False),
        ("Cafe\u0301 or cafe\u0301", "cafe\u0301", 9, (8, 12), False),
        ("他住在北京。", "北京", None, (3, 5), False),
    ],
)
def test_an_answer_is_found_in_its_context(context, answer, start, span, is_moved):
    question, moved = question_of(
        {"question": "?", "context": context, "answers": answer, "answer_start": start}
    )
    assert (question.span, moved) == (span, is_moved)


def test_broken_rows_are_listed_and_refused_or_left_out(tmp_path):
    whole = {"question": "When?", "context": CONTEXT, "answer": "1990"}
    changes = [{}, {"answer": "199"}, {"context": " "}, {"answer_start": "soon"}, {"split": "fold1"}]
    formats.write_lines(tmp_path / "rows.jsonl", [whole | change for change in changes])
    causes = "(?s)2: the answer '199' is not in.*3: the context is blank.*4: answer_start.*5: 'fold1'"
    with pytest.raises(UserError, match=causes):
        read(tmp_path / "rows.jsonl")
    assert len(read(tmp_path / "rows.jsonl", skip_broken=["test"])) == 1
    assert re.search(causes, cli("inspect", tmp_path).out)


def test_whole_contexts_are_held_out(tmp_path):
    rows = [{"question": f"{n}?", "story": f"text {n % 10}", "answer": "text"} for n in range(30)]
    formats.write_lines(tmp_path / "rows.jsonl", rows)
    splits = [read(tmp_path, name, columns={"context": "story"}) for name in ("train", "val", "test")]
    assert list(map(len, splits)) == [24, 3, 3]
    assert [len({question.context for question in split}) for split in splits] == [8, 1, 1]
    report = cli("inspect", tmp_path, "--columns=context=story", "--json").json
    assert report["splits"] == {"train": 24, "val": 3, "test": 3} and not report["splits_are_given"]


def test_inspect_takes_a_question_with_an_image_for_one_about_that_image(tmp_path):
    row = {"image": "lost.jpg", "question": "When?", "context": CONTEXT, "answer": "1990"}
    formats.write_lines(tmp_path / "rows.jsonl", [row])
    assert cli("inspect", tmp_path, "--json").json["rows"][0]["image"] == "lost.jpg"
    assert cli("inspect", tmp_path, "--kind=spans", "--json").json["rows"][0]["context"] == CONTEXT


def test_inspect_recognises_questions_whose_first_row_is_broken(tmp_path):
    formats.write_lines(tmp_path / "rows.jsonl", [{"question": "When?"}, {"question": "?", "context": "a"}])
    report = cli("inspect", tmp_path, "--json").json
    assert report["items"] == 1 and "line 1: it has no context" in report["problems"][0]["examples"][0]


def test_inspect_reads_epoch_files_of_questions(tmp_path):
    for name in ("epoch_1", "epoch_2", "dev"):
        formats.write_lines(tmp_path / f"{name}.jsonl", [{"question": name, "context": "a b", "answer": "b"}])
    assert cli("inspect", tmp_path, "--json").json["splits"] == {"train": 2, "val": 1}


def test_the_windows_cover_a_long_context_and_point_at_its_answer():
    row = passage_row("train", 1)
    context = " ".join([row["context"]] * 3)
    vocabulary = Vocabulary.from_sentencepiece(train_tokenizer([context], 300))
    pieces, start = vocabulary.locate_pieces(context), context.rindex("thing")
    assert [piece.token for piece in pieces] == vocabulary.pieces(context)
    windows = list(
        Windows(vocabulary, 20, 5, 4).cover(Question("is " * 9, context, ["thing"], (start, start + 5)))
    )
    assert len(windows) > 3 and {len(window.tokens) for window in windows[:-1]} == {20}
    assert [
        *windows[0].tokens[6:11],
        *(x for window in windows for x in window.tokens[11:-1]),
    ] == vocabulary.pieces(context)
    for _, offsets, (first, last) in windows:
        holds_it = offsets.count((start, start + 5)) == len(vocabulary.pieces("thing"))
        assert (offsets[first][0], offsets[last][1]) == ((start, start + 5) if holds_it else (0, 0))
    assert any(window.target != (0, 0) for window in windows)


@pytest.fixture(scope="module")
def roberta_job(tmp_path_factory):
    """A run at step 0 of a random RobertaForQuestionAnswering, that model, and the run's folder."""
    folder = tmp_path_factory.mktemp("tuned")
    flags = shrunken.arguments("extractive_qa_squad", folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder / "roberta", initializer_range=0.5)
    oracle = transformers.RobertaForQuestionAnswering(config).eval()
    torch.nn.init.normal_(oracle.qa_outputs.bias)
    oracle.save_pretrained(folder / "roberta")
    settings = bind(
        "BATCH_SIZE=32",
        "ExtractiveQa.unanswerable=True",
        "ExtractiveQa.max_answer_length=7",
        "Text.dropout=0.0",
    )
    return *first_job([*flags, *settings], folder / "run"), oracle, folder


def test_the_loss_is_twice_that_of_transformers(roberta_job):
    job, state, oracle, folder = roberta_job
    tokenizer, batch = transformers.AutoTokenizer.from_pretrained(folder / "roberta"), sharded_batch(job, 0)
    losses, answers = [], set()
    for shard in batch.shards:
        for tokens, visible, (start, end) in zip(
            shard["tokens"], shard["visible"], shard["target"], strict=True
        ):
            losses.append(
                oracle(tokens[visible == 1][None], start_positions=start[None], end_positions=end[None]).loss
            )
            answers.add(tokenizer.decode(tokens[start : end + 1]))
    metrics = job.training.train_step(state, batch)[1]
    torch.testing.assert_close(metrics["loss"].float(), 2 * torch.stack(losses).mean())
    torch.testing.assert_close(metrics["loss"], metrics["loss_start"].value() + metrics["loss_end"].value())
    assert {"<s>"} < answers <= {"<s>", *(question.answers[0] for question in read(folder / "data", "train"))}


@torch.no_grad()
def test_the_answer_is_the_best_span_of_any_window(roberta_job):
    _, _, oracle, folder = roberta_job
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "roberta")
    context = passage_row("test", 0)["context"] * 2
    (folder / "passage.txt").write_text(context)
    head = tokenizer(" Who?", add_special_tokens=False).input_ids
    whole = tokenizer(f" {context}".rstrip(), add_special_tokens=False).input_ids  # one for each character
    spans, nulls = [], []
    for first in range(0, len(whole) - 14, 55 - 14):
        window = whole[first : first + 55]
        outputs = oracle(torch.tensor([[0, *head, 2, 2, *window, 2]]))
        starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
        nulls.append(starts[0] + ends[0])
        letters = [n for n in range(len(window)) if f" {context}"[first + n] != " "]
        spans += [
            (starts[8 + a] + ends[8 + b], first + a - 1, first + b)
            for a in letters
            for b in letters
            if 0 <= b - a < 7
        ]
    score, start, end = max(spans)
    for margin, expected in ((0.01, (context[start:end], start)), (-0.01, ("", None))):
        threshold = f"ExtractiveQa.null_threshold={min(nulls) - score + margin}"
        (prediction,) = cli(
            "predict", folder / "run", folder / "passage.txt", "--text=Who?", "--json", *bind(threshold)
        ).json["predictions"]
        assert (prediction["answer"], prediction["answer_start"]) == expected
    assert len(nulls) > 2


def test_evaluate_scores_other_questions_and_answers_those_without_references(roberta_job, tmp_path):
    run, rows = roberta_job[3] / "run", [passage_row("other", n) for n in range(8)]
    formats.write_lines(
        tmp_path / "asked.jsonl",
        [{name: row[name] for name in ("question_id", "question", "context")} for row in rows],
    )
    always = bind("ExtractiveQa.null_threshold=1e9")
    asked = cli(
        "evaluate",
        run,
        f"--data={tmp_path / 'asked.jsonl'}",
        f"--out={tmp_path / 'out.json'}",
        "--json",
        *always,
    ).json
    predictions = json.loads((tmp_path / "out.json").read_text())
    assert (asked["scores"], [prediction["id"] for prediction in predictions]) == (
        {},
        [row["question_id"] for row in rows],
    )

    for n, (row, prediction) in enumerate(zip(rows, predictions, strict=True)):
        answer = {"text": prediction["answer"], "answer_start": prediction["answer_start"]}
        row["answers"] = [answer] if n < 6 else []
    formats.write_lines(tmp_path / "answered.jsonl", rows)
    scores = cli("evaluate", run, f"--data={tmp_path / 'answered.jsonl'}", "--json", *always).json["scores"]
    assert [scores[name] for name in ("f1", "exact_match", "f1_answerable", "exact_match_unanswerable")] == [
        0.75,
        0.75,
        1,
        0,
    ]


def test_the_recipe_builds_at_full_size(roberta_job, tmp_path):
    """A new BERT of the base size stands in for RoBERTa."""
    small = open_run(roberta_job[3] / "run")
    recipe = gin_syntax.read(["experiments/extractive_qa_squad.gin"])
    experiment, _ = build_experiment(recipe.with_bindings(["Text.name=None"]))
    run = replace(small, experiment=experiment, assets=AssetStore(tmp_path, small.group, writable=False))
    (stage,) = experiment.stages
    with torch.device("meta"):
        model = stage.task.model(run.setup(stage))
    assert sum(param.numel() for param in model.encoder.encoder.parameters()) == 85_054_464
    assert stage.task.examples(run.setup(stage)) == len(read(roberta_job[3] / "data", "train"))


def test_it_starts_from_gapped_text_and_takes_epoch_files_in_turn(tmp_path):
    _, gapped = first_job(shrunken.arguments("gapped_text", tmp_path), tmp_path / "gapped")
    (tmp_path / "epochs").mkdir()
    for name in ("epoch_1", "epoch_2", "dev"):
        formats.write_lines(tmp_path / f"epochs/{name}.jsonl.gz", [passage_row(name, n) for n in range(4)])
    settings = bind(
        f"Stage.start_from='{tmp_path / 'gapped'}'", "Text.max_length=200", "STEPS='2 epochs'", "SEED=1"
    )
    flags = [*shrunken.arguments("extractive_qa", tmp_path), *settings, f"--data={tmp_path / 'epochs'}"]
    job, state = first_job(flags, tmp_path / "run")
    for name in state.params.keys() - {"qa_outputs.weight"}:
        assert torch.equal(state.params[name], gapped.params[name.replace("encoder.", "encoder.bert.", 1)])
    assert len({(tmp_path / run / "assets/text_tokenizer").read_bytes() for run in ("gapped", "run")}) == 1
    seen = [
        sorted(torch.cat([shard["example"] for shard in sharded_batch(job, step).shards]).tolist())
        for step in (0, 1)
    ]
    assert (job.stage.steps, seen) == (2, [[0, 1, 2, 3], [4, 5, 6, 7]])


def test_what_it_cannot_learn_is_refused_or_reported(tmp_path):
    flags = [*shrunken.arguments("extractive_qa", tmp_path), "--stop_after=0"]
    assert "bind ExtractiveQa.unanswerable=True" in refused(
        *flags, f"--workdir={tmp_path / 'a'}", *bind("ExtractiveQa.unanswerable=False")
    )
    assert "more than the overlap of 15" in refused(
        *flags, f"--workdir={tmp_path / 'b'}", *bind("ExtractiveQa.overlap=15")
    )
    rows = [passage_row("train", n) | {"split": "val" if n else "train"} for n in range(3)]
    rows.append(
        rows[0]
        | {"question_id": "long", "answers": rows[0]["context"] * 2, "context": rows[0]["context"] * 2}
    )
    formats.write_lines(tmp_path / "rows.jsonl", rows)
    flags += [f"--workdir={tmp_path / 'c'}", f"--data={tmp_path / 'rows.jsonl'}"]
    assert "(id long) needs Text.max_length=52" in refused(*flags)
    stderr = cli(*flags, *bind("ExtractiveQa.answer_windows=False")).err
    assert "No window holds the whole answer to 1 training question(s)" in stderr and "(id long)" in stderr
