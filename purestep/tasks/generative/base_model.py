"""The model that a run starts from. The run keeps its config and processor, and a digest of its weights."""

import copy
import io
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from purestep.core.adapters import is_lora, name_without_lora
from purestep.core.digests import tree_digest
from purestep.core.keys import key, seeded
from purestep.core.lazy_tensors import materialize
from purestep.core.trees import Params
from purestep.models.pretrained.lazy_models import assign_lazily_, put_parameters_on_meta
from purestep.models.pretrained.model_specs import (
    DTYPES,
    ModelSpec,
    Origin,
    find_model_class,
    find_processor_class,
    read_adapter_config,
)
from purestep.tasks.interface import Setup
from purestep.utils.errors import UserError, did_you_mean, join_some, require

_ORIGIN_FILE = "origin.json"


@dataclass(frozen=True)
class BaseModel:
    """What a run knows of the model that it starts from. `open_base_model` makes one.

    Attributes:
        spec: the user's choice of model.
        seed: that of the weights, if they are random.
        files: a zip of what `save_pretrained` writes, apart from the weights.
        config: the model's config in transformers.
        generation_config: its published settings for decoding.
        origin: where its weights lie.
        digest: that of its weights.
        adapter: the config of the LoRA adapter that the run starts from, if there is one.
    """

    spec: ModelSpec
    seed: int
    files: bytes
    config: Any
    generation_config: Any
    origin: Origin
    digest: str
    adapter: dict[str, Any] | None

    def identity(self) -> tuple[str, list[tuple[str, int]]]:
        """Returns a value that is equal for equal models, wherever they are from."""
        entries = zipfile.ZipFile(io.BytesIO(self.files)).infolist()
        checksums = [(entry.filename, entry.CRC) for entry in entries if entry.filename != _ORIGIN_FILE]
        return self.digest, checksums

    def load_processor(self, image_options: Mapping[str, Any]) -> Any:
        """Returns a new processor, or for a model of text alone its tokenizer, with these `image_options`."""
        from transformers import AutoImageProcessor

        with unzip_temporarily(self.files) as folder:
            processor = find_processor_class(self.config).from_pretrained(folder)
            if image_options:
                require(
                    hasattr(processor, "image_processor"), "Vlm.image_options: this model takes no images."
                )
                known = processor.image_processor.valid_kwargs.__annotations__
                for name in image_options:  # transformers would pass over an unknown one.
                    hint = did_you_mean(name, known)
                    require(
                        name in known, f"Vlm.image_options: this model's processor has no {name!r}.{hint}"
                    )
                processor.image_processor = AutoImageProcessor.from_pretrained(folder, **image_options)
        return processor

    def build(self, weights: Params | None = None, is_lazy: bool = False) -> Any:
        """Returns the module, on the CPU and in eval mode.

        Args:
            weights: its tensors. The dictionary is emptied, to free their memory. With None, the module's
                parameters are uninitialised.
            is_lazy: whether the module's matrices hold no memory, and read those tensors when they are used.
        """
        model = build_without_weights(self.config, DTYPES[self.spec.dtype], is_on_meta=is_lazy)
        model.generation_config = copy.deepcopy(self.generation_config)
        params = get_checkpoint_tensors(model)
        if weights is not None:
            unmatched = sorted(params.keys() ^ weights.keys())
            require(
                not unmatched,
                f"The weights don't fit the model's config: only one of them has {join_some(unmatched)}.",
            )
        if is_lazy:
            assign_lazily_(model, weights or {})
        elif weights is not None:
            for name, param in params.items():
                # Kernels depend on alignment, which a mapped file's tensors lack.
                param.data = materialize(weights.pop(name)).to("cpu", param.dtype, copy=True)
        return model.eval()

    def load_weights(self, setup: Setup) -> Params:
        """Returns the model's untuned weights, which are lazy if the `setup` asks for that.

        They come from the folder of the `setup`'s run if that has them, which needs no download. Otherwise
        they come from their origin, and must have the recorded digest.
        """
        if setup.lazy_weights:  # The run's copy would take each process a pass over a whole checkpoint.
            with suppress(UserError):
                return self._load_from_origin(is_lazy=True)
        for stored in map(self.select_base_weights, setup.first_weights()):
            if stored and tree_digest(stored) == self.digest:
                return stored
            stored.clear()  # It frees their memory.
        return self._load_from_origin(setup.lazy_weights)

    def _load_from_origin(self, is_lazy: bool) -> Params:
        weights = get_checkpoint_weights(_load_model(self.spec, self.config, self.origin, self.seed, is_lazy))
        require(
            not self.origin.location or tree_digest(weights) == self.digest,
            f"{self.origin.location} doesn't hold the weights that this model was trained from, whose "
            f"digest is {self.digest[:16]}. Bind Pretrained.name, and perhaps its revision, to those.",
        )
        return weights

    def select_base_weights(self, weights: Params) -> Params:
        """Returns a state's `weights` without an adapter's, under the names that transformers has."""
        if not weights:
            return {}
        base_names = get_checkpoint_tensors(self.build(is_lazy=True)).keys()
        return {
            name_without_lora(name): tensor
            for name, tensor in weights.items()
            if not is_lora(name) and name_without_lora(name) in base_names
        }


