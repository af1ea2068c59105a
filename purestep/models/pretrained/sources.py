"""Where a model comes from: the Hugging Face Hub, a folder, or random numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from purestep.base.errors import require, require_choice, require_int, some
from purestep.models.backbones import fetching
from purestep.models.pretrained.families import require_supported

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else ' ' + part.text }}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


class Origin(NamedTuple):
    """`location` is a name on the Hub, with its commit as `revision`, an absolute path, or None."""

    location: str | None = None
    revision: str | None = None


class Source(ABC):
    dtype = "fp32"

    def origin(self) -> Origin:
        return Origin()

    def settings(self) -> str:
        """What a run's stages, forks and exports must have in common. A digest guards the rest."""
        return repr(self)

    @abstractmethod
    def describe(self, texts: Callable[[], Iterable[str]]) -> tuple[Any, Any, Origin]:
        """The model's config and its processor. `texts` gives the training data's."""

    @abstractmethod
    def load(self, config: Any, origin: Origin, dtype: torch.dtype) -> Any:
        """The model with its first weights."""


@dataclass(frozen=True)
class Pretrained(Source):
    """A Hugging Face image-text-to-text model, by name or folder.

    `revision` is a branch, a tag or a commit. A run records the commit that it has found.
    `dtype` is that of the weights in memory. "bf16" halves it, and is for frozen weights only.
    """

    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: str | None = None
    dtype: str = "fp32"

    def __post_init__(self) -> None:
        require_choice("Pretrained.dtype", self.dtype, DTYPES)

    def settings(self) -> str:
        return f"Pretrained.dtype={self.dtype!r}"

    def origin(self) -> Origin:
        from transformers.utils import cached_file

        folder = Path(self.name).expanduser()
        if folder.is_dir():
            require(
                not (folder / "adapter_config.json").exists(),
                f"{folder} holds an adapter. Give Pretrained.name its base model, or a merged export.",
            )
            return Origin(str(folder.resolve()))
        with fetching(self.name):
            return Origin(
                self.name, Path(cached_file(self.name, "config.json", revision=self.revision)).parent.name
            )

    def describe(self, texts: Callable[[], Iterable[str]]) -> tuple[Any, Any, Origin]:
        from transformers import AutoConfig, AutoProcessor

        origin = self.origin()
        options = {"revision": origin.revision, "trust_remote_code": False}
        with fetching(self.name):
            config = AutoConfig.from_pretrained(origin.location, **options)
        require_supported(self.name, config)
        with fetching(self.name):
            return config, AutoProcessor.from_pretrained(origin.location, **options), origin

    def load(self, config: Any, origin: Origin, dtype: torch.dtype) -> Any:
        from transformers import AutoModelForImageTextToText

        with fetching(str(origin.location)), no_progress_bars():
            model, report = AutoModelForImageTextToText.from_pretrained(
                origin.location, revision=origin.revision, dtype=dtype, output_loading_info=True
            )
        # transformers would only warn, and draw them at random.
        missing = sorted(report["missing_keys"])
        require(not missing, f"{origin.location} lacks the weights {some(missing)}.")
        return model


@dataclass(frozen=True)
class RandomVlm(Source):
    """A tiny model like SmolVLM with random weights, and with a tokenizer that is trained on the data.

    `width` and `layers` are those of both its vision tower and its language model.
    """

    width: int = 64
    layers: int = 2
    image_size: int = 48
    vocabulary_size: int = 400

    def __post_init__(self) -> None:
        require_int("RandomVlm.layers", self.layers)
        require_int("RandomVlm.vocabulary_size", self.vocabulary_size, minimum=300)
        for name in ("width", "image_size"):
            value = getattr(self, name)
            require(value > 0 and value % 16 == 0, f"RandomVlm.{name} must be a multiple of 16, not {value}.")

    def describe(self, texts: Callable[[], Iterable[str]]) -> tuple[Any, Any, Origin]:
        from transformers import Idefics3Config, Idefics3ImageProcessor, Idefics3Processor

        specials = ["<pad>", "<end>", "<image>", "<fake_token_around_image>", "<global-img>"]
        tokenizer = train_byte_pairs(texts(), self.vocabulary_size, specials)
        edge = {"longest_edge": self.image_size}
        images = Idefics3ImageProcessor(
            size=edge,
            max_image_size=edge,
            do_image_splitting=False,
            image_mean=[0.2] * 3,
            image_std=[0.2] * 3,
        )  # These statistics are about those of the built-in scenes.
        # With transformers' 0.02, so narrow a model is slow to begin to use the image.
        spread = {"initializer_range": 0.08}
        processor = Idefics3Processor(images, tokenizer, (self.image_size // 16) ** 2, _TEMPLATE)
        sizes = spread | {
            "hidden_size": self.width, "intermediate_size": 2 * self.width, "num_hidden_layers": self.layers,
            "num_attention_heads": 4,
        }  # fmt: skip
        text = {
            "model_type": "llama", "vocab_size": len(tokenizer), "num_key_value_heads": 2,
            "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1,
        }  # fmt: skip
        config = Idefics3Config(
            vision_config=sizes | {"image_size": self.image_size, "patch_size": 16},
            text_config=sizes | text,
            scale_factor=1, image_token_id=2, pad_token_id=0, **spread,
        )  # fmt: skip
        return config, processor, Origin()

    def load(self, config: Any, origin: Origin, dtype: torch.dtype) -> Any:
        from transformers import AutoModelForImageTextToText

        return AutoModelForImageTextToText.from_config(config, dtype=dtype)


def train_byte_pairs(texts: Iterable[str], size: int, specials: list[str]) -> Any:
    """A byte-level BPE tokenizer. The first two `specials` are its padding and its end token."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator((f" {text}" for text in texts), size, 1, False, specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, pad_token=specials[0], eos_token=specials[1]
    )


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """transformers draws one for each load and save, also where standard error is a file."""
    from transformers.utils import logging

    before = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)
