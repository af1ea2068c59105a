"""Captioning by cross-entropy and by SCST, and VirTex's pretraining."""
