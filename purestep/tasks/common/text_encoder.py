"""How a task reads text: with a Hugging Face encoder and its tokenizer, or with a new BERT."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch

from purestep.core.keys import key, seeded
from purestep.data.text.tokenizer import train_tokenizer
from purestep.data.text.vocabulary import SPECIAL_ROLES, Vocabulary
from purestep.models.published_weights import explain_loading_errors, load_published, mark_as_encoder_
from purestep.tasks.common.feature_cache import serialize_weights
from purestep.tasks.common.text_limits import Lengths, TextLimit, find_limit
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, require_int
from purestep.utils.words import TextRules, text_rules

_WORD_TABLES = "*word_embeddings.* *tok_embeddings.* word_bias"
_NEW_POSITIONS = 512  # the fewest that a new BERT has
_AFTER_THE_TEXT = 2  # VL-BERT gives its regions and its end the next two positions.


def vocabulary_rules(setup: Setup, asset_name: str) -> TextRules:
    """Returns the rules for the text that goes into the vocabulary `asset_name`, or comes out of it."""
    return setup.memoize(("text_rules", asset_name), lambda: text_rules(setup.assets.text_rules(asset_name)))


@dataclass(frozen=True)
class Text:
    """The text encoder and its tokenizer: a Hugging Face model, or a new BERT.

    Attributes:
        name: a Hugging Face model or folder. Without a name the encoder is a new BERT of the sizes below,
            with a tokenizer that the run trains.
        pretrained: whether a named model starts from its published weights.
        max_length: cuts each text to so many tokens, the special ones among them. Unset, texts stay whole.
        dropout: replaces all of the model's own dropout probabilities, if it is set.
        layers: a new BERT's number of layers.
        width: a new BERT's hidden size.
        heads: a new BERT's number of attention heads, which must divide `width`.
        mlp_width: the width inside a new BERT's feed-forward layers, by default 4 · `width`.
        init_std: the standard deviation of a new BERT's first weights.
        vocabulary_size: the most tokens that a new BERT's tokenizer learns.

    Example:
        >>> from purestep.tasks.catalogue import Text
        >>> published = Text("bert-base-uncased", max_length=64)
        >>> small_and_new = Text(layers=2, width=128, heads=4)
    """

    name: str | None = None
    pretrained: bool = True
    max_length: int | None = None
    dropout: float | None = None
    layers: int = 12
    width: int = 768
    heads: int = 12
    mlp_width: int | None = None
    init_std: float = 0.02
    vocabulary_size: int = 10_000

    def __post_init__(self) -> None:
        if self.max_length is not None:
            require_int("Text.max_length", self.max_length, minimum=6)
        for name in ("layers", "width", "heads", "vocabulary_size"):
            require_int(f"Text.{name}", getattr(self, name))
        require(
            self.width % self.heads == 0, f"Text.heads ({self.heads}) must divide its width ({self.width})."
        )

    def vocabulary(self, setup: Setup, training_texts: Callable[[], Iterable[str]]) -> Vocabulary:
        """Returns the run's tokenizer. Only one without a `name` is trained, on the `training_texts()`."""
        stored = self.tokenizer_asset(setup, training_texts)
        read = Vocabulary.from_hugging_face if self.name else Vocabulary.from_sentencepiece
        return setup.memoize(
            "text_tokenizer", lambda: read(stored, vocabulary_rules(setup, "text_tokenizer"))
        )

    def tokenizer_asset(self, setup: Setup, training_texts: Callable[[], Iterable[str]]) -> bytes:
        """Returns the tokenizer as the run keeps it. One without a `name` learns the `training_texts()`."""

        def build() -> bytes:
            if self.name:
                return _download_tokenizer(self.name)
            texts = map(vocabulary_rules(setup, "text_tokenizer").plain_words, training_texts())
            return train_tokenizer(texts, self.vocabulary_size)

        settings = f"Text.name={self.name!r}" if self.name else f"vocabulary_size={self.vocabulary_size}"
        return setup.assets.get("text_tokenizer", build, _WORD_TABLES, settings, is_vocabulary=True)

    def text_limit(
        self, setup: Setup, measure: Callable[[], Iterable[Lengths]], has_regions: bool = False
    ) -> TextLimit:
        """Returns how long the encoder's texts may be.

        Args:
            setup: what the driver gives the task.
            measure: returns the texts' lengths in all splits.
            has_regions: whether VL-BERT needs two positions after each text.
        """
        if self.name:
            positions = self.published_positions(setup)
            if positions and has_regions:
                positions -= _AFTER_THE_TEXT
            return find_limit(setup, "Text.max_length", self.max_length, measure, positions)
        limit = find_limit(setup, "Text.max_length", self.max_length, measure)
        if limit.cuts:
            return limit
        return replace(limit, most=count_new_positions(limit.longest) - _AFTER_THE_TEXT)

    def published_positions(self, setup: Setup) -> int | None:
        """Returns how many tokens the encoder with this `name` takes, if it has a limit."""
        return setup.memoize((self.name, "positions"), lambda: count_positions(self._published_config(setup)))

    def build_network(
        self, setup: Setup, vocabulary: Vocabulary, kind: str = "AutoModel", longest: int = 0
    ) -> Any:
        """Returns a model of `transformers` with its first weights, in training mode.

        Args:
            setup: what the driver gives the task.
            vocabulary: the run's tokenizer.
            kind: the name of the class in `transformers`.
            longest: the tokens of the longest text. A new BERT gets enough positions for `max_length` or, if
                that is unset, for so many.
        """
        import transformers

        config = self._make_config(setup, vocabulary, self.max_length or longest)
        positions = getattr(config, "max_position_embeddings", None)
        require(
            not (positions and self.max_length and self.max_length > positions),
            f"Text.max_length is past the {positions} positions of {self.name}.",
        )
        if self.dropout is not None:
            dropout_names = [name for name in config.to_dict() if name.endswith(("dropout", "dropout_prob"))]
            config.update(dict.fromkeys(dropout_names, self.dropout))
        # On a CPU, the backward pass of fused attention with dropout fails under autocast and torch.func.
        needs_eager = setup.device.type == "cpu" and setup.stage.precision != "fp32"
        options = {"attn_implementation": "eager"} if needs_eager else {}
        with explain_loading_errors(self.name or "BERT"):
            network = getattr(transformers, kind).from_config(config, dtype=torch.float32, **options)
        if setup.stage.pad_to_multiple and network.config._attn_implementation == "sdpa":
            network.set_attn_implementation(_register_always_masked_attention())
        if self.name and self.pretrained and setup.new_weights:
            network.load_state_dict(safetensors.torch.load(self.first_weights(setup, kind)))
        mark_as_encoder_(network.base_model, is_pretrained=bool(self.name and self.pretrained))
        return network.train()

    def first_weights(self, setup: Setup, kind: str = "AutoModel") -> bytes:
        """Returns the published weights of the class `kind` as safetensors, which the run keeps."""

        def download() -> bytes:
            import transformers

            remedy = (
                "To start without them, bind Text.pretrained=False. Stage.start_from can then load its file, "
                "with Weights.rename or Weights.exclude."
            )
            with seeded(key(setup.seed)):
                return serialize_weights(load_published(getattr(transformers, kind), str(self.name), remedy))

        return setup.assets.get(f"text_{kind}.safetensors", download, _WORD_TABLES)

    def _make_config(self, setup: Setup, vocabulary: Vocabulary, longest: int) -> Any:
        from transformers import BertConfig

        if self.name is None:
            return BertConfig(
                vocab_size=vocabulary.size, hidden_size=self.width, num_hidden_layers=self.layers,
                num_attention_heads=self.heads, intermediate_size=self.mlp_width or 4 * self.width,
                max_position_embeddings=count_new_positions(longest), initializer_range=self.init_std,
                pad_token_id=vocabulary.pad,
            )  # fmt: skip
        return self._published_config(setup)

    def _published_config(self, setup: Setup) -> Any:
        from transformers import AutoConfig

        def download() -> bytes:
            with explain_loading_errors(str(self.name)):
                return AutoConfig.from_pretrained(self.name).to_json_string(use_diff=False).encode()

        return AutoConfig.for_model(
            **json.loads(setup.assets.get("text_config.json", download, _WORD_TABLES))
        )


