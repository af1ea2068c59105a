"""Writes small data sets in each task's real format, and tiny Hugging Face models."""

import base64
import gzip
import json

import numpy as np
import torch

from purestep.data.scenes import scene_items, scenes
from purestep.data.scenes.scene_items import passage_row
from tests.support import write_coco_data, write_images

SIZES = {"train": 10, "val": 3, "test": 3}
WORDS = sorted(
    {
        word
        for index in range(40)
        for text in scenes.describe(scenes.make_scene("", index))
        for word in text.split()
    }
)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_lines(path, rows):
    text = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def drawn(folder, split):
    """Each image's name and its scene."""
    names = write_images(folder, SIZES[split], split)
    return {name: scenes.make_scene(split, index) for index, name in enumerate(names)}


def random_regions(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(3, 7))
    corners = rng.uniform(0, 24, (count, 2))
    arrays = {
        "boxes": np.hstack([corners, corners + 20]),
        "features": rng.normal(size=(count, 8)),
        "classes": rng.dirichlet(np.ones(5), count),
    }
    return {"image_w": 48, "image_h": 48, "num_boxes": count} | {
        n: x.astype(np.float32) for n, x in arrays.items()
    }


def encode_regions(regions):
    return {
        n: base64.b64encode(x.tobytes()).decode() if isinstance(x, np.ndarray) else x
        for n, x in regions.items()
    }


def write_tsv(path, ids):
    rows = ([number, *list(encode_regions(random_regions(number)).values())[:5]] for number in ids)
    path.write_text("".join("\t".join(map(str, row)) + "\r\n" for row in rows))


def class_folders(folder):
    for split in ("train", "val"):
        for index in range(SIZES[split]):
            (folder / split / f"n0{index % 3}").mkdir(parents=True, exist_ok=True)
            scenes.draw(scenes.make_scene(split, index)).save(
                folder / split / f"n0{index % 3}/{split}{index}.JPEG"
            )
    return folder


def inaturalist(folder):
    for first, split in ((0, "train"), (100, "val")):
        names = list(enumerate(drawn(folder / "train_val2018/Plantae", split), first))
        document = {
            "images": [
                {"id": number, "file_name": f"train_val2018/Plantae/{name}"} for number, name in names
            ],
            "annotations": [
                {"id": number, "image_id": number, "category_id": number % 4} for number, _ in names
            ],
            "categories": [{"id": number, "name": str(number)} for number in range(4)],
        }
        write_json(folder / f"annotations/{split}2018.json", document)
    return folder


def voc(folder):
    (folder / "ImageSets/Main").mkdir(parents=True)
    (folder / "JPEGImages").mkdir()
    for split, size in SIZES.items():
        for index in range(size):
            scenes.draw(scenes.make_scene(split, index)).save(folder / f"JPEGImages/{split}{index}.jpg")
        for shift, name in enumerate(("cat", "train", "tvmonitor")):
            lines = (f"{split}{index} {(index + shift) % 3 - 1:2}\n" for index in range(size))
            (folder / f"ImageSets/Main/{name}_{split}.txt").write_text("".join(lines))
    return folder


def coco_with_instances(folder):
    write_coco_data(folder)
    for file in sorted(folder.glob("annotations/captions*")):
        images = json.loads(file.read_text())["images"]
        boxes = [
            {"image_id": image["id"], "category_id": 1 + (image["id"] + more) % 3, "bbox": [0, 0, 9, 9]}
            for image in images
            for more in (0, 0, 1)
        ]
        categories = [{"id": number, "name": name} for number, name in enumerate(("cat", "dog", "bus"), 1)]
        write_json(
            file.with_name(file.name.replace("captions", "instances")),
            {"images": images, "annotations": boxes, "categories": categories},
        )
    return folder


def conceptual_captions(folder):
    """VL-BERT's index and region files, and a text corpus."""
    for first, split in ((0, "train"), (100, "val")):
        rows = []
        for number in range(first, first + SIZES[split]):
            caption = scenes.describe(scenes.make_scene(split, number))[0].split()
            rows.append(
                {
                    "image": f"{split}_image/{number}.jpg",
                    "caption": caption,
                    "frcnn": f"{split}_frcnn/{number}.json",
                }
            )
            write_json(folder / rows[-1]["frcnn"], encode_regions(random_regions(number)))
        write_lines(folder / f"{split}_frcnn.json", rows)
    prose(folder / "corpus.txt")
    return folder


def prose(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "\n".join(" . ".join(scenes.describe(scenes.make_scene("prose", index))) for index in range(24))
    )
    return path


