"""Checks that the pure step computes what plain PyTorch would, before a run relies on that."""