def count_new_positions(longest: int) -> int:
    """Returns the number of positions of a new BERT whose texts have up to `longest` tokens."""
    return max(_NEW_POSITIONS, longest + _AFTER_THE_TEXT)


def count_positions(config: Any) -> int | None:
    """Returns how many tokens an encoder with this `config` takes, if it has a limit."""
    from transformers import AutoModel

    with torch.device("meta"), seeded(key(0)):
        embeddings = getattr(AutoModel.from_config(config), "embeddings", None)
    positions = getattr(config, "max_position_embeddings", None)
    # RoBERTa and its kin start to count after the row that they keep for padding.
    padding_row = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if positions and padding_row is not None:
        return positions - padding_row - 1
    return positions


def _register_always_masked_attention() -> str:
    """Registers fused attention that applies its mask in any case, and returns its name.

    transformers makes the host wait to learn whether a batch has padding, and takes another kernel if not.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    name = "sdpa_always_masked"
    usual_mask = AttentionMaskInterface()["sdpa"]

    def make_mask(**arguments: Any) -> Any:
        return usual_mask(**arguments | {"allow_is_bidirectional_skip": False})

    AttentionInterface.register(name, AttentionInterface()["sdpa"])
    AttentionMaskInterface.register(name, make_mask)
    return name


def _download_tokenizer(name: str) -> bytes:
    """Returns a published tokenizer with the ids of its special tokens, as JSON."""
    from transformers import AutoTokenizer

    with explain_loading_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(name)
    special_ids = {role: getattr(tokenizer, f"{role}_token_id") for role in SPECIAL_ROLES}
    require(
        None not in special_ids.values() and hasattr(tokenizer, "backend_tokenizer"),
        f"{name} is not an encoder like BERT: its tokenizer needs tokens for {', '.join(SPECIAL_ROLES)}.",
    )
    separators = tokenizer("a", "a")["input_ids"].count(special_ids["sep"]) - 1
    return json.dumps(
        {"tokenizer": tokenizer.backend_tokenizer.to_str(), "separators": separators, **special_ids}
    ).encode()
