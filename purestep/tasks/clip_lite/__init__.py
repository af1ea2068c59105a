"""CLIP-Lite's contrastive pretraining."""
