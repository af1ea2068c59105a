"""Says which model a run starts from: one from the Hugging Face Hub or a folder, or a random one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from purestep.models.published_weights import explain_loading_errors
from purestep.utils.errors import UserError, join_some, require, require_choice, require_int
from purestep.utils.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_STORED_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The tiny model that comes with purestep. scripts/make_scenes_vlm.py has trained it on generated scenes.
SCENES_VLM = "scenes-vlm"
SCENES_VLM_FOLDER = Path(__file__).parent / "scenes_vlm"
_RANDOM_VLM_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else ' ' + part.text }}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


class Origin(NamedTuple):
    """The exact place of a model's weights.

    Attributes:
        location: a name on the Hub, the path of a folder, or None for random or built-in weights.
        revision: the commit, for a name on the Hub.
    """

    location: str | None = None
    revision: str | None = None


class ModelSpec(ABC):
    """A choice of model, which can find and load that model. A run knows it by its `repr`.

    Attributes:
        dtype: that of the weights in memory, as a key of `DTYPES`.
    """

    dtype = "fp32"

    def find_origin(self) -> Origin:
        """Returns where the model's weights lie now."""
        return Origin()

    def find_adapter_folder(self) -> Path | None:
        """Returns the folder of the LoRA adapter that a run starts from, if there is one."""
        return None

    def read_config(self) -> Any:
        """Returns the model's config, or None if that depends on the data."""
        return None

    def find_stored_dtype(self, origin: Origin) -> torch.dtype | None:
        """Returns a dtype in which `load` only maps the files at the `origin` into memory, if any."""
        return None

    def describe_settings(self) -> str:
        """Returns what a run's stages, forks and exports must have in common. A digest guards the rest."""
        return repr(self)

    @abstractmethod
    def describe(self, texts: Callable[[], Iterable[str]]) -> tuple[Any, Any, Origin]:
        """Returns the model's config, its processor and its origin, without loading any weights.

        Args:
            texts: gives the training data's texts, in case a tokenizer must be trained on them.
        """

    @abstractmethod
    def load(self, config: Any, origin: Origin, dtype: torch.dtype) -> Any:
        """Returns the model with its first weights in `dtype`, for `describe`'s `config` and `origin`."""


@dataclass(frozen=True)
class Pretrained(ModelSpec):
    """A Hugging Face image-text-to-text or causal language model, by name or folder.

    Attributes:
        name: the model's name on the Hub, or its folder. It may also be the folder of a LoRA adapter, which
            the run then trains on. "scenes-vlm" is a tiny model for the built-in data, and needs no
            download.
        revision: a branch, a tag or a commit on the Hub. A run records the commit that it has found.
        dtype: that of the weights in memory. "bf16" halves the memory of "fp32", and is for frozen weights
            only.
        base: if `name` is an adapter, the model below it. None takes the one that the adapter names.

    Example:
        >>> from purestep.tasks.catalogue import Pretrained, Vlm
        >>> vlm = Vlm(Pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", dtype="bf16"))
    """

    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: str | None = None
    dtype: str = "fp32"
    base: str | None = field(default=None, repr=False)  # Runs store the `repr`, so it must not grow.

    def __post_init__(self) -> None:
        require_choice("Pretrained.dtype", self.dtype, DTYPES)

    def describe_settings(self) -> str:
        return f"Pretrained.dtype={self.dtype!r}"

    def find_adapter_folder(self) -> Path | None:
        folder = Path(self.name).expanduser()
        return folder if (folder / ADAPTER_CONFIG).exists() else None

    def find_origin(self) -> Origin:
        from transformers.utils import cached_file

        if self.name == SCENES_VLM:
            return Origin()  # With no path in it, a run or an export outlives this installation.
        adapter = self.find_adapter_folder()
        if adapter:
            name, revision = self._find_base_of_adapter(adapter)
        else:
            require(
                not self.base, f"Pretrained.base is for an adapter, and {self.name} isn't the folder of one."
            )
            name, revision = self.name, self.revision
        folder = Path(name).expanduser()
        if folder.is_dir():
            return Origin(str(folder.resolve()))
        try:
            with explain_loading_errors(name):
                # The Hub's cache keeps each commit's files in a folder of that name.
                return Origin(name, Path(cached_file(name, "config.json", revision=revision)).parent.name)
        except UserError as error:
            if not adapter:
                raise
            raise UserError(
                f"{error}\nIt is the base of the adapter {adapter}. If it lies elsewhere, "
                "bind Pretrained.base."
            ) from error

    def _find_base_of_adapter(self, adapter: Path) -> tuple[str, str | None]:
        """Returns the name or the folder of the model below an adapter, and its revision."""
        fields = read_adapter_config(adapter)
        if self.base:
            return self.base, self.revision
        name = fields.get("base_model_name_or_path", "")
        require(name, f"{adapter} doesn't name its base model. Bind Pretrained.base to it.")
        if (adapter / name).is_dir():
            name = str(adapter / name)
        return name, self.revision if self.revision else fields.get("revision")

    def read_config(self) -> Any:
        return self._read_config_at(self.find_origin())

    def _read_config_at(self, origin: Origin) -> Any:
        from transformers import AutoConfig

        location = origin.location or str(SCENES_VLM_FOLDER)
        with explain_loading_errors(location):
            config = AutoConfig.from_pretrained(location, revision=origin.revision, trust_remote_code=False)
        _require_trainable(self.name, config)
        return config

    def find_stored_dtype(self, origin: Origin) -> torch.dtype | None:
        from transformers.utils import cached_file

        def find(name: str) -> Path:
            return Path(cached_file(origin.location or SCENES_VLM_FOLDER, name, revision=origin.revision))

        names = {"model.safetensors"}
        with suppress(OSError):
            names = set(read_json(find("model.safetensors.index.json"))["weight_map"].values())
        dtypes = set()
        try:
            for name in names:
                with safetensors.safe_open(find(name), "pt") as file:
                    dtypes |= {file.get_slice(weight).get_dtype() for weight in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError):  # `load` says what is wrong, if anything is.
            return None
        floats = [dtype for name, dtype in _STORED_DTYPES.items() if name in dtypes]
        return floats[0] if len(floats) == 1 else None

    def describe(self, texts: Callable[[], Iterable[str]]) -> tuple[Any, Any, Origin]:
        origin = self.find_origin()
        adapter = self.find_adapter_folder()
        options = {"revision": origin.revision, "trust_remote_code": False}
        location = origin.location or str(SCENES_VLM_FOLDER)
        config = self._read_config_at(origin)
        with explain_loading_errors(self.name):
            processor = find_processor_class(config).from_pretrained(location, **options)
            if adapter and _holds_processor_like(adapter, processor):
                # The adapter was trained with this one, whose template or image size may differ.
                processor = type(processor).from_pretrained(adapter)
        return config, processor, origin

    def load(self, config: Any, origin: Origin, dtype: torch.dtype) -> Any:
        location = origin.location or str(SCENES_VLM_FOLDER)
        with explain_loading_errors(location), hide_progress_bars():
            model, report = find_model_class(config).from_pretrained(
                location, revision=origin.revision, dtype=dtype, output_loading_info=True
            )
        # transformers would only warn, and draw them at random.
        missing = sorted(report["missing_keys"])
        require(not missing, f"{location} lacks the weights {join_some(missing)}.")
        return model


