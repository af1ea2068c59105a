"""File formats, tokenizers, images and the order of examples."""
