"""Prepares a tokenizer's pieces and the references, so that SCST can compute CIDEr-D on the device.

On the device a word is a hash. A sample's hashes are added up from those of its pieces, so its text never
has to be decoded. Shapes: B images, R references per image, L words.
"""

from collections.abc import Callable, Iterable
from itertools import chain

import torch
from torch import Tensor

from purestep.data.packed_split import Split
from purestep.data.text.tokenizer import END, Tokenizer
from purestep.scoring.cider_reward import OUT_OF_REACH, Spelling, hash_references
from purestep.tasks.interface import Stage
from purestep.utils.words import UNICODE


def can_spell_words(tokenizer: Tokenizer) -> bool:
    """Returns whether the pieces of `tokenizer` add up to the words that CIDEr-D compares.

    A Thai piece spans several of those words. And a vocabulary's rules may keep punctuation that it drops.
    """
    characters = _piece_characters(tokenizer)
    if UNICODE.runs_on(characters):
        return False
    # Each character stands within a word, since both rules strip most punctuation from a word's ends.
    words = (f"a{character}a" for character in characters)
    return all(tokenizer.rules.plain_words(word) == UNICODE.plain_words(word) for word in words)


def build_spelling(tokenizer: Tokenizer, max_length: int, device: torch.device) -> Spelling:
    """Returns the tables that turn sampled tokens into words.

    Args:
        tokenizer: one for which `can_spell_words` holds.
        max_length: the most tokens in a sample.
        device: where the tables are put.
    """
    folds = _fold_table(tokenizer)
    pieces = []
    for spelling in tokenizer.spellings:
        piece = spelling.decode(errors="surrogateescape").translate(folds)
        # A Chinese character is a word by itself, even where a sample has no space beside it.
        if " " in UNICODE.cut(piece.strip()):
            piece = f" {piece.strip()} "
        pieces.append(piece.encode(errors="surrogateescape"))
    return Spelling(*(table.to(device) for table in Spelling.of(pieces, END, max_length)))


def make_reference_hasher(
    tokenizer: Tokenizer, split: Split, stage: Stage, max_length: int
) -> Callable[[list[list[str]]], Tensor]:
    """Returns a function from each image's captions to their words, int64 [B, R, L] with 0 as padding.

    Args:
        tokenizer: the one that `build_spelling` gets.
        split: the train split, whose largest sizes are those of a padded batch.
        stage: says how far to pad.
        max_length: the most tokens in a sample.
    """
    folds = _fold_table(tokenizer)
    least_references = split.most_items() if stage.compile or stage.pad_to_multiple else 0
    word_limit = _count_most_words(map(UNICODE.plain_words, split.all_items())) if stage.compile else None
    # A reference that is longer than this adds nothing to any sample's reward, so it can be cut.
    reach = max_length + OUT_OF_REACH

    def fold(text: str) -> str:
        return text if text.isascii() else text.translate(folds)

    def hash_captions(captions: list[list[str]]) -> Tensor:
        plain = [list(map(UNICODE.plain_words, image_captions)) for image_captions in captions]
        length = stage.padded_length(_count_most_words(chain(*plain)), word_limit)
        folded = [list(map(fold, image_captions)) for image_captions in plain]
        return hash_references(folded, (least_references, length))[..., :reach].contiguous()

    return hash_captions


def _fold_table(tokenizer: Tokenizer) -> dict[int, str]:
    """Returns the table for `str.translate` that folds pieces and references alike.

    A character that the tokenizer spells in bytes can't be folded in a sample, so the table leaves it out.
    """
    return {ord(character): UNICODE.fold_case(character) for character in _piece_characters(tokenizer)}


def _piece_characters(tokenizer: Tokenizer) -> str:
    """Returns the characters that occur whole in some piece."""
    return "".join(
        {character for piece in tokenizer.spellings for character in piece.decode(errors="ignore")}
    )


def _count_most_words(references: Iterable[str]) -> int:
    """Returns the words of the longest reference. The reward counts its end as one."""
    return 1 + max(len(text.split()) for text in references)
