"""The model that a run starts from. The run keeps its config and processor, and a digest of its weights."""

import copy
import io
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purestep.core.adapters import is_lora, without_lora
from purestep.core.keys import key, seeded
from purestep.core.trees import Params, tree_digest
from purestep.models.pretrained.model_specs import (
    DTYPES,
    Origin,
    Source,
    auto_class,
    processor_class,
    read_adapter_config,
)
from purestep.tasks.interface import Setup
from purestep.utils.errors import did_you_mean, require, some

_RECORD = "origin.json"


@dataclass(frozen=True)
class BaseModel:
    """`files` is a zip of what `save_pretrained` writes, apart from the weights.

    `adapter` is the config of the LoRA adapter that the run starts from, if there is one.
    """

    source: Source
    seed: int
    files: bytes
    config: Any
    generation_config: Any
    origin: Origin
    digest: str
    adapter: dict[str, Any] | None

    @staticmethod
    def of(source: Source, setup: Setup, texts: Callable[[], Iterable[str]]) -> "BaseModel":
        from transformers import AutoConfig, GenerationConfig, __version__

        require(
            tuple(map(int, __version__.split(".")[:2])) >= (5, 17),
            f"Fine-tuning a pretrained model needs transformers 5.17 or later, and this is {__version__}.",
        )
        files = setup.assets.get(
            "base_model.zip", lambda: _described(source, setup.seed, texts), "*", source.settings()
        )
        with unzipped(files) as folder:
            record = json.loads((folder / _RECORD).read_bytes())
            configs = AutoConfig.from_pretrained(folder), GenerationConfig.from_pretrained(folder)
        # Under another name, such as that of a folder which has moved, the digest must still match.
        origin = Origin(*record["origin"]) if record["source"] == repr(source) else source.origin()
        return BaseModel(
            source, record["seed"], files, *configs, origin, record["digest"], record.get("adapter")
        )

    def identity(self) -> tuple[str, list[tuple[str, int]]]:
        """Equal for equal models, wherever they are from."""
        entries = zipfile.ZipFile(io.BytesIO(self.files)).infolist()
        return self.digest, [(each.filename, each.CRC) for each in entries if each.filename != _RECORD]

    def processor(self, image_options: Mapping[str, Any]) -> Any:
        from transformers import AutoImageProcessor

        with unzipped(self.files) as folder:
            processor = processor_class(self.config).from_pretrained(folder)
            if image_options:
                require(
                    hasattr(processor, "image_processor"), "Vlm.image_options: this model takes no images."
                )
                known = processor.image_processor.valid_kwargs.__annotations__
                for name in image_options:  # transformers would pass over it.
                    hint = did_you_mean(name, known)
                    require(
                        name in known, f"Vlm.image_options: this model's processor has no {name!r}.{hint}"
                    )
                processor.image_processor = AutoImageProcessor.from_pretrained(folder, **image_options)
        return processor

    def build(self, weights: Params | None = None) -> Any:
        """The module, on the CPU. It empties `weights`, and without any its parameters are uninitialised."""
        from transformers.initialization import no_init_weights

        with no_init_weights():
            model = auto_class(self.config).from_config(
                copy.deepcopy(self.config), dtype=DTYPES[self.source.dtype]
            )
        model.tie_weights()
        model.generation_config = copy.deepcopy(self.generation_config)
        if weights is not None:
            params = stored_tensors(model)
            odd = sorted(params.keys() ^ weights.keys())
            require(not odd, f"The weights don't fit the model's config: only one of them has {some(odd)}.")
            for name, param in params.items():
                # Kernels depend on alignment, which a mapped file's tensors lack.
                param.data = weights.pop(name).to("cpu", param.dtype, copy=True)
        return model.eval()

    def weights(self, setup: Setup) -> Params:
        """From a run's folder if they are there, so that it needs no download, else from their origin."""
        for stored in map(self.own_part, setup.first_weights()):
            if stored and tree_digest(stored) == self.digest:
                return stored
            stored.clear()  # It frees their memory.
        weights = weights_of(_loaded(self.source, self.config, self.origin, self.seed))
        require(
            not self.origin.location or tree_digest(weights) == self.digest,
            f"{self.origin.location} doesn't hold the weights that this model was trained from, whose "
            f"digest is {self.digest[:16]}. Bind Pretrained.name, and perhaps its revision, to those.",
        )
        return weights

    def own_part(self, weights: Params) -> Params:
        """Returns a state's weights without an adapter's, under the names that transformers has."""
        names = stored_tensors(self.build()).keys() if weights else ()
        return {without_lora(n): x for n, x in weights.items() if not is_lora(n) and without_lora(n) in names}


def stored_tensors(model: Any) -> Params:
    """Returns the parameters, and the buffers that a checkpoint of transformers holds."""
    saved = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: x for name, x in model.named_buffers() if name in saved}


def weights_of(model: Any) -> Params:
    return {name: tensor.detach() for name, tensor in stored_tensors(model).items()}


def _loaded(source: Source, config: Any, origin: Origin, seed: int) -> Any:
    with seeded(key(seed)):
        return source.load(copy.deepcopy(config), origin, DTYPES[source.dtype])


def _described(source: Source, seed: int, texts: Callable[[], Iterable[str]]) -> bytes:
    config, processor, origin = source.describe(texts)
    model = _loaded(source, config, origin, seed)
    record = {
        "source": repr(source),
        "origin": origin,
        "seed": seed,
        "digest": tree_digest(weights_of(model)),
    }
    if adapter := source.adapter_folder():
        record["adapter"] = read_adapter_config(adapter) | {"base_model_name_or_path": None}
    with tempfile.TemporaryDirectory() as folder:
        for part in (model.config, processor):
            part.save_pretrained(folder)
        # Its own save_pretrained refuses the sampling settings of many published models.
        generation_config_of(model).to_json_file(Path(folder, "generation_config.json"))
        Path(folder, _RECORD).write_text(json.dumps(record))
        return zip_folder(Path(folder), [path for path in Path(folder).rglob("*") if path.is_file()])


def generation_config_of(model: Any) -> Any:
    from transformers import GenerationConfig

    return getattr(model, "generation_config", None) or GenerationConfig.from_model_config(model.config)


def zip_folder(folder: Path, files: Iterable[Path]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for file in sorted(files):
            # A ZipInfo has a fixed date, so that equal models give equal bytes.
            entry = zipfile.ZipInfo(file.relative_to(folder).as_posix())
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


@contextmanager
def unzipped(files: bytes) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(files)).extractall(folder)
        yield Path(folder)
