"""Conversations for the tests, and their labels and losses by transformers alone."""

import json

import numpy as np
import torch
from PIL import Image

IMAGE = {"type": "image"}
CODE = "def area(r):\n    return 3.14 * r ** 2  \n\n\tprint(area(2))"
MARKDOWN = "# Bill\n\n| tea | 2 |\n|---|---|\n\n- bun\n  - with  jam"


def turn(role, *parts, **further):
    """One text stays a string, as most data has it."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": role, "content": parts[0], **further}
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **further}


def noise(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (*size, 3), np.uint8))


def chat_rows(most_images=2):
    """Several turns, a system turn, 0, 1 and 2 images, an image in mid-text, code and Markdown."""
    rows = [
        {"images": [], "messages": [
            turn("system", "Be exact.\n\nUse lists."), turn("user", "Write  code."), turn("assistant", CODE),
            turn("user", "And a table?"), turn("assistant", MARKDOWN),
        ]},
        {"images": [], "messages": [turn("user", "Indent it."), turn("assistant", "\n    x = 1")]},
        {"images": [noise(0)], "messages": [
            turn("user", "What is it?"), turn("assistant", "a red circle"),
            turn("user", "Sure?"), turn("assistant", "yes"),
        ]},
        {"images": [noise(1, (16, 40))], "messages": [
            turn("user", "Read ", IMAGE, "\nand copy it."), turn("assistant", MARKDOWN),
        ]},
        {"images": [noise(2), noise(3, (32, 32))], "messages": [
            turn("user", IMAGE, "This one?"), turn("assistant", "no"),
            turn("user", "Then ", IMAGE, " or the first?"), turn("assistant", "no"),
        ]},
    ]  # fmt: skip
    return [row for row in rows if len(row["images"]) <= most_images]


def plain_rows(images):
    """For a model without a chat template."""
    pairs = [("Write code:", f"\n{CODE}"), ("What is it?", " a red circle"), ("The bill is\n", MARKDOWN)]
    return [
        {"images": [noise(index)] * images, "prompt": prompt, "completion": completion}
        for index, (prompt, completion) in enumerate(pairs)
    ]


def write_rows(folder, rows):
    """Returns the path of a JSONL file, with the rows' images as files beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for number, row in enumerate(rows):
        names = [f"{number}_{index}.png" for index in range(len(row.get("images", ())))]
        for name, image in zip(names, row.get("images", ()), strict=True):
            image.save(folder / name)
        lines.append(json.dumps(row | {"images": names}) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines))
    return folder / "rows.jsonl"


def write_data(folder):
    """Returns a folder of 16 conversations in three splits. Every third has two images."""
    rows = []
    for index, split in enumerate(["train"] * 10 + ["val"] * 3 + ["test"] * 3):
        images = [noise(10 * index + number) for number in range(1 + (index % 3 == 0))]
        messages = [
            turn("user", "What is it?"), turn("assistant", f"Number\n  {index}"),
            turn("user", "Sure?"), turn("assistant", "yes"),
        ]  # fmt: skip
        rows.append({"images": images, "messages": messages, "split": split})
    return write_rows(folder, rows).parent


def apply_template(processor, messages, images, ask=False):
    """Returns the inputs of `apply_chat_template`, for the turns as TRL prepares them."""
    from trl.data_utils import prepare_multimodal_messages

    if hasattr(processor, "image_processor"):
        parts = [part for x in messages if isinstance(x["content"], list) for part in x["content"]]
        messages = prepare_multimodal_messages(messages, images[: parts.count(IMAGE) or None])
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=ask, tokenize=True, return_dict=True, return_tensors="pt"
    )
    return dict(inputs)


def label_turns(processor, row, ends):
    """Returns a conversation's inputs, and for each position the token that it should predict or -100.

    A turn starts where its generation prompt ends. It lasts until its end token, which may be missing.
    """
    messages, images = row["messages"], row["images"]
    inputs = apply_template(processor, messages, images)
    tokens = inputs["input_ids"][0].tolist()
    targets = [-100] * len(tokens)
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or not message.get("loss", True):
            continue
        asking, answered = (
            apply_template(processor, messages[:stop], images, ask=stop == index)["input_ids"][0].tolist()
            for stop in (index, index + 1)
        )
        start = next((i for i, token in enumerate(asking) if token != answered[i]), len(asking))
        closings = [i for i in range(start, len(answered)) if answered[i] in ends]
        answer_tokens = answered[start : closings[0] + 1] if closings else [*answered[start:-1], ends[0]]
        if closings:  # An image may have other tokens once a second one follows.
            earlier = sum(token in ends for token in answered[: closings[0]])
            start = [i for i, token in enumerate(tokens) if token in ends][earlier] + 1 - len(answer_tokens)
        targets[start - 1 : start - 1 + len(answer_tokens)] = answer_tokens
    return inputs, torch.tensor(targets)


def plain_prompt(processor, row, **options):
    if not row["images"]:
        return dict(processor([row["prompt"]], return_tensors="pt"))
    placeholder = {"PaliGemmaProcessor": "<image>", "Gemma3Processor": "<start_of_image>"}
    text = placeholder.get(type(processor).__name__, "") + row["prompt"] + options.pop("then", "")
    return dict(processor(text=[text], images=row["images"], return_tensors="pt", **options))


def summed_loss(model, processor, row, ends):
    """Returns the row's cross-entropy from the model's own logits, and its number of tokens."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if "messages" in row:
        inputs, targets = label_turns(processor, row, ends)
        logits = model(**inputs, use_cache=False).logits[0]
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), int((targets >= 0).sum())

    closed = row["completion"] + tokenizer.eos_token
    if model.config.is_encoder_decoder:
        labels = tokenizer([closed], add_special_tokens=False, return_tensors="pt")["input_ids"]
        return model(**plain_prompt(processor, row), labels=labels).loss * labels.numel(), labels.numel()
    if type(processor).__name__ == "PaliGemmaProcessor":
        inputs = plain_prompt(processor, row, suffix=[row["completion"]])
    else:
        inputs = plain_prompt(processor, row | {"prompt": row["prompt"] + closed})
        inputs["labels"] = inputs["input_ids"].clone()
        inputs["labels"][:, : plain_prompt(processor, row)["input_ids"].shape[1]] = -100
    targets = inputs.pop("labels")[0, 1:]
    logits = model(**inputs, use_cache=False).logits[0, -len(targets) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), int((targets >= 0).sum())