def open_base_model(spec: ModelSpec, setup: Setup, texts: Callable[[], Iterable[str]]) -> BaseModel:
    """Returns the run's base model from its asset, which the run's first launch makes.

    Args:
        spec: the user's choice of model.
        setup: gives the run's assets and its seed.
        texts: gives the training data's texts, in case a tokenizer must be trained on them.
    """
    from transformers import AutoConfig, GenerationConfig, __version__

    require(
        tuple(map(int, __version__.split(".")[:2])) >= (5, 17),
        f"Fine-tuning a pretrained model needs transformers 5.17 or later, and this is {__version__}.",
    )
    files = setup.assets.get(
        "base_model.zip",
        lambda: _make_asset(spec, setup.seed, texts, setup.lazy_weights),
        "*",
        spec.describe_settings(),
    )
    with unzip_temporarily(files) as folder:
        record = json.loads((folder / _ORIGIN_FILE).read_bytes())
        config = AutoConfig.from_pretrained(folder)
        generation_config = GenerationConfig.from_pretrained(folder)
    # Under another name, such as that of a folder which has moved, the digest must still match.
    origin = Origin(*record["origin"]) if record["source"] == repr(spec) else spec.find_origin()
    return BaseModel(
        spec,
        record["seed"],
        files,
        config,
        generation_config,
        origin,
        record["digest"],
        record.get("adapter"),
    )


def get_checkpoint_tensors(model: Any) -> Params:
    """Returns the `model`'s parameters, and those of its buffers that a checkpoint of transformers holds."""
    saved = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: x for name, x in model.named_buffers() if name in saved}


def get_checkpoint_weights(model: Any) -> Params:
    """Returns `get_checkpoint_tensors` of the `model`, detached from it."""
    return {name: tensor.detach() for name, tensor in get_checkpoint_tensors(model).items()}


def build_without_weights(config: Any, dtype: torch.dtype, is_on_meta: bool) -> Any:
    """Returns an uninitialised model of this `config` and `dtype`. With `is_on_meta` it takes no memory."""
    from transformers.initialization import no_init_weights

    with no_init_weights(), put_parameters_on_meta() if is_on_meta else nullcontext():
        model = find_model_class(config).from_config(copy.deepcopy(config), dtype=dtype)
    model.tie_weights()
    return model


def _load_model(spec: ModelSpec, config: Any, origin: Origin, seed: int, is_lazy: bool) -> Any:
    """Returns the model with its first weights. A lazy one casts each from its file when that is read."""
    dtype = DTYPES[spec.dtype]
    stored_dtype = spec.find_stored_dtype(origin) if is_lazy else None
    with seeded(key(seed)):
        if stored_dtype in (None, dtype):
            return spec.load(copy.deepcopy(config), origin, dtype)
        model = build_without_weights(config, dtype, is_on_meta=True)
        if dtype != torch.float32 and model._keep_in_fp32_modules_strict:  # Only loading knows their dtypes.
            return spec.load(copy.deepcopy(config), origin, dtype)
        mapped = spec.load(copy.deepcopy(config), origin, stored_dtype)
    assign_lazily_(model, get_checkpoint_weights(mapped))
    model.generation_config = getattr(mapped, "generation_config", None)
    return model


def _make_asset(spec: ModelSpec, seed: int, texts: Callable[[], Iterable[str]], is_lazy: bool) -> bytes:
    """Loads the model, and returns a zip of its config, its processor and a record of its weights."""
    from transformers import GenerationConfig

    config, processor, origin = spec.describe(texts)
    model = _load_model(spec, config, origin, seed, is_lazy)
    record = {
        "source": repr(spec),
        "origin": origin,
        "seed": seed,
        "digest": tree_digest(get_checkpoint_weights(model)),
    }
    adapter_folder = spec.find_adapter_folder()
    if adapter_folder:
        record["adapter"] = read_adapter_config(adapter_folder) | {"base_model_name_or_path": None}
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        processor.save_pretrained(folder)
        generation_config = getattr(model, "generation_config", None)
        if generation_config is None:
            generation_config = GenerationConfig.from_model_config(model.config)
        # Its save_pretrained refuses the sampling settings of many published models.
        generation_config.to_json_file(Path(folder, "generation_config.json"))
        Path(folder, _ORIGIN_FILE).write_text(json.dumps(record))
        return zip_folder(Path(folder), [path for path in Path(folder).rglob("*") if path.is_file()])


def zip_folder(folder: Path, files: Iterable[Path]) -> bytes:
    """Returns a zip of these `files` under their paths within the `folder`. Equal files give equal bytes."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for file in sorted(files):
            entry = zipfile.ZipInfo(file.relative_to(folder).as_posix())  # It has a fixed date.
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


@contextmanager
def unzip_temporarily(files: bytes) -> Iterator[Path]:
    """Yields a folder with the content of the zip `files`, and deletes it after the block."""
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(files)).extractall(folder)
        yield Path(folder)
