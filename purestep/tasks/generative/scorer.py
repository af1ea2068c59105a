"""Scores a pretrained model on a split: by its loss on the references, and by its own greedy answers.

Shapes: B examples, T answer tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from purestep.core.graphs.loops import LoopGraphs
from purestep.models.pretrained.answering import encode_images, log_probabilities, sample
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.introspection import without_pixels
from purestep.models.pretrained.prompts import Answers, LogProbs, Prompt, pad_answers
from purestep.scoring.answers import accuracy_by_type, answer_accuracy, as_submitted
from purestep.scoring.captions import caption_statistics, score_captions
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.examples import Examples
from purestep.tasks.generative.images import Encoder
from purestep.tasks.generative.token_limit import Limit
from purestep.tasks.interface import Record, Sample, Scores

Batch = dict[str, Any]
CUT_SHARE = "cut_by_max_new_tokens"


def sum_losses(log_probs: LogProbs, answers: Answers) -> tuple[Tensor, Tensor]:
    """Returns each example's summed cross-entropy and its number of trained tokens, [B] each."""
    totals = log_probs.answers.sum((1, 2)) + torch.stack([own.sum() for own in log_probs.prompts])
    pairs = zip(answers.scored.sum((1, 2)), log_probs.prompts, strict=True)
    return -totals, torch.stack([count + len(own) for count, own in pairs])


def answer_greedily(
    model: Any, paths: FastPaths, chat: Chat, prompts: Sequence[Prompt], length: int, graphs: LoopGraphs
) -> Answers:
    noise = torch.zeros(len(prompts), 1, length, device=prompts[0].places.device)
    # The reference reads an answer again for each further token, and can't read an image's token in it.
    stops = chat.ends if paths.key_value_cache or paths.packing else [*chat.ends, *chat.media]
    return sample(model, paths, prompts, stops, noise, greedy=1, graphs=graphs)


def list_tokens(answers: Answers) -> list[list[int]]:
    """Returns the tokens of each prompt's first answer."""
    lengths = answers.scored[:, 0].sum(1).tolist()
    return [tokens[:length] for tokens, length in zip(answers.tokens[:, 0].tolist(), lengths, strict=True)]


@dataclass(frozen=True)
class Scorer:
    """Has the functions of an `Evaluation`. Without `new_tokens`, it generates nothing."""

    examples: Examples
    chat: Chat
    paths: FastPaths
    encode: Encoder
    limit: Limit
    new_tokens: int | None
    graphs: LoopGraphs

    def batch(self, indices: range) -> Batch:
        """A conversation's loss needs it whole, and a prediction needs it without its last answer."""
        prompts, questions, answers = [], [], []
        for example in map(self.examples.__getitem__, indices):
            conversation = example.conversation
            separate = self.chat.encode_answers(conversation, example.separate_answers())
            prompt, separate = self.limit.apply(example, self.encode(example, conversation), separate)
            prompts.append(prompt)
            answers.append(separate)
            needs_own = self.new_tokens and conversation.is_answered()
            question = self.encode(example, conversation.unanswered()) if needs_own else None
            if question and self.paths.tower_once:  # It gets the features of the whole conversation.
                question = question._replace(inputs=without_pixels(question.inputs))
            questions.append(question)
        return {"prompts": prompts, "questions": questions, "answers": pad_answers(answers)}

    def compute(self, model: Any, batch: Batch) -> dict[str, Any]:
        prompts, answers = encode_images(model, self.paths, batch["prompts"]), batch["answers"]
        totals, counts = sum_losses(log_probabilities(model, self.paths, prompts, answers), answers)
        if not self.new_tokens:
            return {"totals": totals, "counts": counts}
        questions = [
            prompt if question is None else question._replace(features=prompt.features)
            for prompt, question in zip(prompts, batch["questions"], strict=True)
        ]
        said = answer_greedily(model, self.paths, self.chat, questions, self.new_tokens, self.graphs)
        return {"totals": totals, "counts": counts, "said": said}

    def records(self, indices: range, outputs: dict[str, Any]) -> list[Record]:
        losses = zip(indices, outputs["totals"].tolist(), outputs["counts"].tolist(), strict=True)
        records = [
            self.examples.identity(index) | {"_loss": (total, count)} for index, total, count in losses
        ]
        if not self.new_tokens:
            return [x | {"loss": x["_loss"][0] / x["_loss"][1] if x["_loss"][1] else None} for x in records]
        for index, record, tokens in zip(indices, records, list_tokens(outputs["said"]), strict=True):
            example, text = self.examples[index], self.chat.decode(tokens)
            record |= {"_text": text, "_tokens": tokens, "_references": example.references}
            if self.examples.has_questions:
                record |= {"answer": as_submitted(text, example.references), "_options": example.options}
            else:
                record["caption"] = text
        return records

    def score(self, records: list[Record]) -> Scores:
        total, count = (math.fsum(column) for column in zip(*(x["_loss"] for x in records), strict=True))
        scores = {"loss": total / count} if count else {}
        if not self.new_tokens:
            return scores
        if self.examples.has_questions:
            labelled = [record for record in records if record["_references"]]
            scores |= accuracy_by_type(self.example_scores(labelled)[1], [x["_type"] for x in labelled])
        elif records[0]["_references"]:
            scores |= score_captions(*_texts_and_references(records))
        return scores | {
            CUT_SHARE: sum(x["_tokens"][-1] not in self.chat.ends for x in records) / len(records)
        }

    def example_scores(self, records: list[Record]) -> tuple[str, list[float]]:
        if not self.examples.has_questions:
            return "cider", caption_statistics(*_texts_and_references(records))[:, 0].tolist()
        return "accuracy", [
            answer_accuracy(x["answer"], x["_references"], x["_options"]) if x["_references"] else math.nan
            for x in records
        ]

    def sample(self, index: int, record: Record) -> Sample:
        example = self.examples[index]
        question = example.question() if self.examples.has_questions else ""
        references = list(dict.fromkeys(example.references))
        return Sample(record.get("_text", ""), self.examples.picture(example), references, question)


def _texts_and_references(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    return [record["_text"] for record in records], [record["_references"] for record in records]
