"""Scores anybody's captions. It imports no torch."""

from argparse import Namespace

from purestep.cli.output import Output, score_lines
from purestep.data.caption_results import paired_captions
from purestep.scoring.captions import score_captions


def run(arguments: Namespace) -> Output:
    candidates, references = paired_captions(arguments.predictions, arguments.references, arguments.subset)
    scores = score_captions(candidates, references, arguments.tokenized)
    text = f"{len(candidates)} image(s)\n{score_lines(scores)}"
    if len(candidates) == 1:
        text += (
            "\nCIDEr weighs an n-gram by how rare it is among the images, so one image alone always scores 0."
        )
    return Output({"images": len(candidates), "scores": scores}, text)
