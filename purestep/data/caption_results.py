"""Pairs a file of predicted captions with a file of references."""

from collections import Counter
from pathlib import Path

from purestep.core.errors import require, some
from purestep.data.caption_formats import read_captions
from purestep.data.entries import Entry


def paired_captions(predictions: Path, references: Path, subset: bool) -> tuple[list[str], list[list[str]]]:
    """Each image's caption and its references. An image is known by its id or by its file name.

    Every referenced image needs a prediction, unless a `subset` is allowed or the predictions are
    exactly one of the references' splits.
    """
    predicted, known = read_captions(predictions).whole(), read_captions(references).whole()
    by_name = {entry.file: entry for entry in known} | {str(entry.id): entry for entry in known}
    matches = [by_name.get(str(entry.id)) or by_name.get(entry.file) for entry in predicted]
    extra = [entry.id for entry, match in zip(predicted, matches, strict=True) if match is None]
    require(not extra, f"{references} has no captions for these images of {predictions}: {some(extra)}.")
    matched: list[Entry] = list(filter(None, matches))

    times = Counter(match.id for entry, match in zip(predicted, matched, strict=True) for _ in entry.items)
    repeated = [image for image, count in times.items() if count > 1]
    require(not repeated, f"{predictions} has more than one caption for: {some(repeated)}.")
    splits = {entry.split for entry in matched}
    missing = [entry.id for entry in known if entry.split in splits and entry.id not in times]
    require(
        subset or not missing,
        f"{predictions} has no caption for {len(missing)} referenced image(s): {some(missing)}. "
        "To score only the rest, give --subset.",
    )
    return [entry.items[0] for entry in predicted], [match.items for match in matched]
