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

# VL-BERT keeps each single vector as an embedding of one row. "relationsip" is its own spelling.
VLBERT_LAYOUTS = (
    "vlbert.encoder.->bert.encoder.",
    "vlbert.word_embeddings.->bert.embeddings.word_embeddings.",
    "vlbert.position_embeddings.->bert.embeddings.position_embeddings.",
    "vlbert.token_type_embeddings.->bert.embeddings.token_type_embeddings.",
    "vlbert.embedding_LayerNorm.->bert.embeddings.LayerNorm.",
    "vlbert.visual_ln_text.->text_norm.",
    "vlbert.visual_ln_object.->region_norm.",
    "image_feature_extractor.obj_downsample.->region_projection.",
    "object_linguistic_embeddings.weight->visual_words[0]",
    "object_mask_word_embedding.weight->visual_words[1]",
    "vlbert.end_embedding.weight->visual_words[2]",
    "aux_text_visual_embedding.weight->no_image",
    "object_mask_visual_embedding.weight->hidden_appearance",
    # The heads of pretraining
    "vlbert.mlm_head.predictions.transform.->transform.",
    "vlbert.mlm_head.predictions.bias->word_bias",
    "vlbert.mvrc_head.transform.dense.->region_classes.0.",
    "vlbert.mvrc_head.region_cls_pred.->region_classes.2.",
    "vlbert.pooler.->relationship.0.",
    "vlbert.relationsip_head.caption_image_relationship.->relationship.1.",
    # The head of VQA
    "final_mlp.0.->transform.",
    "final_mlp.2.->answers.",
)


def convert_to_torchvision(name: str, weights: Params, prefix: str) -> Params | None:
    """Returns a backbone's weights as the whole `state_dict` of torchvision's ResNet, with a head of zeros.

    Args:
        name: the backbone's name in torchvision or timm.
        weights: those of the whole model.
        prefix: starts the names of the backbone's weights.

    Returns:
        None if the backbone isn't the trunk of one of torchvision's ResNets.
    """
    name = name.removeprefix("timm/").partition(".")[0]
    if not name.startswith(("resnet", "resnext", "wide_resnet")):
        return None
    from torchvision import models

    if name not in models.list_models(models):
        return None
    with torch.device("meta"):
        expected = models.get_model(name).state_dict()
    resnet = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
    resnet |= {key: torch.zeros(expected[key].shape) for key in ("fc.weight", "fc.bias")}
    if {key: x.shape for key, x in resnet.items()} != {key: x.shape for key, x in expected.items()}:
        return None
    return {key: resnet[key] for key in expected}
