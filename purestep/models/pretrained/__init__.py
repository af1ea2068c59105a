"""Hugging Face image-text-to-text models, run so that several answers share one prompt."""
