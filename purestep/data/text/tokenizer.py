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

_LONGEST_LINE = 4192  # In bytes. SentencePiece passes over longer ones.


def plain_words(caption: str) -> str:
    """Returns a caption as a new model learns it: in lower case, without punctuation around its words."""
    return UNICODE.plain(caption)


def _lines(text: str) -> list[str]:
    is_short = len(text.encode(errors="replace")) <= _LONGEST_LINE
    return [text] if is_short else textwrap.wrap(text, _LONGEST_LINE // 4, break_on_hyphens=False)


def train_tokenizer(texts: Iterable[str], size: int) -> bytes:
    """A model of at most `size` pieces, the 256 bytes and the special tokens among them."""
    model = io.BytesIO()
    texts = [line for text in texts for line in _lines(text)]
    # Characters take half of the free pieces at most. Rarer ones are spelled in bytes.
    characters = Counter("".join(texts))
    rare = dict.fromkeys(
        (ord(each) for each, _ in characters.most_common()[max(64, (size - 261) // 2) :]), " "
    )
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text.translate(rare) for text in texts),
            model_writer=model, model_type="bpe", vocab_size=size,
            hard_vocab_limit=False, byte_fallback=True, normalization_rule_name="identity",
            pad_id=PAD, bos_id=START, eos_id=END, unk_id=UNKNOWN, control_symbols=["<mask>"],
            num_threads=1, minloglevel=2,
        )  # fmt: skip
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Can't train a tokenizer of {size} pieces on the training captions. It needs some text, and "
            f"room for 261 fixed pieces and the common characters. SentencePiece says: {error}"
        ) from None
    return model.getvalue()


class Tokenizer:
    """`spellings[id]` is the UTF-8 text of a piece. A piece that starts a word has a leading space."""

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
        """The pieces and END. A text that is too long loses pieces, and keeps its END."""
        return [*self._model.encode(text)[: None if max_length is None else max_length - 1], END]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text before the first END."""
        tokens = tokens[: tokens.index(END)] if END in tokens else tokens
        words = b"".join(self.spellings[token] for token in tokens).split()
        return b" ".join(words).decode(errors="replace")

    def caption(self, tokens: Sequence[int]) -> str:
        """Decoded, and without the spaces that `rules.plain` puts between Chinese characters."""
        return self.rules.join_characters(self.decode(tokens))
