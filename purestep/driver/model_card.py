"""The README.md of an export."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purestep.data.entries import as_list
from purestep.data.markup import markdown_table, markdown_text
from purestep.driver.inference import Trained

_FILES = {
    "model.safetensors": "The weights",
    "config.gin": "The whole configuration of the run",
    "export.json": "The format's version, the step, the scores and the weights' checksum",
    "preprocessing.json": "How an image becomes the backbone's input",
    "assets": "The tokenizer, the labels and any frozen encoder, with their checksums",
    "backbone.pt": "The ResNet alone, for torchvision's `load_state_dict`. Its `fc` is all zeros",
}


def model_card(source: Trained, description: Mapping[str, Any], folder: Path) -> str:
    run, stage, model, _ = source
    data = markdown_text(Path(run.info.data).name) if run.info.data else "purestep's generated data"
    sizes = Counter(name.partition("/")[0] for name in run.folder.sources())
    counted = ", ".join(f"{size:,} in {markdown_text(split)}" for split, size in sizes.items())
    scores = description["scores"]
    names = list(dict.fromkeys(name for own in scores.values() for name in own))
    rows = [[name, *(f"{own[name]:.4f}" if name in own else "" for own in scores.values())] for name in names]
    arguments = dict(stage.task.example_query)
    options = [(name, value) for name, value in arguments.items() if name != "path"]
    flags = "".join(f" --{name}={x!r}" for name, value in options for x in as_list(value))
    keywords = "".join(f", {name}={value!r}" for name, value in options)
    modules = [name for name in run.folder.config().imports if not name.startswith("purestep.")]
    sections = [
        f"# {description['task']}",
        f"A model with {sum(param.numel() for param in model.parameters()):,} parameters besides any "
        f"cached encoder, "
        f"from step {description['step']} of the stage `{stage.name}`, with seed {run.experiment.seed}. "
        f"purestep {description['purestep']} trained it on {data}"
        + (f" (sources: {counted})." if sizes else "."),
        "## Use",
        f"```sh\npurestep predict THIS_FOLDER {arguments['path']}{flags}\n```\n\n"
        f"```python\nimport purestep\nmodel = purestep.load('THIS_FOLDER')\n"
        f"print(model.predict({arguments['path']!r}{keywords}))\n```"
        if arguments
        else "This model is pretrained, and makes no predictions. "
        "Bind `Stage.start_from` or `Vision.weights` to this folder.",
        *(
            [f"It also needs these Python modules on the path: {markdown_text(', '.join(modules))}."]
            if modules
            else []
        ),
        "## Scores",
        markdown_table(["Score", *scores], rows) if rows else "This step was not evaluated.",
        "The checkpoint is usually chosen by a validation score, which is then a little high.",
        "## Limits",
        "It knows only data like its own, and repeats that data's biases. The licences of the data "
        "and of any "
        "pretrained weights still apply.",
        "## Files",
        "\n".join(f"- `{name}`: {what}." for name, what in _FILES.items() if (folder / name).exists()),
    ]
    return "\n\n".join(sections) + "\n"
