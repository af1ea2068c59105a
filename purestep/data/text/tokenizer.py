"""The subword tokenizer: SentencePiece BPE that falls back on bytes, so that no text is unknown."""

import io
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

import sentencepiece

from purestep.utils.errors import UserError
from purestep.utils.words import UNICODE, TextRules

PAD, START, END, MASK, UNKNOWN = range(5)
SPECIALS = 5

_FIXED_PIECES = SPECIALS + 256  # Each byte has a piece.
_LONGEST_LINE = 4192  # In bytes. SentencePiece passes over longer ones.


def plain_words(caption: str) -> str:
    """Returns `caption` as a new model learns it: in lower case, without punctuation around its words."""
    return UNICODE.plain_words(caption)


def _wrap_if_long(text: str) -> list[str]:
    is_short = len(text.encode(errors="replace")) <= _LONGEST_LINE
    return [text] if is_short else textwrap.wrap(text, _LONGEST_LINE // 4, break_on_hyphens=False)


def train_tokenizer(texts: Iterable[str], size: int) -> bytes:
    """Trains a tokenizer, and returns its SentencePiece model.

    Args:
        texts: the training texts, as `TextRules.plain_words` gives them.
        size: the most pieces, the 256 bytes and the special tokens among them.
    """
    model = io.BytesIO()
    texts = [line for text in texts for line in _wrap_if_long(text)]
    # Characters take half of the free pieces at most. Rarer ones are spelled in bytes.
    characters = Counter("".join(texts))
    common_count = max(64, (size - _FIXED_PIECES) // 2)
    rare_to_space = {ord(character): " " for character, _ in characters.most_common()[common_count:]}
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text.translate(rare_to_space) for text in texts),
            model_writer=model, model_type="bpe", vocab_size=size,
            hard_vocab_limit=False, byte_fallback=True, normalization_rule_name="identity",
            pad_id=PAD, bos_id=START, eos_id=END, unk_id=UNKNOWN, control_symbols=["<mask>"],
            num_threads=1, minloglevel=2,
        )  # fmt: skip
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Can't train a tokenizer of {size} pieces on the training captions. It needs some text, and "
            f"room for {_FIXED_PIECES} fixed pieces and the common characters. SentencePiece says: {error}"
        ) from None
    return model.getvalue()


class Tokenizer:
    """A trained tokenizer.

    Args:
        model: what `train_tokenizer` has returned.
        rules: the rules that its training texts were prepared with.

    Attributes:
        spellings: each piece's text in UTF-8, by token. A piece that starts a word has a leading space.

    Example:
        >>> tokenizer = Tokenizer(train_tokenizer(["a red circle", "a blue square"], size=300))
        >>> tokenizer.decode(tokenizer.encode("a red fox"))
        'a red fox'
    """

    def __init__(self, model: bytes, rules: TextRules = UNICODE) -> None:
        self.rules = rules
        self._model = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.spellings = [self._spelling(token) for token in range(self._model.get_piece_size())]

    def __len__(self) -> int:
        return len(self.spellings)

    def _spelling(self, token: int) -> bytes:
        piece = self._model.id_to_piece(token)
        if self._model.is_byte(token):
            return bytes([int(piece[1:-1], 16)])
        return b"" if token < SPECIALS else piece.replace("\u2581", " ").encode()

    def encode(self, text: str, max_length: int | None = None) -> list[int]:
        """Returns the pieces of `text`, and END. Past `max_length` tokens it loses pieces, but not END."""
        pieces = self._model.encode(text)
        if max_length is not None:
            pieces = pieces[: max_length - 1]
        return [*pieces, END]

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of the `tokens` before the first END."""
        if END in tokens:
            tokens = tokens[: tokens.index(END)]
        words = b"".join(self.spellings[token] for token in tokens).split()
        return b" ".join(words).decode(errors="replace")

    def caption(self, tokens: Sequence[int]) -> str:
        """Returns the text of `tokens` as people write it, without spaces between Chinese characters."""
        return self.rules.join_characters(self.decode(tokens))
