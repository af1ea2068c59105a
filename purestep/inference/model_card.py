"""Makes the README.md of an export: how to use the model, its scores, and its files."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purestep.config.references import trim_for_prediction
from purestep.data.formats.entries import as_list
from purestep.inference.trained_model import TrainedModel
from purestep.utils.tables import markdown_table, markdown_text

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

{usage}

## Scores

{table}

The checkpoint is usually chosen by a validation score, which is then a little high.

## Limits

It knows only data like its own, and repeats that data's biases. The licences of the data and of any
pretrained weights still apply.

## Files

{files}
"""
_USAGE = """\
```sh
purestep predict THIS_FOLDER {path}{flags}
```

```python
import purestep
model = purestep.load('THIS_FOLDER')
print(model.predict({path!r}{keywords}))
```"""


def make_model_card(
    trained: TrainedModel, description: Mapping[str, Any], folder: Path, further_usage: str = ""
) -> str:
    """Returns the text of an export's README.md.

    Args:
        trained: the checkpoint that is exported.
        description: the content of the export's export.json.
        folder: the export, which holds all of its other files by now.
        further_usage: Markdown on how another library loads the export.
    """
    run = trained.run
    data = Path(run.info.data).name if run.info.data else "generated data"
    split_sizes = Counter(name.partition("/")[0] for name in run.folder.sources())
    if split_sizes:
        counts = ", ".join(f"{size:,} in {split}" for split, size in split_sizes.items())
        data += f" (sources: {counts})"
    usage = _describe_usage(trained)
    if further_usage:
        usage += f"\n\n{further_usage}"
    files = [f"- `{name}`: {content}." for name, content in _FILES.items() if (folder / name).exists()]
    return _CARD.format(
        task=description["task"],
        step=description["step"],
        stage=description["stage"],
        purestep=description["purestep"],
        parameters=sum(param.numel() for param in trained.model.parameters()),
        seed=run.experiment.seed,
        data=markdown_text(data),
        usage=usage,
        table="\n\n".join([_tabulate_scores(description["scores"]), *_list_caveats(description)]),
        files="\n".join(files),
    )


def _describe_usage(trained: TrainedModel) -> str:
    query = dict(trained.stage.task.example_query)
    if query:
        path = query.pop("path")
        flags, keywords = "", ""
        for name, value in query.items():
            flags += "".join(f" --{name}={item!r}" for item in as_list(value))
            keywords += f", {name}={value!r}"
        text = _USAGE.format(path=path, flags=flags, keywords=keywords)
    else:
        text = "To start a run from it, bind `Stage.start_from` or `Vision.weights` to this folder."
    modules = trim_for_prediction(trained.run.config).outside_imports()
    if modules:
        names = ", ".join(f"`{module}`" for module in modules)
        text += (
            f"\n\nIt needs these Python modules: {names}. Unless they are installed, read them, and then "
            "give `--trust_code`."
        )
    return text


def _list_caveats(description: Mapping[str, Any]) -> list[str]:
    """Returns the paragraphs that stand under the table of scores."""
    caveats = []
    if description["untrained"]:
        caveats.append("These are the weights from before this stage trained: it is step 0.")
    for split, count in description["examples"].items():
        caveats.append(f"The {split} scores are of {count:,} examples.")
    for split, mark in description["not_held_out"].items():
        caveats.append(markdown_text(f"The {split} scores are {mark['note']}."))
    if description["bindings"]:
        text = (
            f"It was exported with these settings: {'; '.join(description['bindings'])}. Any scores above "
            "were measured with the run's own settings."
        )
        caveats.append(markdown_text(text))
    return caveats


def _tabulate_scores(scores_by_split: Mapping[str, Mapping[str, float]]) -> str:
    names = dict.fromkeys(name for scores in scores_by_split.values() for name in scores)
    if not names:
        return "This step was not evaluated."
    rows = []
    for name in names:
        cells = [f"{scores[name]:.4f}" if name in scores else "" for scores in scores_by_split.values()]
        rows.append([name, *cells])
    return markdown_table(["Score", *scores_by_split], rows)
