"""The names that other projects' checkpoints use, as "old->new" rules for their prefixes."""

import torch

from purestep.core.trees import Params

# To a bare backbone, whose names are torchvision's or timm's: from a purestep model, and from VirTex.
BACKBONE_LAYOUTS = ("backbone.net.->", "visual.cnn.->")

CLASSIFIER_LAYOUTS = ("visual.cnn.->backbone.net.",)

# VirTex repeats the shared tensors under backward_textual, and the word table as output.weight.
VIRTEX_LAYOUTS = (
    *CLASSIFIER_LAYOUTS,
    "textual.visual_projection.->decoder.visual_projection.",
    "textual.embedding.layer_norm.->decoder.embedding_norm.",
    "textual.embedding.->decoder.",
    "textual.output.bias->decoder.output_bias",
    "textual.transformer.layers.->decoder.layers.",
    "textual.transformer.norm.->decoder.final_norm.",
    "backward_textual.transformer.layers.->backward.layers.",
    "backward_textual.transformer.norm.->backward.final_norm.",
)


def for_torchvision(name: str, weights: Params, prefix: str) -> Params | None:
    """The whole state_dict of torchvision's ResNet `name`, if the weights under `prefix` are its trunk."""
    name = name.removeprefix("timm/").partition(".")[0]
    if not name.startswith(("resnet", "resnext", "wide_resnet")):
        return None
    from torchvision import models

    if name not in models.list_models(models):
        return None
    with torch.device("meta"):
        expected = models.get_model(name).state_dict()
    found = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
    found |= {key: torch.zeros(expected[key].shape) for key in ("fc.weight", "fc.bias")}
    fits = {key: x.shape for key, x in found.items()} == {key: x.shape for key, x in expected.items()}
    return {key: found[key] for key in expected} if fits else None
