"""Tries a tiny random model of each type that can be built, and prints the table of docs/reference/models.md.

    python -m scripts.survey_models [TYPE...]

Each goes through the checks of `tests/families.py`. The vision-language models are those that the tests
describe. A language model is its type's default config, made small, which doesn't give every type a model
that transformers can run.
"""

import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from purestep.models.pretrained.model_specs import find_model_class
from tests import tiny_vlms
from tests.families import check_family

_MOST_PARAMETERS = 30_000_000


def build_small(family: str, folder: Path) -> bool:
    """Writes the model, and returns whether it is small and generates in transformers itself."""
    try:
        if family not in tiny_vlms.VISION_FAMILIES:
            config, _ = tiny_vlms.language_model(transformers, family)
            with torch.device("meta"):
                if find_model_class(config).from_config(config).num_parameters() > _MOST_PARAMETERS:
                    return False
            model = find_model_class(config).from_pretrained(tiny_vlms.write(folder, family))
            model.generate(torch.arange(3, 12)[None], max_new_tokens=2)
        else:
            tiny_vlms.write(folder, family)
    except Exception:
        return False
    return True


def main() -> None:
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()
    families = sys.argv[1:] or [*tiny_vlms.VISION_FAMILIES, *sorted(text_only)]
    by_paths, failures, unbuilt = defaultdict(list), {}, []
    for family in families:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["PURESTEP_CACHE"] = f"{folder}/cache"
            if not build_small(family, Path(folder, "model")):
                unbuilt.append(family)
                continue
            try:
                by_paths[tuple(check_family(Path(folder, "model"), Path(folder)))].append(family)
            except Exception as error:
                failures[family] = " ".join(f"{type(error).__name__}: {error}".split())[-300:]
        print(family, failures.get(family, "ok"), file=sys.stderr, flush=True)

    print("| Fast paths | Count | Types |\n|---|---|---|")
    for paths, members in sorted(by_paths.items(), key=lambda pair: -len(pair[0])):
        print(f"| {_as_code(paths) or 'None'} | {len(members)} | {_as_code(members)} |")
    for family, cause in failures.items():
        print(f"Failed: {family}: {cause}")
    print(f"Not tried, for lack of a small config: {len(unbuilt)} of {len(families)}: {', '.join(unbuilt)}")


def _as_code(names: tuple[str, ...] | list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    main()
