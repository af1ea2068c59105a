import numpy as np
import pytest
import torch
import transformers

from purestep import UserError
from purestep.data.corpus import read_corpus
from purestep.data.dataset import Data
from purestep.data.text.gaps import cut_gaps, read_generated
from purestep.utils.packed_strings import PackedStrings
from tests import formats, shrunken
from tests.commands import bind
from tests.support import first_job, sharded_batch, with_weights


def test_a_fragment_fits_its_gap_or_comes_from_another_passage():
    passages = PackedStrings(" ".join(f"{letter}{n}" for n in range(20)) for letter in "ab")
    examples = [cut_gaps(passages, 0, 3, (2, 4), np.random.default_rng(seed)) for seed in range(400)]
    for fragment, parts, target in examples:
        assert len(parts) == 4 and all(parts) and 2 <= len(fragment.split()) <= 4
        assert (
            f"{parts[target - 1]} {fragment} {parts[target]}" in passages[0]
            if target
            else fragment in passages[1]
        )
    assert np.bincount([example.target for example in examples]).min() > 75


def test_the_end_of_a_corpus_is_held_out(tmp_path):
    (tmp_path / "book.txt").write_text(
        "\n".join(" ".join(map(str, range(n, n + 3))) for n in range(0, 42, 3))
    )
    splits = read_corpus(tmp_path / "book.txt", 4, Data())
    assert (len(splits["train"]), list(splits["val"]), list(splits["test"])) == (
        8,
        ["32 33 34 35"],
        ["36 37 38 39"],
    )


def test_generated_epochs_take_turns(tmp_path):
    flags = shrunken.arguments(
        "gapped_text_roberta", tmp_path, lambda folder: formats.generated_epochs(folder, (4, 8))
    )
    job, _ = first_job([*flags, *bind("STEPS='4 epochs'")], tmp_path / "run")
    seen = [
        example
        for step in range(6)
        for shard in sharded_batch(job, step).shards
        for example in shard["example"].tolist()
    ]
    assert job.stage.steps == 6
    assert [sorted(seen[a:b]) for a, b in ((0, 4), (4, 12), (12, 16), (16, 24))] == [
        [*range(4)],
        [*range(4, 12)],
    ] * 2
    assert seen[4:12] != seen[16:24]

    formats.write_lines(
        tmp_path / "bad.jsonl", [{"fragment": "a", "passage": "b <gap> c", "target_gap": n} for n in (1, 2)]
    )
    with pytest.raises(UserError, match="line 2: target_gap"):
        read_generated(tmp_path / "bad.jsonl")


def test_the_loss_follows_the_formula_and_the_word_table_stays_tied(tmp_path):
    settings = bind("GappedText.mlm_weight=0.5", "BATCH_SIZE=8", "adamw.learning_rate=0.1")
    job, state = first_job(
        [*shrunken.arguments("gapped_text_roberta", tmp_path), *settings], tmp_path / "run"
    )
    state, _ = job.training.train_step(state.replace(step=torch.tensor(1)), sharded_batch(job, 0))
    model, batch = with_weights(job, state), job.training.batch(0, 0)
    assert type(model.encoder).__name__ == "RobertaForMaskedLM"
    assert model.encoder.lm_head.decoder.weight is model.encoder.roberta.embeddings.word_embeddings.weight
    assert not any("decoder.weight" in name for name in state.params)

    labels = torch.full_like(batch["tokens"], -100)
    for row, n in (batch["words"] >= 0).nonzero():
        labels[row, batch["places"][row, n]] = batch["words"][row, n]
    outputs = model.encoder(batch["tokens"], batch["visible"], labels=labels, output_hidden_states=True)
    gap, surprisals = model.encoder.config.vocab_size - 1, []
    for tokens, hidden, target in zip(
        batch["tokens"], outputs.hidden_states[-1], batch["target"], strict=True
    ):
        assert len(tokens) <= 40 and tokens[0] == 0 and "2, 2," in str(tokens.tolist())  # <s> ... </s></s>
        candidates = torch.cat([hidden[:1], hidden[tokens == gap]])
        surprisals.append(-model.gap_score(candidates)[:, 0].log_softmax(0)[target])
    loss, _ = job.stage.task.forward(model, batch)
    torch.testing.assert_close(loss.terms["loss_gap"].total, torch.stack(surprisals))
    torch.testing.assert_close(
        loss.terms["loss_words"].total.sum() / loss.terms["loss_words"].count.sum(), outputs.loss
    )


def test_bert_reads_fragment_and_passage_as_its_tokenizer_pairs_them(tmp_path):
    job, state = first_job(shrunken.arguments("gapped_text_prose", tmp_path), tmp_path / "run")
    model, batch = with_weights(job, state).eval(), job.training.batch(0, 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "bert")
    tokenizer.add_tokens(["<gap>"])
    surprisals = []
    for tokens, target in zip(batch["tokens"], batch["target"], strict=True):
        fragment, passage, _ = tokenizer.decode(tokens[1:]).split("[SEP]")
        pair = tokenizer(fragment, passage, return_token_type_ids=True, return_tensors="pt")
        hidden = model.encoder(**pair).last_hidden_state[0]
        candidates = torch.cat([hidden[:1], hidden[pair["input_ids"][0] == len(tokenizer) - 1]])
        surprisals.append(-model.gap_score(candidates)[:, 0].log_softmax(0)[target])
    loss, _ = job.stage.task.forward(model, batch)
    torch.testing.assert_close(loss.terms["loss_gap"].total, torch.stack(surprisals))