@dataclass(frozen=True)
class RandomVlm(ModelSpec):
    """A tiny model like SmolVLM with random weights, and with a tokenizer that is trained on the data.

    Attributes:
        width: that of both its vision tower and its language model, a multiple of 16.
        layers: the number of layers in each of the two.
        image_size: the side of its images in pixels, a multiple of 16. Each patch of 16 x 16 is one token.
        vocabulary_size: the most tokens that its tokenizer may have. It is at least 300.

    Example:
        >>> from purestep.tasks.catalogue import RandomVlm, Vlm
        >>> vlm = Vlm(RandomVlm(width=32, layers=1))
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
            # These statistics are about those of the built-in scenes.
            image_mean=[0.2] * 3,
            image_std=[0.2] * 3,
        )
        processor = Idefics3Processor(images, tokenizer, (self.image_size // 16) ** 2, _RANDOM_VLM_TEMPLATE)
        init_std = 0.08  # With transformers' 0.02, so narrow a model is slow to begin to use the image.
        sizes = {
            "initializer_range": init_std,
            "hidden_size": self.width,
            "intermediate_size": 2 * self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 4,
        }
        text_settings = {
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "num_key_value_heads": 2,
            "pad_token_id": 0,
            "bos_token_id": None,
            "eos_token_id": 1,
        }
        config = Idefics3Config(
            vision_config=sizes | {"image_size": self.image_size, "patch_size": 16},
            text_config=sizes | text_settings,
            scale_factor=1,
            image_token_id=2,
            pad_token_id=0,
            initializer_range=init_std,
        )
        return config, processor, Origin()

    def load(self, config: Any, origin: Origin, dtype: torch.dtype) -> Any:
        return find_model_class(config).from_config(config, dtype=dtype)


def find_model_class(config: Any) -> Any:
    """Returns the class of transformers that builds a model of this `config` with its output layer."""
    import transformers

    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def find_processor_class(config: Any) -> Any:
    """Returns the class that loads the processor for this `config`: for a model of text alone, a tokenizer.

    For the language model of a vision-language family, `AutoProcessor` would look for an image processor.
    """
    import transformers

    is_text_alone = find_model_class(config) is transformers.AutoModelForCausalLM and not config.sub_configs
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


def _holds_processor_like(folder: Path, processor: Any) -> bool:
    """Returns whether the folder has the files of a processor of the same kind, or of a bare tokenizer."""
    if hasattr(processor, "tokenizer"):
        return (folder / "processor_config.json").exists() or (folder / "preprocessor_config.json").exists()
    return (folder / "tokenizer_config.json").exists()


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Returns the config of the peft adapter in the `folder`, and raises unless that is a LoRA adapter."""
    fields = read_json(folder / ADAPTER_CONFIG)
    kind = fields.get("peft_type") if isinstance(fields, dict) else None
    require(kind == "LORA", f"{folder} holds an adapter of the type {kind!r}, and only LoRA is supported.")
    return fields


def train_byte_pairs(texts: Iterable[str], size: int, specials: list[str]) -> Any:
    """Returns a new byte-level BPE tokenizer of transformers.

    Args:
        texts: what it is trained on.
        size: the most tokens that it may have.
        specials: its special tokens, of which the first pads and the second ends a text.
    """
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        (f" {text}" for text in texts), size, min_frequency=1, show_progress=False, special_tokens=specials
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, pad_token=specials[0], eos_token=specials[1]
    )


@contextmanager
def hide_progress_bars() -> Iterator[None]:
    """Hides, within the block, the bar that transformers draws for each load and save, even into a file."""
    from transformers.utils import logging

    before = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)
