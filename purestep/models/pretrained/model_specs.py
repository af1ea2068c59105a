"""Where a model comes from: the Hugging Face Hub, a folder, or random numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from purestep.models.published_weights import explain_loading_errors
from purestep.utils.errors import UserError, require, require_choice, require_int, some
from purestep.utils.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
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

    def adapter_folder(self) -> Path | None:
        """Returns the folder of the LoRA adapter that a run starts from, if there is one."""
        return None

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
    """A Hugging Face image-text-to-text or causal language model, by name or folder.

    `name` may also be the folder of a LoRA adapter, which the run then trains on. Its model is the one that
    it names, or else `base`.
    `revision` is a branch, a tag or a commit. A run records the commit that it has found.
    `dtype` is that of the weights in memory. "bf16" halves it, and is for frozen weights only.
    """

    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: str | None = None
    dtype: str = "fp32"
    base: str | None = field(default=None, repr=False)  # A run knows its source by the `repr`.

    def __post_init__(self) -> None:
        require_choice("Pretrained.dtype", self.dtype, DTYPES)

    def settings(self) -> str:
        return f"Pretrained.dtype={self.dtype!r}"

    def adapter_folder(self) -> Path | None:
        folder = Path(self.name).expanduser()
        return folder if (folder / ADAPTER_CONFIG).exists() else None

    def origin(self) -> Origin:
        from transformers.utils import cached_file

        name, revision = self.name, self.revision
        if adapter := self.adapter_folder():
            fields = read_adapter_config(adapter)
            name = self.base or fields.get("base_model_name_or_path") or ""
            require(name, f"{adapter} doesn't name its base model. Bind Pretrained.base to it.")
            if not self.base:
                revision = revision or fields.get("revision")
                name = str(adapter / name) if (adapter / name).is_dir() else name
        else:
            require(
                not self.base, f"Pretrained.base is for an adapter, and {self.name} isn't the folder of one."
            )
        if (folder := Path(name).expanduser()).is_dir():
            return Origin(str(folder.resolve()))
        try:
            with explain_loading_errors(name):
                return Origin(name, Path(cached_file(name, "config.json", revision=revision)).parent.name)
        except UserError as error:
            advice = f"\nIt is the base of the adapter {adapter}. If it lies elsewhere, bind Pretrained.base."
            raise UserError(f"{error}{advice if adapter else ''}") from error

    def describe(self, texts: Callable[[], Iterable[str]]) -> tuple[Any, Any, Origin]:
        from transformers import AutoConfig

        origin, adapter = self.origin(), self.adapter_folder()
        options = {"revision": origin.revision, "trust_remote_code": False}
        with explain_loading_errors(str(origin.location)):
            config = AutoConfig.from_pretrained(origin.location, **options)
        _require_trainable(self.name, config)
        with explain_loading_errors(self.name):
            processor = processor_class(config).from_pretrained(origin.location, **options)
            if adapter and any((adapter / name).exists() for name in _files_of(processor)):
                # The adapter was trained with this one, whose template or image size may differ.
                processor = type(processor).from_pretrained(adapter)
        return config, processor, origin

    def load(self, config: Any, origin: Origin, dtype: torch.dtype) -> Any:
        with explain_loading_errors(str(origin.location)), no_progress_bars():
            model, report = auto_class(config).from_pretrained(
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
        return auto_class(config).from_config(config, dtype=dtype)


def auto_class(config: Any) -> Any:
    """Returns the class of transformers that builds a model of this config with its output layer."""
    import transformers

    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def processor_class(config: Any) -> Any:
    """Returns the class that loads a model's processor, which for a model of text alone is its tokenizer.

    For the language model of a vision-language family, `AutoProcessor` would look for an image processor.
    """
    import transformers

    is_text_alone = auto_class(config) is transformers.AutoModelForCausalLM and not config.sub_configs
    return transformers.AutoTokenizer if is_text_alone else transformers.AutoProcessor


def _require_trainable(name: str, config: Any) -> None:
    import transformers

    require(
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        f"{name} has the type {config.model_type!r}, which is neither a causal language model nor an "
        "image-text-to-text model.",
    )
    require(
        not getattr(config, "quantization_config", None),
        f"{name} is quantized, which isn't supported. Use the model that it was made from.",
    )
    require(
        not getattr(config.get_text_config(), "output_router_logits", False),
        f"{name} adds a loss for its routers, which purestep doesn't. To tune it without that loss, set "
        "output_router_logits to false in its config.json.",
    )


def _files_of(processor: Any) -> tuple[str, ...]:
    """Returns the names of the files by which a folder is known to hold a processor of this kind."""
    if hasattr(processor, "tokenizer"):
        return "processor_config.json", "preprocessor_config.json"
    return ("tokenizer_config.json",)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    fields = read_json(folder / ADAPTER_CONFIG)
    kind = fields.get("peft_type") if isinstance(fields, dict) else None
    require(kind == "LORA", f"{folder} holds an adapter of the type {kind!r}, and only LoRA is supported.")
    return fields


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
