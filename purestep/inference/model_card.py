"""The README.md of an export."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from purestep.config import config
from purestep.data.formats.entries import as_list
from purestep.inference.trained_model import Trained
from purestep.utils.markup import markdown_table, markdown_text

_FILES = {
    "model.safetensors": "The weights",
    "adapter_model.safetensors": "The LoRA adapter, with `adapter_config.json`, which names its base model",
    "base": "The model that the adapter belongs to",
    "config.gin": "The configuration of the run, apart from any rewards",
    "export.json": "The format's version, the step, the scores and the weights' checksums",
    "trained_on.json": "A digest of each training image, for checking a later run's scores",
    "preprocessing.json": "How an image becomes the backbone's input",
    "assets": "The tokenizer, the labels and any frozen encoder, with their checksums",
    "backbone.pt": "The ResNet alone, for torchvision's `load_state_dict`. Its `fc` is all zeros",
}
_CARD = """\
# {task}

A model with {parameters:,} parameters besides any cached encoder. It is step {step} of the stage
`{stage}`, with seed {seed}. purestep {purestep} trained it on {data}.

## Use

{use}

## Scores

{table}

The checkpoint is usually chosen by a validation score, which is then a little high.

## Limits

It knows only data like its own, and repeats that data's biases. The licences of the data and of any
pretrained weights still apply.

## Files

{files}
"""
_USE = """\
```sh
purestep predict THIS_FOLDER {path}{flags}
```

```python
import purestep
model = purestep.load('THIS_FOLDER')
print(model.predict({path!r}{keywords}))
```"""


def model_card(source: Trained, description: Mapping[str, Any], folder: Path, further_use: str = "") -> str:
    run = source.run
    data = Path(run.info.data).name if run.info.data else "generated data"
    sizes = Counter(name.partition("/")[0] for name in run.folder.sources())
    counted = ", ".join(f"{size:,} in {split}" for split, size in sizes.items())
    return _CARD.format(
        **{name: description[name] for name in ("task", "step", "stage", "purestep")},
        parameters=sum(param.numel() for param in source.model.parameters()),
        seed=run.experiment.seed,
        data=markdown_text(f"{data} (sources: {counted})" if sizes else data),
        use="\n\n".join(filter(None, (_use(source), further_use))),
        table="\n\n".join([_table(description["scores"]), *_caveats(description)]),
        files="\n".join(f"- `{name}`: {what}." for name, what in _FILES.items() if (folder / name).exists()),
    )


def _use(source: Trained) -> str:
    options = dict(source.stage.task.example_query)
    if options:
        path = options.pop("path")
        flags = "".join(f" --{name}={each!r}" for name, value in options.items() for each in as_list(value))
        keywords = "".join(f", {name}={value!r}" for name, value in options.items())
        text = _USE.format(path=path, flags=flags, keywords=keywords)
    else:
        text = "To start a run from it, bind `Stage.start_from` or `Vision.weights` to this folder."
    modules = config.for_prediction(source.run.config).outside_imports()
    if not modules:
        return text
    return (
        f"{text}\n\nIt needs these Python modules: `{'`, `'.join(modules)}`. Unless they are installed, read "
        "them, and then give `--trust_code`."
    )


def _caveats(description: Mapping[str, Any]) -> Iterator[str]:
    if description["untrained"]:
        yield "These are the weights from before this stage trained: it is step 0."
    for split, count in description.get("examples", {}).items():
        yield f"The {split} scores are of {count:,} examples."
    for split, mark in description.get("not_held_out", {}).items():
        yield markdown_text(f"The {split} scores are {mark['note']}.")
    if bindings := description.get("bindings"):
        before = " Any scores above were measured with the run's own settings."
        yield markdown_text(f"It was exported with these settings: {'; '.join(bindings)}.{before}")


def _table(scores: Mapping[str, Mapping[str, float]]) -> str:
    names = dict.fromkeys(name for own in scores.values() for name in own)
    rows = [[name, *(f"{own[name]:.4f}" if name in own else "" for own in scores.values())] for name in names]
    return markdown_table(["Score", *scores], rows) if rows else "This step was not evaluated."
