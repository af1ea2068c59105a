"""The names that other projects' checkpoints use, as "old->new" rules for their prefixes."""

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
