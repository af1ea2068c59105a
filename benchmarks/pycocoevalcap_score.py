"""Scores PREDICTIONS against REFERENCES, both in COCO's format, with pycocoevalcap."""

import json
import sys
from collections import defaultdict
from pathlib import Path

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer


def tokenize(rows: list[dict[str, str]]) -> dict[str, list[str]]:
    by_image = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["image_id"]):
        by_image[row["image_id"]].append(row)
    return PTBTokenizer().tokenize(by_image)


if __name__ == "__main__":
    predictions, references = (json.loads(Path(path).read_text()) for path in sys.argv[1:])
    pair = tokenize(references["annotations"]), tokenize(predictions)
    bleu = {f"bleu{size}": score for size, score in enumerate(Bleu().compute_score(*pair, verbose=0)[0], 1)}
    scores = {"cider": Cider().compute_score(*pair)[0], **bleu, "rouge_l": Rouge().compute_score(*pair)[0]}
    print(json.dumps({"scores": scores}))
