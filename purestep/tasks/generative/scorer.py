"""Scores a pretrained model on a split: by its loss on the references, and by its own answers.

Shapes: B examples, T answer tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from purestep.core.graphs.loops import LoopGraphs
from purestep.models.pretrained.answering import compute_log_probs, encode_images, sample_answers
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.prompts import Answers, LogProbs, Prompt, pad_answers
from purestep.models.pretrained.vision_tower import remove_pixels
from purestep.scoring.answers import accuracy_by_type, answer_accuracy, prepare_generated_answer
from purestep.scoring.captions import caption_statistics, score_captions
from purestep.tasks.common.reward_scores import SAMPLED, TextDraws
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.examples import Example, Examples
from purestep.tasks.generative.images import Encoder
from purestep.tasks.generative.token_limit import TokenLimit
from purestep.tasks.interface import Record, Sample, Scores

Batch = dict[str, Any]
CUT_SHARE = "cut_by_max_new_tokens"  # the score that gives the share of answers without an end


def sum_losses(log_probs: LogProbs, answers: Answers) -> tuple[Tensor, Tensor]:
    """Returns each example's summed cross-entropy, float32 [B], and its number of trained tokens, int64 [B].

    Args:
        log_probs: those of the answers, and of the targets within the prompts.
        answers: says which of their tokens are scored.
    """
    totals = log_probs.answers.sum((1, 2)) + torch.stack([of_prompt.sum() for of_prompt in log_probs.prompts])
    pairs = zip(answers.scored.sum((1, 2)), log_probs.prompts, strict=True)
    return -totals, torch.stack([answer_count + len(of_prompt) for answer_count, of_prompt in pairs])


def answer_greedily(
    model: Any, paths: FastPaths, chat: Chat, prompts: Sequence[Prompt], length: int, graphs: LoopGraphs
) -> Answers:
    """Returns one greedy answer to each prompt, with tensors of the shape [B, 1, T].

    Args:
        model: a model that `prepare_model_` has prepared.
        paths: its fast paths.
        chat: gives the tokens that end an answer.
        prompts: B unanswered conversations.
        length: T.
        graphs: may replay each token's pass as a CUDA graph.
    """
    noise = torch.zeros(len(prompts), 1, length, device=prompts[0].places.device)
    # The reference reads an answer again for each further token, and can't read an image's token in it.
    stops = chat.ends if paths.key_value_cache or paths.packing else [*chat.ends, *chat.media]
    answers = sample_answers(model, paths, prompts, stops, noise, greedy=1, graphs=graphs)
    return Answers(answers.tokens, answers.scored)


def list_tokens(answers: Answers) -> list[list[int]]:
    """Returns the tokens of each of the `answers` without padding, one prompt's after another's."""
    lengths = answers.scored.sum(-1).flatten().tolist()
    rows = answers.tokens.flatten(0, 1).tolist()
    return [tokens[:length] for tokens, length in zip(rows, lengths, strict=True)]


@dataclass(frozen=True)
class Scorer:
    """The functions of one split's `Evaluation`.

    Attributes:
        examples: the split's.
        chat: the model's way to write a conversation.
        paths: the model's fast paths.
        encode: gives an example's prompt.
        limit: that of a conversation's tokens.
        new_tokens: the most tokens of a generated answer. With None, only the loss is computed.
        graphs: may replay decoding as CUDA graphs.
        draws: how answers are sampled. With None, each example gets its greedy one.
    """

    examples: Examples
    chat: Chat
    paths: FastPaths
    encode: Encoder
    limit: TokenLimit
    new_tokens: int | None
    graphs: LoopGraphs
    draws: TextDraws | None = None

    def make_batch(self, indices: range) -> Batch:
        """Returns the examples at these `indices`: "prompts" and "answers" for the loss, and "questions"."""
        prompts, questions, answer_groups = [], [], []
        for index in indices:
            example = self.examples[index]
            answers = self.chat.encode_answers(example.conversation, example.list_separate_answers())
            prompt, answers = self.limit.apply(example, self.encode(example, example.conversation), answers)
            prompts.append(prompt)
            answer_groups.append(answers)
            questions.append(self._encode_question(example))
        batch: Batch = {"prompts": prompts, "questions": questions, "answers": pad_answers(answer_groups)}
        if self.draws and self.new_tokens:
            batch["noise"] = self.draws.make_noise(indices, self.new_tokens)
        return batch

    def _encode_question(self, example: Example) -> Prompt | None:
        """Returns the conversation without its last answer, or None if the loss's prompt serves as it is."""
        if not self.new_tokens or not example.conversation.is_answered():
            return None
        question = self.encode(example, example.conversation.without_answer())
        if self.paths.tower_once:  # It gets the features of the whole conversation.
            return question._replace(inputs=remove_pixels(question.inputs))
        return question

    def compute_outputs(self, model: Any, batch: Batch) -> dict[str, Any]:
        """Returns the `model`'s loss on a `batch` as "totals" and "counts" [B], and its answers as "said"."""
        prompts = encode_images(model, self.paths, batch["prompts"])
        answers = batch["answers"]
        totals, counts = sum_losses(compute_log_probs(model, self.paths, prompts, answers), answers)
        if not self.new_tokens:
            return {"totals": totals, "counts": counts}
        questions = [
            prompt if question is None else question._replace(features=prompt.features)
            for prompt, question in zip(prompts, batch["questions"], strict=True)
        ]
        if self.draws:
            stops = [*self.chat.ends, *self.chat.media]  # as in training
            drawn = sample_answers(
                model, self.paths, questions, stops, batch["noise"], self.draws.sampling, graphs=self.graphs
            )
            generated = Answers(drawn.tokens, drawn.scored)
        else:
            generated = answer_greedily(model, self.paths, self.chat, questions, self.new_tokens, self.graphs)
        return {"totals": totals, "counts": counts, "said": generated}

    def make_records(self, indices: range, outputs: dict[str, Any]) -> list[Record]:
        """Returns a record for each example at these `indices`, from the `outputs` of `compute_outputs`."""
        records = []
        losses = zip(indices, outputs["totals"].tolist(), outputs["counts"].tolist(), strict=True)
        for index, total, count in losses:
            record = self.examples.identify(index) | {"_loss": (total, count)}
            if not self.new_tokens:
                record["loss"] = total / count if count else None
            records.append(record)
        if not self.new_tokens:
            return records
        answers = iter(list_tokens(outputs["said"]))
        for index, record in zip(indices, records, strict=True):
            example = self.examples[index]
            if self.draws:
                sampled = [
                    record | self._describe_answer(example, next(answers)) for _ in range(self.draws.count)
                ]
                record |= sampled[0] | {SAMPLED: sampled}
            else:
                record |= self._describe_answer(example, next(answers))
        return records

    def _describe_answer(self, example: Example, tokens: list[int]) -> Record:
        text = self.chat.decode(tokens)
        fields = {"_text": text, "_tokens": tokens, "_references": example.references}
        if not self.examples.has_questions:
            return fields | {"caption": text}
        answer = prepare_generated_answer(text, example.references)
        return fields | {"answer": answer, "_options": example.options}

    def score(self, records: list[Record]) -> Scores:
        """Returns the loss of all `records` and, if they have generated texts, the scores of those."""
        total = math.fsum(record["_loss"][0] for record in records)
        count = math.fsum(record["_loss"][1] for record in records)
        scores = {"loss": total / count} if count else {}
        if not self.new_tokens:
            return scores
        if self.examples.has_questions:
            labelled = [record for record in records if record["_references"]]
            _, accuracies = self.score_each_example(labelled)
            scores |= accuracy_by_type(accuracies, [record["_type"] for record in labelled])
        elif records[0]["_references"]:
            scores |= score_captions(*_list_texts_and_references(records))
        cut = [record for record in records if record["_tokens"][-1] not in self.chat.ends]
        return scores | {CUT_SHARE: len(cut) / len(records)}

    def score_each_example(self, records: list[Record]) -> tuple[str, list[float]]:
        """Returns the name of the main score, and its value for each of the `records`."""
        if not self.examples.has_questions:
            return "cider", caption_statistics(*_list_texts_and_references(records))[:, 0].tolist()
        return "accuracy", [_compute_accuracy(record) for record in records]

    def make_display_sample(self, index: int, record: Record) -> Sample:
        """Returns the example at this `index`, with the text of its `record`, as people read it."""
        example = self.examples[index]
        question = example.get_question() if self.examples.has_questions else ""
        references = list(dict.fromkeys(example.references))
        return Sample(record.get("_text", ""), self.examples.load_picture(example), references, question)


def _compute_accuracy(record: Record) -> float:
    if not record["_references"]:
        return math.nan
    return answer_accuracy(record["answer"], record["_references"], record["_options"])


def _list_texts_and_references(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    return [record["_text"] for record in records], [record["_references"] for record in records]