def vqa_v2(folder):
    """With bottom-up features in regions/ and grids in grid/. The test split has no answers."""
    ids = []
    for first, (split, year) in enumerate((("train", 2014), ("val", 2014), ("test", 2015)), 1):
        split_ids = list(range(100 * first, 100 * first + SIZES[split]))
        items = [
            scene_items.with_questions(scenes.make_scene(split, number))[1][number % 4]
            for number in split_ids
        ]
        questions = [
            {"image_id": n, "question": x["question"], "question_id": 1000 * n}
            for n, x in zip(split_ids, items, strict=True)
        ]
        write_json(folder / f"v2_OpenEnded_mscoco_{split}{year}_questions.json", {"questions": questions})
        annotations = [
            {
                "image_id": n,
                "question_id": 1000 * n,
                "answer_type": x["type"],
                "answers": [{"answer": a} for a in x["answers"] * 8 + ["Two.", "2"]],
            }
            for n, x in zip(split_ids, items, strict=True)
        ]
        if split != "test":
            write_json(folder / f"v2_mscoco_{split}{year}_annotations.json", {"annotations": annotations})
        ids += split_ids
        (folder / "grid").mkdir(exist_ok=True)
        for number in split_ids:
            np.save(
                folder / f"grid/COCO_{split}{year}_{number:012}.npy",
                np.random.default_rng(number).normal(size=(4, 6)),
            )
    (folder / "regions").mkdir()
    write_tsv(folder / "regions/all.tsv", ids)
    return folder


def question_table(folder):
    rows = []
    for split in SIZES:
        for name, scene in drawn(folder / "images", split).items():
            item = scene_items.with_questions(scene)[1][0]
            rows.append(
                {"image": name, "question": item["question"], "answer": item["answers"][0], "split": split}
            )
    write_lines(folder / "questions.jsonl", rows)
    return folder


def hateful_memes(folder):
    for first, (split, file) in enumerate(zip(SIZES, ("train", "dev_seen", "test_unseen"), strict=True), 1):
        rows = []
        for number, (name, scene) in enumerate(drawn(folder / "img", split).items(), 100 * first):
            label = {"label": number % 2} if split != "test" else {}
            rows.append({"id": number, "img": f"img/{name}", "text": scenes.describe(scene)[0], **label})
            np.savez(folder / f"img/{name[:-4]}.npz", **random_regions(number))
        write_lines(folder / f"{file}.jsonl", rows)
    return folder


def spatialsense(folder):
    images = []
    for split, word in zip(SIZES, ("train", "valid", "test"), strict=True):
        source = "nyu" if split == "val" else "flickr"
        for name, scene in drawn(folder / "images" / source, split).items():
            things = [
                {"name": t.shape, "x": 0, "y": 0, "bbox": [t.box[i] for i in (1, 3, 0, 2)]}
                for t in scene.things
            ]
            annotation = {
                "_id": name,
                "predicate": "to the left of",
                "label": len(images) % 2 == 0,
                "subject": things[0],
                "object": things[1],
            }
            url = f"/images/nyu/{name}" if source == "nyu" else f"https://example.org/1/{name}"
            images.append({"url": url, "width": 48, "height": 48, "split": word, "annotations": [annotation]})
    write_json(folder / "annotations.json", images)
    return folder


def generated_epochs(folder, sizes=(10, 10)):
    folder.mkdir(parents=True)
    for name, size in {**{f"epoch_{n}": size for n, size in enumerate(sizes, 1)}, "dev": 3}.items():
        texts = (scenes.describe(scenes.make_scene(name, index)) for index in range(size))
        rows = [
            {"fragment": a, "passage": " <gap> ".join(rest[: 2 + n % 2]), "target_gap": n % 2}
            for n, (a, *rest) in enumerate(texts)
        ]
        write_lines(folder / f"{name}.jsonl.gz", rows)
    return folder


def squad(folder):
    """In the layout of SQuAD 1.1's own files."""
    folder.mkdir(parents=True)
    for name, size in (("train", 12), ("dev", 4)):
        rows = [passage_row(name, index) for index in range(size)]
        paragraphs = [
            {
                "context": row["context"],
                "qas": [{"id": row["question_id"], "question": row["question"], "answers": row["answers"]}],
            }
            for row in rows
            if row["answers"]
        ]
        document = {"version": "1.1", "data": [{"title": "Shapes", "paragraphs": paragraphs}]}
        (folder / f"{name}-v1.1.json").write_text(json.dumps(document))
    return folder


def tiny_dinov2(folder):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=4
    )
    Dinov2Model(config).save_pretrained(folder)
    BitImageProcessor().save_pretrained(folder)
    return folder


def tiny_encoder(folder, family="bert"):
    import transformers

    if family == "roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "\u0120", *map(chr, range(33, 127))]
        tokenizer = transformers.RobertaTokenizer(
            vocab={token: n for n, token in enumerate(tokens)}, merges=[]
        )
    else:
        tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "##s", *WORDS]
        tokenizer = transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)})
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokens), hidden_size=16, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=16, max_position_embeddings=520, pad_token_id=1,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.AutoModelForPreTraining.from_config(config).save_pretrained(folder)
    return folder
